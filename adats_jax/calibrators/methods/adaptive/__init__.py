"""The methods `auto` and `adats`.

Each starts from one temperature, and adds a correction that is a weighted sum of predictors (`stack.py`).
The predictors read the logits, and the features (`gaussians.py`, `neighbourhood.py`, `steps.py`, `trees.py`).
Start at `auto.py` for the fit, and at `stacked.py` for prediction.
"""
