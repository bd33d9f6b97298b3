"""Groups and weights: which rows are not independent of each other, and how much each row counts."""

import math
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.outputs.arrays import as_array, as_numbers
from adats_jax.outputs.names import as_text
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.runtime.sharding import chunk_slices

_COMMON_SHARE = 0.1
_MIXED_SHARE = 0.05


def _one_a_row(array: np.ndarray, leading: tuple[int, ...], name: str) -> np.ndarray:
    """One entry for each row, or for each index of the first axes, such as each sentence."""
    if array.shape in ((math.prod(leading),), (*leading, 1)):
        return array.reshape(-1)
    if array.shape != leading[: array.ndim]:
        raise InputError(f"{name} has shape {array.shape}, but the rows have shape {leading}; give one value a row")
    return np.repeat(array.reshape(-1), math.prod(leading[array.ndim :]))


def check_groups(groups: Any, leading: tuple[int, ...]) -> np.ndarray | None:
    """Codes from 0. Without `groups`, the rows under one index of the first axis are a group."""
    if groups is None:
        sizes = [size for size in leading if size > 1]
        return np.repeat(np.arange(sizes[0], dtype=np.int32), math.prod(sizes[1:])) if len(sizes) > 1 else None
    array = as_array(groups, "groups")
    if array.dtype == object:
        array = np.array([as_text(value) for value in array.ravel().tolist()]).reshape(array.shape)
    missing = np.isin(array, ["", "None", "nan", "<NA>"]) if array.dtype.kind == "U" else array != array
    if missing.any():
        raise InputError(f"groups has no value in row {np.argmax(missing)}")
    codes = np.unique(array, return_inverse=True)[1].astype(np.int32).reshape(array.shape)
    return _one_a_row(codes, leading, "groups")


def check_weights(weights: Any, leading: tuple[int, ...]) -> np.ndarray | None:
    """Only their ratios matter, so the largest is made 1."""
    if weights is None:
        return None
    array = _one_a_row(as_numbers(weights, "sample_weight"), leading, "sample_weight").astype(np.float64)
    if (bad := ~np.isfinite(array) | (array < 0)).any():
        raise InputError(f"sample_weight must be finite and 0 or more, but row {np.argmax(bad)} has {array[bad][0]}")
    if not array.any():
        raise InputError("sample_weight is zero in every row")
    return (array / array.max()).astype(np.float32)


def row_hashes(values: np.ndarray, dropped_bits: int = 0) -> np.ndarray:
    """A 64-bit hash of each row of float32 values."""
    values = values.reshape(len(values), -1)
    factors = np.random.default_rng(0).integers(2**63, size=values.shape[1], dtype=np.uint64) * 2 + 1
    hashes = np.empty(len(values), np.uint64)
    for part in chunk_slices(*values.shape):
        bits = (values[part] + np.float32(0)).view(np.uint32) >> dropped_bits  # Adding 0 makes -0.0 into 0.0.
        hashes[part] = bits.astype(np.uint64) @ factors
    return hashes


def have_mixed_labels(cells: np.ndarray, labels: np.ndarray) -> bool:
    """Whether equal rows often differ in their label. Then the outputs are coarse, and such rows are no copies."""
    sizes, some_label = np.bincount(cells), np.empty((cells.max() + 1, *labels.shape[1:]), labels.dtype)
    some_label[cells] = labels
    is_mixed = np.bincount(cells, (some_label[cells] != labels).reshape(len(cells), -1).any(axis=1)) > 0
    return bool(sizes[is_mixed].sum() > _MIXED_SHARE * sizes[sizes > 1].sum())


def _copies(outputs: ClassifierOutputs) -> np.ndarray | None:
    """A code for each row, which identical rows share."""
    hashes = row_hashes(outputs.logits if outputs.features is None else outputs.features)
    if outputs.features is not None:
        hashes += row_hashes(outputs.logits) * np.uint64(3)
    _, cells, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(sizes) == len(cells) or (outputs.features is None and have_mixed_labels(cells, outputs.labels)):
        return None
    # One value that fills a tenth of the rows, such as an empty record, will be as common in new rows.
    is_common = (sizes > max(_COMMON_SHARE * len(cells), 10 * np.median(sizes)))[cells]
    return np.where(is_common, len(sizes) + np.arange(len(cells)), cells)


def independent_groups(outputs: ClassifierOutputs) -> np.ndarray:
    """Codes from 0, in order of first appearance: the given groups, joined wherever they hold identical rows."""
    given, copies = outputs.groups, _copies(outputs)
    if given is not None and copies is not None:
        from scipy.sparse import coo_array, csgraph

        first = given.max() + 1
        links = coo_array((np.ones(len(given), bool), (given, first + copies)), (first + copies.max() + 1,) * 2)
        joined = csgraph.connected_components(links, directed=False)[1][given]
        # Rows that recur everywhere, such as each sentence's first token, would join all groups into one.
        sizes = np.bincount(joined)
        if sizes.max() <= max(_COMMON_SHARE * len(given), np.bincount(given).max()):
            given = joined
    codes = copies if given is None else given
    if codes is None:
        return np.arange(len(outputs), dtype=np.int32)
    _, first_rows, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows)).astype(np.int32)[inverse]


def effective_rows(weights: np.ndarray) -> float:
    """How many equally weighted rows would give a mean as precise: (sum w)^2 / sum w^2."""
    return float(weights.sum(dtype=np.float64) ** 2 / np.square(weights, dtype=np.float64).sum())


def standard_error(values: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float:
    """Of the weighted mean, where only whole groups are independent."""
    totals = np.bincount(groups, weights * (values - np.average(values, weights=weights))) / weights.sum(dtype="f8")
    count = np.count_nonzero(np.bincount(groups))
    return float(np.sqrt(np.square(totals).sum() * count / max(count - 1, 1)))
