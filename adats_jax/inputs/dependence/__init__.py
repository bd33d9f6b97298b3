"""How rows depend on each other: duplicates, groups and the order of time."""
