"""Scores, intervals and the verdict on which method to use."""
