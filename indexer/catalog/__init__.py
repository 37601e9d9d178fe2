"""The catalog: a collection's persistent state, in SQLite or PostgreSQL."""
