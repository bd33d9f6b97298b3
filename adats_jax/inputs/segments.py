"""The segments that a user gives as `by`, such as each row's region."""

import numbers
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_array
from adats_jax.inputs.columns import usual_spellings
from adats_jax.inputs.groups import one_a_row
from adats_jax.inputs.names import as_text
from adats_jax.limits import MAX_SEGMENTS

MISSING_SEGMENT = "(missing)"
_NO_VALUE = frozenset(("", "None", "nan", "<NA>", "NaT"))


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
    texts = [MISSING_SEGMENT if text in _NO_VALUE else text for text in map(as_text, cells)]
    if not any(isinstance(value, numbers.Real) and value == value for value in cells):
        usual = usual_spellings(texts)
        texts = [usual[text] for text in texts]
    refuse_many_segments(len(given := dict(zip(texts, cells, strict=True))))
    missing = [MISSING_SEGMENT] * (MISSING_SEGMENT in given)
    given.pop(MISSING_SEGMENT, None)
    are_numbers = all(isinstance(value, numbers.Real) for value in given.values())
    ordered = [*sorted(given.values()), *missing] if are_numbers else sorted([*given, *missing])
    index = {as_text(name): code for code, name in enumerate(ordered)}
    return np.array([index[text] for text in texts], np.intp), tuple(ordered)
