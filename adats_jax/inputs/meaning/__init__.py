"""What an input means: which class each column and label is of, and the check that may refute that reading."""
