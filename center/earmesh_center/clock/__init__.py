"""Puts every node on one clock."""
