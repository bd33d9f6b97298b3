"""Class shares, and the weights on classes that account for them."""

import numpy as np

_STEPS = 100
_SETTLED = 1e-3


def reweighted(probabilities: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    weighted = probabilities * class_weights.astype(probabilities.dtype)
    return weighted / (weighted.sum(axis=1, keepdims=True) + 1e-30)


def _mass(probabilities: np.ndarray, class_weights: np.ndarray, row_weights: np.ndarray | float = 1.0) -> np.ndarray:
    """The summed reweighted probability of each class, divided by its weight."""
    totals = probabilities @ class_weights.astype(np.float32) + 1e-30
    return ((row_weights / totals).astype(np.float32) @ probabilities).astype(np.float64)


def balancing_weights(
    probabilities: np.ndarray, counts: np.ndarray, prior_rows: float, row_weights: np.ndarray | float = 1.0
) -> np.ndarray:
    """Class weights under which the probabilities add up to `counts` (Sinkhorn's iteration).

    `prior_rows` in each class pull its weight towards 1. With the counts of labels, this fits a bias for each class.
    """
    weights = np.ones(len(counts))
    for _ in range(_STEPS):
        weights, previous = (counts + prior_rows) / (_mass(probabilities, weights, row_weights) + prior_rows), weights
        if np.abs(np.log(weights / previous)).max() < _SETTLED:
            break
    return weights


def restoring_weights(probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Class weights under which the mean probabilities are `shares`, but for what a batch's size leaves to chance."""
    counts = len(probabilities) * shares
    # Two rows' worth of each class stay as the probabilities have them, or a rare class would be forced on some row.
    counts = (counts * counts + 2 * probabilities.sum(axis=0)) / (counts + 2)
    return balancing_weights(probabilities, counts * (len(probabilities) / counts.sum()), 1e-6)


def estimate_shares(probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """EM (Saerens et al.), for probabilities that are right under `shares`. Half a row a class keeps all above 0."""
    estimate, prior = shares, 0.5 * len(shares) * shares
    prior *= min(1, 0.1 * len(probabilities) / prior.sum())
    for _ in range(_STEPS):
        counts = _mass(probabilities, estimate / shares) * estimate / shares + prior
        estimate, previous = counts / counts.sum(), estimate
        if np.abs(np.log(estimate / previous)).max() < _SETTLED:
            break
    return estimate
