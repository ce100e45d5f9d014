"""Scenes, their sound, and emulated nodes that run the real node code."""
