"""Where a tree may cut each column. A cut is stored, so none may give away one person's value.

A library would cut midway between two rows. Here a cut lies between the means of two crowds, and is rounded coarsely.
"""

from collections.abc import Sequence

import numpy as np

from adats_jax.inputs.owners import Owners
from adats_jax.runtime.records import float32

_MOST_BINS = 64
_ROWS_IN_A_BIN = 10
_DRIFT = 0.03  # The share of a column's variance that may lie between the folds, beyond chance.
_BY_CHANCE = 13.0  # Chi-squared, with four degrees of freedom, passes this once in a hundred times.
_STEPS_IN_A_GAP = 4  # A cut is rounded to a grid with about this many steps between the two means.


def _bins(values: np.ndarray) -> tuple[np.ndarray, int]:
    """A bin for each value, by its rank, and the number of bins. Equal values share a bin."""
    count = int(np.clip(len(values) // _ROWS_IN_A_BIN, 2, _MOST_BINS))
    _, codes, holders = np.unique(values, return_inverse=True, return_counts=True)
    middle_ranks = np.cumsum(holders) - holders / 2
    return (count * middle_ranks / len(values)).astype(int)[codes], count


def drifts(values: np.ndarray, folds: np.ndarray, units: int) -> bool:
    """Whether a column's level moves from one stretch of the rows to another: an analysis of variance of its ranks.

    `units` is the number of independent rows.
    """
    bins, _ = _bins(values)
    deviations = bins - bins.mean()
    between = (np.square(np.bincount(folds, deviations)) / np.bincount(folds).clip(1)).sum()
    share = between / (np.square(deviations).sum() + 1e-12)
    return bool(share > _DRIFT + _BY_CHANCE / units)


def private_cuts(values: np.ndarray, owners: Owners) -> np.ndarray:
    """The cuts of one column, in rising order."""
    bins, count = _bins(values)
    is_crowd = owners.are_crowds(bins, count)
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
