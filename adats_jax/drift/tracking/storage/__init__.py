"""The tracker's SQLite store."""
