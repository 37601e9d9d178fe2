"""Verifies that a query shows the same object as a stored image."""
