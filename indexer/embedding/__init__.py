"""Embeds image files, on a local thread pool or on a Ray cluster."""
