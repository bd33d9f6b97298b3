"""What may be stored of the calibration rows: by default, only means of at least five independent units.

`Owners` tests each set of rows. Categories that fail the test are merged into one, since such a value may be a name.
docs/privacy.md says what this does and does not protect.
"""

import dataclasses
import hashlib
import math

import numpy as np

from adats_jax.calibrators.privacy.owners import Owners, likely_owners, stated_owners
from adats_jax.inputs.columns import OTHER_CATEGORY
from adats_jax.inputs.dependence.independence import independent_units, row_hashes
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import MIN_ROWS_IN_A_MEAN
from adats_jax.numerics.small_cells import cell_sums, cut_into_cells
from adats_jax.runtime.records import float32

_BLUR = 0.4  # The most by which a row's weight in a stored mean differs from 1.
_OPEN_SHARE = 0.1  # With more of its rows in rare categories, a column will keep getting new values.


def owners_of(outputs: ClassifierOutputs) -> Owners:
    """For what is hidden even with `store_features=True`: rare categories, and columns that few fill in.

    Units are not joined here, or even a large shop's name would be hidden, as all its rows have its size.
    """
    units = independent_units(outputs)
    if outputs.features is None or outputs.groups is not None:
        return stated_owners(units, MIN_ROWS_IN_A_MEAN)
    return likely_owners(outputs.features, units, MIN_ROWS_IN_A_MEAN, joins_units=False)


def distinct_rows(points: np.ndarray) -> np.ndarray:
    """The row indices that remain when duplicates are dropped. A mean of them would reveal the row itself."""
    return np.sort(np.unique(row_hashes(points), return_index=True)[1])


def _within(codes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """A code from 0 for each pair of a code and a unit."""
    return np.unique((codes.astype(np.int64) + 1) * (int(units.max()) + 1) + units, return_inverse=True)[1]


def _blur(codes: np.ndarray) -> np.ndarray:
    """An uneven factor for each row. They are drawn from the rows' `codes`, which only someone with the rows knows."""
    seed = int.from_bytes(hashlib.sha256(codes.astype("<i8").tobytes()).digest())
    return np.random.default_rng(seed).uniform(1 - _BLUR, 1 + _BLUR, len(codes))


def blurred_means(points: np.ndarray, cells: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The mean of each cell, in which each unit counts about alike, under uneven weights that are not stored.

    A calibrator divides its rows into cells in several ways. With plain means, a cell of six rows less a cell of five
    of them would be the sixth.
    """
    members = _within(cells, units)
    weights = float32(_blur(cells) / np.bincount(members)[members])[:, None]
    return cell_sums(weights * points, cells) / cell_sums(weights, cells)


def capped_weights(weights: np.ndarray, classes: np.ndarray, owners: Owners) -> np.ndarray:
    """The five heaviest units of each class get equal weights, so that no one of them can be most of its mean."""
    members = _within(classes, owners.units)
    totals = np.bincount(members, weights)
    member_classes = np.empty(len(totals), classes.dtype)
    member_classes[members] = classes
    order = np.lexsort((-totals, member_classes))
    _, starts, counts = np.unique(member_classes[order], return_index=True, return_counts=True)
    caps = np.repeat(totals[order][starts + np.minimum(owners.size, counts) - 1], counts)[np.argsort(order)]
    factors = np.minimum(1, caps / np.maximum(totals, 1e-300))
    return (weights * factors[members]).astype(weights.dtype)


def blurred_weights(weights: np.ndarray, classes: np.ndarray, owners: Owners) -> np.ndarray:
    """Unblurred, a mean of nearly all rows less the plain mean of all would give the few that it weighs otherwise."""
    return (weights * _blur(owners.units + len(classes) * classes.astype(np.int64))).astype(weights.dtype)


def storable_weights(weights: np.ndarray, labels: np.ndarray, owners: Owners) -> np.ndarray:
    """Weights for a stored mean of nearly all rows. In a multi-label task, the first label gives the classes."""
    classes = labels.reshape(len(labels), -1)[:, 0]
    return blurred_weights(capped_weights(weights, classes, owners), classes, owners)


def crowded_cells(
    points: np.ndarray, rows_in_a_cell: int, owners: Owners, parts: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A cell for each of these distinct points, as small as privacy allows; and whether each cell may be stored.

    A cell that may not is a whole one of the `parts`.
    """
    cells = cut_into_cells(points, rows_in_a_cell, parts, owners.are_crowds)
    return cells, owners.are_crowds(cells, cells.max() + 1)


def choose_centres(points: np.ndarray, most: int, owners: Owners, rows_in_a_cell: int = 0) -> np.ndarray:
    """Up to `most` points that summarise the rest: means of several units, or the first rows if those may be stored."""
    if not len(points):
        return points
    distinct = distinct_rows(points)
    points = points[distinct]
    owners = owners.take(distinct)
    if owners.size == 1:
        return points[:most]
    rows_in_a_cell = max(rows_in_a_cell, owners.size, math.ceil(len(points) / most))
    cells, may_store = crowded_cells(points, rows_in_a_cell, owners)
    return blurred_means(points, cells, owners.units)[may_store]


def without_rare_classes(labels: np.ndarray, classes: int, owners: Owners) -> np.ndarray:
    """The labels, with -1 for a class whose mean would come too near to showing its rows.

    The mean of all rows, less the means of the classes, would still give that of the rows left out. So if those are
    too few even together, they count as the commonest class instead. Each column of a matrix is a task of its own.
    """
    if labels.ndim == 2:
        return np.column_stack([without_rare_classes(column, classes, owners) for column in labels.T])
    is_crowd = owners.are_crowds(labels, classes)
    is_rare = (labels >= 0) & ~is_crowd[labels]
    if not is_rare.any():
        return labels
    must_hide = is_crowd.any() and not owners.are_crowds(np.where(is_rare, 0, -1), 1)[0]
    commonest = np.argmax(is_crowd * np.bincount(labels[labels >= 0], minlength=classes))
    return np.where(is_rare, commonest if must_hide else -1, labels)


def _run_starts(units: np.ndarray, size: int) -> np.ndarray:
    """Where each successive run of rows starts. A run ends once it has `size` units, but the last takes the rest."""
    if np.bincount(units).max(initial=1) == 1:
        return size * np.arange(len(units) // size)
    starts = [0]
    seen = set()
    for place, unit in enumerate(units.tolist()):
        seen.add(unit)
        if len(seen) == size:
            starts.append(place + 1)
            seen = set()
    return np.array(starts[:-1], int)


def run_means(ordered: np.ndarray, units: np.ndarray, size: int) -> np.ndarray:
    """The means of successive runs of sorted values, each of `size` units. Duplicates count once."""
    ranks = np.cumsum(np.diff(ordered, prepend=ordered[:1]) != 0)
    first = np.sort(np.unique(ranks * (units.max(initial=0) + 1) + units, return_index=True)[1])
    values = ordered[first].astype(np.float64)
    starts = _run_starts(units[first], size)
    if not len(starts):
        return values[:0]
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
    """Merge the categories that are of too few people into `OTHER_CATEGORY`."""
    if not any(rows.schema.categories) or rows.clean.features is None:
        return rows
    owners = owners_of(rows.clean)
    categories = list(rows.schema.categories)
    new_codes = {}
    open_features = []
    for column, names in enumerate(categories):
        if not names:
            continue
        codes = _codes(rows.clean.features, column)
        if column in rows.ignored_columns:  # No value of a date is worth naming, or a warning when it is new.
            codes = np.full(len(codes), -1)
        is_other = np.array(names) == OTHER_CATEGORY
        is_kept = owners.are_crowds(codes, len(names)) & ~is_other
        kept = [name for name, stays in zip(names, is_kept, strict=True) if stays]
        categories[column] = tuple(kept if is_kept.all() else [*kept, OTHER_CATEGORY])
        # The last entry is for the code -1.
        new_codes[column] = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, len(kept)), np.nan)
        if np.mean(~is_kept[codes] & (codes >= 0)) > _OPEN_SHARE:
            open_features.append((rows.schema.feature_names or ())[column])

    def recoded(outputs: ClassifierOutputs) -> ClassifierOutputs:
        features = np.array(outputs.features)
        for column, codes in new_codes.items():
            features[:, column] = codes[_codes(features, column)]
        return dataclasses.replace(outputs, features=features)

    schema = dataclasses.replace(rows.schema, categories=tuple(categories), open_features=tuple(open_features))
    return rows if schema == rows.schema else dataclasses.replace(rows.map(recoded), schema=schema)
