"""What the order of rows shows, from pairs of rows that lie some way apart.

Both rows of a pair are of one stratum, such as a class. So a file that is sorted by label, and then by age, is
found to be sorted by age.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.inputs.dependence.independence import dense_codes
from adats_jax.limits import FOLDS

_MIN_PAIRS = 20  # The chance that this many pairs all rise, or all fall, in a shuffled file is two in a million.
_SORTED_SHARE = 0.95  # Drift moves values too, but never so steadily.


def class_strata(labels: np.ndarray) -> np.ndarray:
    """Each row's stratum: its class, or in a multi-label task its first label.

    Classes that are too small to reach every fold share one stratum.
    """
    classes = labels.reshape(len(labels), -1)[:, 0] + 1
    return dense_codes(np.where(np.bincount(classes)[classes] < FOLDS, -1, classes))


class Pairs(NamedTuple):
    """Indices of rows. Each of `first` is followed, within its stratum, at once by `next` and later by `later`."""

    first: np.ndarray
    next: np.ndarray
    later: np.ndarray


def pairs_apart(strata: np.ndarray, share: float, most: int) -> Pairs:
    """About `most` pairs, or fewer, whose rows have a `share` of their stratum between them."""
    order = np.argsort(strata, kind="stable")
    sizes = np.bincount(strata)
    later = np.arange(len(order)) + np.ceil(share * sizes).astype(int)[strata[order]]
    first = np.flatnonzero(later < np.cumsum(sizes)[strata[order]])
    first = first[:: max(1, len(first) // most)]
    return Pairs(order[first], order[first + 1], order[later[first]])


def moves_one_way(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each column, whether it rises in nearly all the pairs in which it changes, or falls in nearly all."""
    rises = (after > before).sum(axis=0)
    falls = (after < before).sum(axis=0)
    return (np.maximum(rises, falls) > _SORTED_SHARE * (rises + falls)) & (rises + falls >= _MIN_PAIRS)
