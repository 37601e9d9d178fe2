"""A collection of images."""
