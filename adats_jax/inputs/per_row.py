"""What a user gives for each row, beside its label: its group, weight, count, propensity and segment."""

import math
import numbers
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_array, as_numbers, cells_as_text, is_text_array, refuse_many_bytes
from adats_jax.inputs.columns import usual_spellings
from adats_jax.limits import MAX_SEGMENTS
from adats_jax.names import MISSING_AS_KEY, MISSING_AS_TEXT, as_text

MISSING_SEGMENT = "(missing)"
_FEW_GROUPS = 20  # With fewer, no set can promise the default coverage of 95%.
_BYTES_BESIDE_A_ROW = 64  # For its label, its place, its unit and the like.
_USUAL_BATCH = 64
_FEW_LARGE_GROUPS = 100  # With fewer, sets are far too large, and `accept` answers nothing.
_ROWS_TO_LOSE = 100  # Fewer rows teach little even if they are independent.


def one_a_row(array: np.ndarray, leading: tuple[int, ...], name: str) -> np.ndarray:
    """Flatten to one value a row. A value given for a whole sentence, say, is repeated for each of its tokens."""
    if array.shape in ((math.prod(leading),), (*leading, 1)):
        return array.reshape(-1)
    if array.shape != leading[: array.ndim]:
        raise InputError(f"{name} has shape {array.shape}, but the rows have shape {leading}; give one value a row")
    return np.repeat(array.reshape(-1), math.prod(leading[array.ndim :]))


def group_ids(groups: Any, leading: tuple[int, ...], first_row: int = 0) -> np.ndarray | None:
    """Each row's group id, or None if the rows are not grouped. `first_row` is a chunk's offset.

    Without `groups`, the rows under one index of the first axis, such as a sentence's tokens, are a group.
    """
    if groups is None:
        sizes = [size for size in leading if size > 1]
        return np.repeat(first_row + np.arange(sizes[0]), math.prod(sizes[1:])) if len(sizes) > 1 else None
    array = as_array(groups, "groups")
    if array.dtype == object:
        array = cells_as_text(array)
    missing = np.isin(array, list(MISSING_AS_TEXT)) if is_text_array(array) else array != array
    if missing.any():
        raise InputError(f"groups has no value in row {first_row + np.argmax(missing)}")
    return one_a_row(array, leading, "groups")


def refuse_stacked_batches(leading: tuple[int, ...], class_axis: int | None) -> None:
    """Refuse a leading axis that makes many rows into so few groups that nothing can be learnt from them."""
    sizes = [size for size in leading if size > 1]
    are_images = class_axis == 1  # Then the first axis has been said to be that of a batch's images.
    if len(sizes) < 2 or are_images or math.prod(sizes) < _ROWS_TO_LOSE:
        return
    if sizes[0] < (_FEW_LARGE_GROUPS if math.prod(sizes[1:]) >= _USUAL_BATCH else _FEW_GROUPS):
        raise InputError(
            f"the rows have shape {leading}, so they count as only {sizes[0]} independent groups. Are these batches, "
            "or the shards of several devices? Then concatenate them, or reshape them to (rows, classes). If each "
            "really is one group, such as a document's tokens, give its id as groups= (--groups)"
        )


def group_codes(ids: np.ndarray | None) -> np.ndarray | None:
    return None if ids is None else np.unique(ids, return_inverse=True)[1].astype(np.int32)


def given_weights(weights: Any, leading: tuple[int, ...], first_row: int = 0) -> np.ndarray | None:
    if weights is None:
        return None
    array = one_a_row(as_numbers(weights, "sample_weight"), leading, "sample_weight").astype(np.float64)
    bad = ~np.isfinite(array) | (array < 0)
    if bad.any():
        row = first_row + np.argmax(bad)
        raise InputError(f"sample_weight must be finite and 0 or more, but row {row} has {array[bad][0]}")
    return array


def relative_weights(weights: np.ndarray | None) -> np.ndarray | None:
    """Scale the weights so that the largest is 1. Only their ratios matter."""
    if weights is None:
        return None
    if not weights.any():
        raise InputError("sample_weight is zero in every row")
    return (weights / weights.max()).astype(np.float32)


def check_weights(weights: Any, leading: tuple[int, ...]) -> np.ndarray | None:
    return relative_weights(given_weights(weights, leading))


def check_counts(counts: Any, leading: tuple[int, ...], width: int) -> np.ndarray | None:
    """How many rows each one stands for. `width` is the number of values in a row."""
    if counts is None:
        return None
    array = one_a_row(as_numbers(counts, "counts"), leading, "counts").astype(np.float64)
    bad = ~np.isfinite(array) | (array < 0) | (array != np.floor(array))
    if bad.any():
        raise InputError(f"counts must be whole numbers of 0 or more, but row {np.argmax(bad)} has {array[bad][0]}")
    refuse_many_bytes(int(array.sum()) * (4 * width + _BYTES_BESIDE_A_ROW), "repeating each row by its count")
    return array.astype(np.int64)


def check_propensity(propensity: Any, is_labelled: np.ndarray, first_row: int = 0) -> np.ndarray:
    """Each row's chance of getting a label, with NaN where none is given."""
    rows = len(is_labelled)
    if propensity is None or np.isscalar(propensity):
        propensity = np.full(rows, np.nan if propensity is None else propensity)
    array = one_a_row(as_numbers(propensity, "propensity"), (rows,), "propensity").astype(np.float64)
    bad = is_labelled & ((array <= 0) | (array > 1))
    if bad.any():
        row = first_row + np.argmax(bad)
        raise InputError(f"a propensity is a chance, above 0 and at most 1, but row {row} has {array[bad][0]}")
    return array


def refuse_many_segments(count: int) -> None:
    if count > MAX_SEGMENTS:
        raise InputError(
            f"by has {count:,} different values, past the limit of {MAX_SEGMENTS:,} segments; put them in bands first"
        )


def check_segments(by: Any, leading: tuple[int, ...]) -> tuple[np.ndarray, tuple[Any, ...]]:
    """A code for each row, and the segments' names in order. Numbers and truth values stay so; all else is text."""
    if isinstance(by, str):
        raise InputError(f"by is the text {by!r}, but here it must be each row's segment, such as frame[{by!r}]")
    values = one_a_row(as_array(by, "by"), leading, "by")
    if values.dtype.kind == "f" and hasattr(by, "to_list") and not str(by.dtype).lower().startswith("float"):
        values = one_a_row(np.array(by.to_list(), object), leading, "by")  # Integers with nulls, which floats round.
    if values.dtype.kind in "fiub":
        distinct, codes = np.unique(values, return_inverse=True)
        refuse_many_segments(len(distinct))
        names = distinct.astype(str).astype(float) if values.dtype.kind == "f" else distinct  # float32's 0.1 stays so.
        return codes, tuple(MISSING_SEGMENT if name != name else name for name in names.tolist())
    if values.dtype.kind == "M":
        values = np.datetime_as_string(values, "auto")
    cells = values.tolist()
    texts = [MISSING_SEGMENT if text in MISSING_AS_KEY else text for text in map(as_text, cells)]
    if not any(isinstance(value, numbers.Real) and value == value for value in cells):
        usual = usual_spellings(texts)
        texts = [usual[text] for text in texts]
    given = dict(zip(texts, cells, strict=True))
    refuse_many_segments(len(given))
    missing = [MISSING_SEGMENT] if MISSING_SEGMENT in given else []
    given.pop(MISSING_SEGMENT, None)
    are_numbers = all(isinstance(value, numbers.Real) for value in given.values())
    ordered = [*sorted(given.values()), *missing] if are_numbers else sorted([*given, *missing])
    index = {as_text(name): code for code, name in enumerate(ordered)}
    return np.array([index[text] for text in texts], np.intp), tuple(ordered)
