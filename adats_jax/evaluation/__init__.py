"""Scores of checked rows, their intervals, and the comparison of methods."""
