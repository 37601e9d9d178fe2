"""Benchmarks. Each runs as `python -m benchmarks.NAME`, and prints its measurements."""
