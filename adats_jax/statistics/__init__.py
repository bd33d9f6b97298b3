"""Tests and intervals that the fit, the evaluation and the monitoring of drift share. Arrays in, figures out."""
