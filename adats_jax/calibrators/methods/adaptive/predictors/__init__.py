"""The predictors that a stack weighs. `fitting.py` fits them all."""
