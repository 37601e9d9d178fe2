"""One migration for each collection format."""
