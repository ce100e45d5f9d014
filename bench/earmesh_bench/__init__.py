"""Benchmarks, peers, and the reproductions of the papers."""
