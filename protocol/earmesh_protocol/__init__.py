"""What nodes and centers must agree on: messages, the block codec, keys and the site file."""
