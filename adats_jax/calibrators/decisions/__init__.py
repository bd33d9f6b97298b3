"""Out-of-fold probabilities in; the thresholds of sets, `accept` and `flag` out."""
