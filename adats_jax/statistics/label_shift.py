"""Label shift: estimating the class shares, and the weights on classes that correct for them.

`weights` are those of the rows, and add up to their effective size.
"""

import numpy as np

from adats_jax.limits import ABSENT_SHARE

_MAX_STEPS = 100  # Bounds the time; a weight that is still moving by then belongs to a class with next to no rows.
_TOLERANCE = 1e-3  # On the change of a log-weight: far below the sampling error of any share.


def reweighted(probabilities: np.ndarray, class_weights: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Multiply each class's probability by its weight, and make each row add up to 1 again."""
    weighted = np.multiply(probabilities, class_weights.astype(probabilities.dtype), out=out)
    weighted /= weighted.sum(axis=-1, keepdims=True) + 1e-30
    return weighted


def _class_mass(probabilities: np.ndarray, weights: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """The summed reweighted probability of each class, divided by its class weight."""
    totals = probabilities @ class_weights.astype(np.float32) + 1e-30
    return ((weights / totals).astype(np.float32) @ probabilities).astype(np.float64)


def balancing_weights(
    probabilities: np.ndarray, weights: np.ndarray, counts: np.ndarray, prior_rows: float
) -> np.ndarray:
    """Class weights under which the probabilities add up to `counts` (Sinkhorn's iteration).

    `prior_rows` in each class pull its weight towards 1. With the counts of labels, this fits a bias for each class.
    """
    class_weights = np.ones(len(counts))
    for _ in range(_MAX_STEPS):
        previous = class_weights
        class_weights = (counts + prior_rows) / (_class_mass(probabilities, weights, previous) + prior_rows)
        if np.abs(np.log(class_weights / previous)).max() < _TOLERANCE:
            break
    return class_weights


def restoring_weights(probabilities: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Class weights under which the mean probabilities are close to `shares`."""
    counts = weights.sum() * shares
    # A class that is due only a row or two may well have none, so its count stays near what the probabilities give.
    counts = (counts * counts + 2 * (weights @ probabilities)) / (counts + 2)
    is_present = shares > ABSENT_SHARE
    class_weights = np.full(len(shares), 1e-30)
    present = reweighted(probabilities[:, is_present] + np.float32(1e-25), np.ones(1))
    counts = counts[is_present] * (weights.sum() / counts[is_present].sum())
    class_weights[is_present] = balancing_weights(present, weights, counts, 1e-6)
    return class_weights


def estimate_shares(probabilities: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The class shares of these rows, by EM (Saerens et al.). `probabilities` are calibrated for the old `shares`.

    A prior of half a row a class, and at most a tenth of the rows in all, keeps every share above 0. In a multi-label
    task, each label has shares of its own.
    """
    if shares.ndim == 2:
        return np.array([estimate_shares(probabilities[:, label], weights, own) for label, own in enumerate(shares)])
    estimate = shares
    prior = shares * min(0.5 * len(shares), 0.1 * weights.sum())
    for _ in range(_MAX_STEPS):
        counts = _class_mass(probabilities, weights, estimate / shares) * estimate / shares + prior
        previous = estimate
        estimate = counts / counts.sum()
        if np.abs(np.log(estimate / previous)).max() < _TOLERANCE:
            break
    return estimate
