"""Finds groups of duplicate images."""
