"""Where a tree may cut each column. A cut is stored, so none may give away one person's value.

A library would cut midway between two rows. Here a cut lies between the means of two crowds, and is rounded coarsely.
"""

from collections.abc import Sequence

import numpy as np

from adats_jax.calibrators.privacy.owners import Owners
from adats_jax.runtime.records import float32

_MOST_BINS = 64  # 255 gained nothing on 15,000 rows.
_ROWS_IN_A_BIN = 10  # Half the smallest leaf.
_LEAST_SHARE_IN_CROWDS = 0.8  # Of the rows. The others are in bins that give no cut.
_DRIFT = 0.03  # The share of a column's variance that may lie between the folds, beyond chance.
_BY_CHANCE = 13.0  # Chi-squared, with four degrees of freedom, passes this once in a hundred times.
_STEPS_IN_A_GAP = 4  # A cut is rounded to a grid with about this many steps between the two means.


def _relative_ranks(values: np.ndarray) -> np.ndarray:
    """From 0 to 1. Equal values share their middle rank."""
    _, codes, holders = np.unique(values, return_inverse=True, return_counts=True)
    middle_ranks = np.cumsum(holders) - holders / 2
    return middle_ranks[codes] / len(values)


def _crowded_bins(values: np.ndarray, owners: Owners) -> tuple[np.ndarray, np.ndarray]:
    """A bin for each value, by its rank; and whether each bin is of enough people to be used.

    A column that is the same in all of a person's rows has few people in a bin, so it gets wider ones.
    """
    ranks = _relative_ranks(values)
    count = int(np.clip(len(values) // _ROWS_IN_A_BIN, 2, _MOST_BINS))
    while True:
        bins = (count * ranks).astype(int)
        is_crowd = owners.are_crowds(bins, count)
        if count < 4 or is_crowd[bins].mean() >= _LEAST_SHARE_IN_CROWDS:
            return bins, is_crowd
        count //= 2


def drifts(values: np.ndarray, folds: np.ndarray, units: int) -> bool:
    """Whether a column's level moves from one stretch of the rows to another: an analysis of variance of its ranks.

    `units` is the number of independent rows.
    """
    deviations = _relative_ranks(values) - 0.5
    between = (np.square(np.bincount(folds, deviations)) / np.bincount(folds).clip(1)).sum()
    share = between / (np.square(deviations).sum() + 1e-12)
    return bool(share > _DRIFT + _BY_CHANCE / units)


def private_cuts(values: np.ndarray, owners: Owners) -> np.ndarray:
    """The cuts of one column, in rising order."""
    bins, is_crowd = _crowded_bins(values, owners)
    count = len(is_crowd)
    # In standard units, so that the cuts are the same whatever unit the column is in.
    mean = values.mean(dtype=np.float64)
    spread = values.std(dtype=np.float64) + 1e-30
    sums = np.bincount(bins, (values - mean) / spread, count)
    means = sums[is_crowd] / np.bincount(bins, minlength=count)[is_crowd]
    gaps = np.diff(means)
    midpoints = means[:-1] + gaps / 2
    grid_steps = np.exp2(np.floor(np.log2(gaps / _STEPS_IN_A_GAP + 1e-30)))
    rounded = (np.floor(midpoints / grid_steps) + 0.5) * grid_steps
    cuts = np.unique(float32(mean + spread * rounded))
    return cuts[~np.isin(cuts, values)]  # Among large whole numbers, float32 may round a cut onto one.


def binned(table: np.ndarray, cuts: Sequence[np.ndarray]) -> np.ndarray:
    """For each row and column, how many of the column's cuts the value is above."""
    return float32([np.searchsorted(own, column) for own, column in zip(cuts, table.T, strict=True)]).T
