"""Facts on disk, in SQLite or PostgreSQL."""
