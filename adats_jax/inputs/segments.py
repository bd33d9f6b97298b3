"""The segments that a user gives as `by`, such as each row's region."""

from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_array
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
    if values.dtype.kind in "fiub":
        distinct, codes = np.unique(values, return_inverse=True)
        refuse_many_segments(len(distinct))
        return codes, tuple(MISSING_SEGMENT if name != name else name for name in distinct.tolist())
    if values.dtype.kind == "M":
        values = np.datetime_as_string(values, "auto")
    texts = list(map(as_text, values.tolist()))
    texts = [MISSING_SEGMENT if text in _NO_VALUE else text for text in texts]
    refuse_many_segments(len(names := set(texts)))
    index = {name: code for code, name in enumerate(sorted(names))}
    return np.array([index[text] for text in texts], np.intp), tuple(index)
