"""The order of the calibration rows does no harm.

Folds are stretches of the rows, which is right for rows in the order that they came. In a sorted file a stretch is a
range of values that the other folds never saw, so such rows are mixed first.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from adats_jax.inputs.dependence.bookkeeping import numbering_columns, tells_time
from adats_jax.inputs.dependence.independence import dense_codes
from adats_jax.inputs.dependence.row_pairs import class_strata, moves_one_way, pairs_apart
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import FOLDS
from adats_jax.numerics.softmax import at_labels, log_softmax

_PAIRS = 512  # This many pairs of rows are compared, a fold's length apart.
_FEWEST_PAIRS = 80  # However many classes there are.
_SORTED_COLUMNS = 32  # Nobody sorts by the score of one class among more.
_SORT_LEVELS = 8  # A file may be sorted by one column, then by another, and so on.
_RUNS_OF_A_CLASS = 4  # A few sorted files may have been joined.
_MOST_ONE_HOT = 12  # More yes-or-no columns that each come in one run are periods, and no keys that someone chose.


def _sort_keys(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """What people sort rows by: the confidence, the predicted class, the label's score, or one class's."""
    logs = np.maximum(log_softmax(logits.astype(np.float64)), -1e30)
    keys = [logs.max(axis=-1), logs.argmax(axis=-1), at_labels(logs, labels.clip(0)), logits.max(axis=-1)]
    each_class = [scores.reshape(len(logs), -1)[:, :_SORTED_COLUMNS] for scores in (logs, logits)]
    return np.column_stack([*keys, *each_class])


def _is_sorted_by_score(outputs: ClassifierOutputs, strata: np.ndarray) -> bool:
    most = max(_FEWEST_PAIRS, min(_PAIRS, 2**20 // outputs.logits[0].size))
    first, _, later = pairs_apart(strata, 1 / FOLDS, most)
    if not len(first):
        return False
    before = _sort_keys(outputs.logits[first], outputs.labels[first])
    after = _sort_keys(outputs.logits[later], outputs.labels[later])
    return bool(moves_one_way(before, after).any())


def _sorted_features(rows: CalibrationSet, strata: np.ndarray) -> list[int]:
    features = rows.clean.features
    if features is None:
        return []
    first, _, later = pairs_apart(strata, 1 / FOLDS, _PAIRS)
    before = features[first]
    after = features[later]
    for column, categories in enumerate(rows.schema.categories):
        if categories:  # Numbered as they first come, they rise if their rows are together, in whatever order.
            codes = dense_codes(features[:, column])
            before[:, column] = codes[first]
            after[:, column] = codes[later]
    return np.flatnonzero(moves_one_way(before, after)).tolist()


def _interleaved(strata: np.ndarray) -> np.ndarray:
    """An order that spreads each stratum evenly over the file, and keeps the order within it.

    If each row is a stratum of its own, this is a shuffle.
    """
    sizes = np.bincount(strata)
    ranks = np.argsort(np.argsort(strata, kind="stable")) - (np.cumsum(sizes) - sizes)[strata]
    offsets = np.random.default_rng(0).random(len(sizes))
    return np.argsort((ranks + offsets[strata]) / sizes[strata], kind="stable")


def in_order_of_time(labels: np.ndarray) -> np.ndarray:
    """The indices of the rows as they came. A file that is sorted by label has that order only within each class."""
    strata = class_strata(labels)
    is_sorted = np.count_nonzero(np.diff(strata)) <= _RUNS_OF_A_CLASS * strata.max()
    return _interleaved(strata) if is_sorted else np.arange(len(labels))


class _Sorting(NamedTuple):
    """How the rows were found to be sorted."""

    keys: list[int]  # The real features that they are sorted by.
    times: list[int]  # Those that say when each came.
    strata: np.ndarray | None  # Rows that agree in their class and in all the keys. None if their order can stay.


def _find_sorting(rows: CalibrationSet, ignored: list[int]) -> _Sorting:
    """Look for a sorted column within each class, then within each of its values, and so on."""
    clean = rows.clean
    strata = class_strata(clean.labels)
    keys: list[int] = []
    times: list[int] = []
    for _ in range(_SORT_LEVELS):
        found = [column for column in _sorted_features(rows, strata) if column not in ignored]
        if found and tells_time(rows, found, strata):
            times = found
            break
        keys += found
        if _is_sorted_by_score(clean, strata):
            return _Sorting(keys, times, strata=np.arange(len(clean)))
        if not found or clean.features is None:
            break
        for column in found:
            strata = dense_codes(strata.astype(np.int64) * len(clean) + dense_codes(clean.features[:, column]))
    return _Sorting(keys, times, strata if keys else None)


def _are_one_hot_periods(features: np.ndarray | None, keys: list[int]) -> bool:
    return features is not None and sum(len(np.unique(features[:, key])) == 2 for key in keys) > _MOST_ONE_HOT


def with_harmless_order(rows: CalibrationSet) -> CalibrationSet:
    """The rows, mixed if they came sorted, with a record of the features that no fit may learn from."""
    features = rows.clean.features
    numbering = [] if features is None else numbering_columns(rows)
    keys, times, strata = _find_sorting(rows, numbering)
    rows = dataclasses.replace(rows, ignored_columns=tuple(sorted(numbering + times)))
    if strata is None or _are_one_hot_periods(features, keys):
        return rows
    return dataclasses.replace(rows, sort_columns=tuple(keys)).take(_interleaved(strata))
