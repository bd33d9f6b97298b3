"""Features that only say which row it is, or when it came: row numbers, ids and dates.

Later rows never have such a column's values again, so whatever a fit learnt from it would be wrong for them.
"""

import re

import numpy as np

from adats_jax.inputs.dependence.independence import dense_codes
from adats_jax.inputs.dependence.row_pairs import moves_one_way, pairs_apart
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.inputs.schema import Schema
from adats_jax.names import plain
from adats_jax.numerics.small_cells import cell_sums
from adats_jax.numerics.softmax import centre, one_hot, softmax

_PREFIX = "(?:(?:features?|feats?)_)?"  # It marks a file's column as a feature, and is no part of its name.
_ALWAYS = re.compile(_PREFIX + r"(id|index|idx|row(_?(id|no|num|number))?|unnamed_0|date|datetime|timestamp)")
# These may be real features, as a product's id or a month is, unless the rows come in their order.
_IF_SORTED = re.compile(
    _PREFIX + r"(time|ts|day|week|month|quarter|year|period|step|.*_(date|datetime|timestamp|ts|at))"
)
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d)?\b.*")
_SAMPLE_ROWS = 2**14
_GLANCE_ROWS = 64
_MISSING_TIES = 20  # If chance would have repeated about this many values, but none recurs, they were handed out.
_HOURS = 24  # A column of so few values is more likely a category, or a time of day, than a date.
_UNEVENNESS = 0.15  # Kolmogorov and Smirnov's distance from an even spread. A bell curve is at about 0.2.
_NEARBY = 1 / 20  # Of the rows. A smooth trend moves little over so short a stretch.
_PAIRS = 2048
_COMPARED_COLUMNS = 128
_RELATED = 0.1  # The share of a column's variance that neighbours must have in common, beyond its trend.
_STANDARD_ERRORS = 5
_RANGES = 5  # A column is cut into so many, to compare the rows in each.
_BY_CHANCE = 25.0  # Chi-squared, with four degrees of freedom, passes this once in 20,000 times.


def _is_serial_number(values: np.ndarray) -> bool:
    """Whether these are whole numbers that never repeat, though they lie so close together that some should."""
    gaps = np.diff(np.sort(values[:: 1 + len(values) // _SAMPLE_ROWS]))
    if not len(gaps) or not gaps.min() > 0 or (values % 1).any():
        return False
    return bool(len(gaps) / (2 * np.median(gaps)) > _MISSING_TIES)


def numbering_columns(rows: CalibrationSet) -> list[int]:
    """The features that are ids or dates in whatever order the rows come: by their names, or as serial numbers."""
    features = rows.clean.features
    assert features is not None
    names = rows.schema.feature_names or ()
    by_name = {column for column, name in enumerate(names) if _ALWAYS.fullmatch(plain(name))}
    # One month of rows has the same month in all, and no later row will.
    times = [column for column, name in enumerate(names) if _IF_SORTED.fullmatch(plain(name))]
    by_name |= {column for column in times if not np.ptp(features[:, column])}
    glance = np.sort(features[:_GLANCE_ROWS], axis=0)
    may_be_serial = (glance % 1 == 0).all(axis=0) & (np.diff(glance, axis=0) > 0).all(axis=0)
    serial = {column for column in np.flatnonzero(may_be_serial).tolist() if _is_serial_number(features[:, column])}
    return sorted(by_name | serial)


def _is_evenly_spread(values: np.ndarray) -> bool:
    """Whether the values fill their range at a steady rate, as the dates of a log do."""
    ordered = np.sort(values[np.isfinite(values)].astype(np.float64))
    places = (ordered - ordered[0]) / np.ptp(ordered)
    return bool(np.abs(places - np.linspace(0, 1, len(places))).max() < _UNEVENNESS)


def could_be_a_date(values: np.ndarray) -> bool:
    """Whether nothing in these values refutes that they are dates."""
    return len(np.unique(values)) >= _RANGES and _is_evenly_spread(values)


def _neighbours_are_related(features: np.ndarray, columns: np.ndarray, strata: np.ndarray) -> bool:
    """Whether, in some column, a row is more like the next than like one a little further on (a variogram).

    Sorting independent rows makes other columns trend at most. Rows that came one after another wander together.
    """
    from scipy.stats import rankdata

    pairs = pairs_apart(strata, _NEARBY, _PAIRS)
    compared = columns[:: 1 + len(columns) // _COMPARED_COLUMNS]
    ranks = rankdata(np.nan_to_num(features[np.ix_(np.concatenate(pairs), compared)]), axis=0)
    first, following, later = np.split(ranks / (ranks.std(axis=0) + 1e-9), 3)
    shared = (np.square(later - first) - np.square(following - first)) / 2
    error = shared.std(axis=0) / np.sqrt(len(shared))
    return bool((shared.mean(axis=0) > np.maximum(_RELATED, _STANDARD_ERRORS * error)).any())


def _bears_on_classes(values: np.ndarray, outputs: ClassifierOutputs) -> bool:
    """Whether the labels, the probabilities or their differences vary from one range of the values to another."""
    rows = np.random.default_rng(0).permutation(len(values))[: min(_SAMPLE_ROWS, 2**22 // outputs.logits[0].size + 1)]
    ranges = dense_codes(np.searchsorted(np.nanquantile(values, np.arange(1, _RANGES) / _RANGES), values[rows]))
    forecasts = softmax(centre(outputs.logits[rows])).reshape(len(rows), -1)
    hot = one_hot(outputs.labels[rows], outputs.logits.shape[-1]).reshape(len(rows), -1)
    columns = np.column_stack([forecasts, hot, hot - forecasts, forecasts.max(axis=1)])
    standardised = (columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-9)
    chi_squared = (np.square(cell_sums(standardised, ranges)) / np.bincount(ranges)[:, None]).sum(axis=0)
    return bool(chi_squared.max() > _BY_CHANCE)


def _follows_sorted_labels(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the file is sorted by label, and the column runs on from one class to the next."""
    if labels.ndim > 1 or np.count_nonzero(np.diff(labels)) != np.count_nonzero(np.bincount(labels)) - 1:
        return False
    ends = np.flatnonzero(np.diff(labels))
    pairs = pairs_apart(np.zeros(len(labels), int), _NEARBY, _PAIRS)
    direction = np.sign(values[-1] - values[0])
    runs_on = len(ends) and (direction * (values[ends + 1] - values[ends]) >= 0).all()
    return bool(runs_on and moves_one_way(values[pairs.first], values[pairs.later]))


def _is_called_a_time(schema: Schema, column: int) -> bool:
    if schema.feature_names is None:
        return False
    categories = schema.categories[column]
    are_dates = bool(categories) and all(map(_ISO_DATE.fullmatch, categories or ()))
    return are_dates or _IF_SORTED.fullmatch(plain(schema.feature_names[column])) is not None


def tells_time(rows: CalibrationSet, keys: list[int], strata: np.ndarray) -> bool:
    """Whether the `keys`, which are the columns that the rows are sorted by, say when each came.

    A name says so. Otherwise they are taken for real features, unless the rows refute that.
    """
    features = rows.clean.features
    assert features is not None
    if any(_is_called_a_time(rows.schema, key) for key in keys):
        return True
    categories = rows.schema.categories or (None,) * features.shape[1]
    others = np.delete(np.arange(features.shape[1]), keys)
    for values in (features[:, key] for key in keys if categories[key] is None):
        count = len(np.unique(values))
        if count > _HOURS and _follows_sorted_labels(values, rows.clean.labels):
            return True
        if not could_be_a_date(values):
            continue
        if not _bears_on_classes(values, rows.clean):  # Then nothing is lost even if it is a real feature.
            return True
        if count > _HOURS and _neighbours_are_related(features, others, strata):
            return True
    return False
