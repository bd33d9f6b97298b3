"""The methods `adats`, `adats-fused` and `auto`.

Each starts from one temperature, and adds a correction that is a weighted sum of predictors (`stack.py`).
The predictors read the logits, and the features (`gaussians.py`, `neighbourhood.py`, `steps.py`).
Start at `auto.py` for the fit, and at `stacked.py` for prediction.
"""
