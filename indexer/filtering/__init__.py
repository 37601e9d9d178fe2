"""Filters: parsing, field statistics, the inverted index, SQL plans and the in-memory cache."""
