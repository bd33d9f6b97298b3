"""After the fit: drift, adaptation, novelty, sets and thresholds, from arrays and a stored reference."""
