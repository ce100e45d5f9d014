"""The center: blocks in, locations out."""
