"""Tells where sounds are in a room."""
