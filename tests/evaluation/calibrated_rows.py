"""Rows whose probabilities are the true ones, for the tests of segments."""

import numpy as np
from scipy.special import softmax


def calibrated(rng, rows, kind):
    """True probabilities, their labels, weights and groups."""
    units = np.repeat(np.arange(rows), rng.integers(1, 9, rows) if "groups" in kind else 1)[:rows]
    logits = (
        2 * rng.normal(size=(rows, 5))
        if "classes" in kind
        else np.c_[np.zeros(rows), rng.normal(-4 * ("rare" in kind), 1.3, rows)]
    )
    said = softmax((logits.round() if "ties" in kind else logits)[units], axis=1)
    labels = (said.cumsum(axis=1)[:, :-1] < rng.random(rows)[units, None]).sum(axis=1)
    return np.float32(said), labels, rng.lognormal(0, 1 * ("weights" in kind), rows), units
