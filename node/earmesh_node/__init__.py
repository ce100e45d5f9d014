"""A node: captures sound, encodes it and sends it to a center."""
