"""The ids by which late labels find their rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_array
from adats_jax.inputs.names import as_text

_MISSING = frozenset(("", "None", "nan", "NaT", "<NA>"))


class Ids(NamedTuple):
    """Ids are compared as text, so that 12 from an array, and 12 or 12.0 from a CSV file, are one id."""

    texts: list[str]
    are_numbers: bool

    def take(self, rows: np.ndarray) -> "Ids":
        return Ids([self.texts[row] for row in rows.tolist()], self.are_numbers)


def _without_decimals(text: str) -> str:
    """pandas writes a column of whole numbers as 12.0 if it ever held a missing value."""
    return text[:-2] if text.endswith(".0") and text[:-2].removeprefix("-").isdecimal() else text


def check_ids(ids: Any, rows: int | None = None, first_row: int = 0) -> Ids:
    """`rows` is how many there must be, and `first_row` a chunk's offset."""
    if ids is None:
        raise InputError("ids are missing; give each row an id, by which its label can find it")
    if np.ndim(ids) == 0:  # One id, or a collection that NumPy does not look into.
        ids = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    array = as_array(ids, "ids").reshape(-1)
    if rows is not None and len(array) != rows:
        raise InputError(f"there are {len(array):,} ids for {rows:,} rows; give one id a row")
    if array.dtype.kind in "iu":
        return Ids(list(map(str, array.tolist())), True)
    if array.dtype.kind == "f" and (too_large := np.abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1)).any():
        raise InputError(
            f"the id in row {first_row + np.argmax(too_large)} is too large for {array.dtype}, so it has lost digits; "
            "give ids as integers or text"
        )
    texts = [
        _without_decimals(as_text(value).strip()) for value in (array if array.dtype.kind == "M" else array.tolist())
    ]
    if not _MISSING.isdisjoint(texts):
        raise InputError(f"there is no id in row {first_row + [text in _MISSING for text in texts].index(True)}")
    return Ids(texts, array.dtype.kind == "f" and not (array % 1).any())
