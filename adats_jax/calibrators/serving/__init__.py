"""Prediction: from rows to probabilities and decisions. `prediction.answer` is the maths, and the rest runs it."""
