"""Mann and Whitney's test: whether a score is higher on the rows of a class than on the others."""

from collections.abc import Iterable

import numpy as np

from adats_jax.statistics.effective_size import effective_size


def auroc(scores: np.ndarray, is_class: np.ndarray, weights: np.ndarray) -> float:
    ranks = np.unique(scores, return_inverse=True)[1]
    inside = np.bincount(ranks, weights * is_class)
    outside = np.bincount(ranks, weights * ~is_class)
    outside_below = np.cumsum(outside) - outside / 2  # A tie counts for half.
    return float(inside @ outside_below / (inside.sum() * outside.sum()))


def mean_auroc(columns: Iterable[tuple[np.ndarray, np.ndarray]], weights: np.ndarray) -> tuple[float, float]:
    """The mean AUROC of several scores, and its standard error if their outcomes were shuffled.

    A column is a score and its outcome for each row: 1, 0, or -1 if that is not known. Each is weighted by the inverse
    of its AUROC's variance.
    """
    excess = 0.0
    precision = 1e-9
    for scores, outcomes in columns:
        if not ((outcomes == 1).any() and (outcomes == 0).any()):
            continue
        inside = effective_size(weights[outcomes == 1])
        outside = effective_size(weights[outcomes == 0])
        own_precision = 12 * inside * outside / (inside + outside + 1)
        is_known = outcomes >= 0
        excess += own_precision * (auroc(scores[is_known], outcomes[is_known] == 1, weights[is_known]) - 0.5)
        precision += own_precision
    return 0.5 + excess / precision, precision**-0.5
