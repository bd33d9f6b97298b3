"""`adats-paper`: the paper's algorithm."""
