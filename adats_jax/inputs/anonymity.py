"""What may be stored of the calibration rows: by default, only means of at least five distinct ones.

`size` is that least number of rows: `MIN_ROWS_IN_A_MEAN`, or 1 with `store_features=True`. Categories of fewer rows
are merged into one, since such a value may be a name. docs/privacy.md says what this does and does not protect.
"""

import dataclasses
import math

import numpy as np

from adats_jax.inputs.columns import OTHER_CATEGORY
from adats_jax.inputs.independence import independent_units, row_hashes
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import MIN_ROWS_IN_A_MEAN
from adats_jax.numerics.small_cells import cell_sums, cut_into_cells
from adats_jax.runtime.records import float32

_BLUR = 0.4  # The most by which a row's weight in a stored mean differs from 1.


def distinct_rows(points: np.ndarray) -> np.ndarray:
    """The row indices that remain when duplicates are dropped. A mean of copies would reveal the row itself."""
    return np.sort(np.unique(row_hashes(points), return_index=True)[1])


def count_units(codes: np.ndarray, units: np.ndarray, length: int) -> np.ndarray:
    """How many independent units have each code, from 0 to `length` - 1. Negative codes are not counted."""
    pairs = np.unique((units.astype(np.int64) * length + codes)[codes >= 0])
    return np.bincount(pairs % length, minlength=length)


def blurred_means(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The mean of each cell, under uneven weights that are not stored.

    A calibrator divides its rows into cells in several ways. With plain means, a cell of six rows less a cell of five
    of them would be the sixth. The weights are drawn from the cells, which only someone with the rows can know.
    """
    weights = float32(np.random.default_rng(cells.tolist()).uniform(1 - _BLUR, 1 + _BLUR, (len(cells), 1)))
    return cell_sums(weights * points, cells) / cell_sums(weights, cells)


def capped_weights(weights: np.ndarray, classes: np.ndarray, size: int) -> np.ndarray:
    """The `size` heaviest rows of each class get equal weights, so that no one row can be most of its mean."""
    order = np.lexsort((-weights, classes))
    _, starts, places, counts = np.unique(classes[order], return_index=True, return_inverse=True, return_counts=True)
    caps = weights[order][starts + np.minimum(size, counts) - 1]
    return np.minimum(weights, caps[places][np.argsort(order)])


def choose_centres(points: np.ndarray, most: int, size: int) -> np.ndarray:
    """Up to `most` points that summarise the rest: means of `size` rows or more, or the first rows if `size` is 1."""
    points = points[distinct_rows(points)] if len(points) else points
    if size == 1:
        return points[:most]
    if len(points) < size:
        return points[:0]
    cell_size = max(size, math.ceil(len(points) / most))
    return blurred_means(points, cut_into_cells(points, cell_size))


def without_rare_classes(labels: np.ndarray, units: np.ndarray, classes: int, size: int) -> np.ndarray:
    """The labels, with -1 for a class of under `size` units, whose mean would come too near to showing its rows.

    The mean of all rows, less the means of the classes, would still give that of the rows left out. So if those are
    too few even together, they count as the commonest class instead. Each column of a matrix is a task of its own.
    """
    if labels.ndim == 2:
        return np.column_stack([without_rare_classes(column, units, classes, size) for column in labels.T])
    counts = count_units(labels, units, classes)
    is_rare = (labels >= 0) & (counts[labels] < size)
    must_hide = len(np.unique(units[is_rare])) < size <= counts.max()
    return np.where(is_rare, counts.argmax() if must_hide else -1, labels)


def run_means(ordered: np.ndarray, units: np.ndarray, size: int) -> np.ndarray:
    """The means of successive runs of `size` sorted values; the last run takes the rest. Copies count once."""
    ranks = np.cumsum(np.diff(ordered, prepend=ordered[:1]) != 0)
    first = np.unique(ranks * (units.max(initial=0) + 1) + units, return_index=True)[1]
    values = ordered[np.sort(first)].astype(np.float64)
    if len(values) < size:
        return values[:0]
    starts = size * np.arange(len(values) // size)
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))


def quantiles_of_means(
    values: np.ndarray, weights: np.ndarray, units: np.ndarray, levels: np.ndarray, size: int
) -> np.ndarray:
    """Weighted quantiles, drawn through the `run_means`, so that none is the value of a single row."""
    order = np.argsort(values)
    ordered = values[order].astype(np.float64)
    means = run_means(ordered, units[order], size)
    if not len(means):
        return np.zeros(len(levels))
    # A mean holds for all the levels of the rows that are equal to it, so that ties stay ties.
    shares = np.append(0, np.cumsum(weights[order], dtype=np.float64)) / weights.sum(dtype=np.float64)
    means = np.unique(means.astype(np.float32))
    rounded = ordered.astype(np.float32)
    spans = [shares[np.searchsorted(rounded, means, side)] for side in ("left", "right")]  # type: ignore[call-overload]
    return np.interp(levels, np.column_stack(spans).ravel(), means.repeat(2))


def _codes(features: np.ndarray, column: int) -> np.ndarray:
    """The category codes in one column of features, with -1 for a missing value."""
    return np.nan_to_num(features[:, column], nan=-1).astype(int)


def merge_rare_categories(rows: CalibrationSet) -> CalibrationSet:
    """Merge the categories that have too few rows into `OTHER_CATEGORY`. Copies of a row count once."""
    if not any(rows.schema.categories) or rows.clean.features is None:
        return rows
    units = independent_units(dataclasses.replace(rows.clean, groups=None))
    categories = list(rows.schema.categories)
    new_codes = {}
    for column, names in enumerate(categories):
        if not names:
            continue
        counts = count_units(_codes(rows.clean.features, column), units, len(names))
        is_other = np.array(names) == OTHER_CATEGORY
        is_kept = (counts >= MIN_ROWS_IN_A_MEAN) & ~is_other
        kept = [name for name, stays in zip(names, is_kept, strict=True) if stays]
        categories[column] = tuple(kept if is_kept.all() else [*kept, OTHER_CATEGORY])
        # The last entry is for the code -1.
        new_codes[column] = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, len(kept)), np.nan)

    def recoded(outputs: ClassifierOutputs) -> ClassifierOutputs:
        features = np.array(outputs.features)
        for column, codes in new_codes.items():
            features[:, column] = codes[_codes(features, column)]
        return dataclasses.replace(outputs, features=features)

    schema = dataclasses.replace(rows.schema, categories=tuple(categories))
    return rows if schema == rows.schema else dataclasses.replace(rows.map(recoded), schema=schema)
