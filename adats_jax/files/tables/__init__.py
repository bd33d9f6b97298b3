"""Tables of every kind as Arrow columns, and their cells as numbers or names."""
