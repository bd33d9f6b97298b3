"""The ids by which late labels find their rows."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_array
from adats_jax.names import HEX_PREFIX, MISSING_AS_KEY, as_text, bytes_as_id


class IdKind(enum.IntEnum):
    """The type that ids were given in. They are returned in the same type."""

    TEXT = 0
    NUMBERS = 1
    BYTES = 2


class Ids(NamedTuple):
    """Ids are compared as text, so that 12 from an array, and 12 or 12.0 from a CSV file, are one id."""

    texts: list[str]
    kind: IdKind

    def take(self, rows: np.ndarray) -> "Ids":
        return Ids([self.texts[row] for row in rows.tolist()], self.kind)

    def as_given(self) -> np.ndarray:
        if self.kind == IdKind.TEXT:
            return np.array(self.texts)
        if self.kind == IdKind.BYTES:  # NumPy's own bytes would lose the zeros at their end.
            raw = [bytes.fromhex(text[2:]) if text.startswith(HEX_PREFIX) else text.encode() for text in self.texts]
            return np.array(raw, object)
        numbers = list(map(int, self.texts))
        low = min(numbers, default=0)
        high = max(numbers, default=0)
        fitting = [kind for kind in (np.int64, np.uint64) if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max]
        return np.array(numbers, fitting[0] if fitting else object)


def _without_decimals(text: str) -> str:
    """pandas writes a column of whole numbers as 12.0 if it ever held a missing value."""
    return text[:-2] if text.endswith(".0") and text[:-2].removeprefix("-").isdecimal() else text


def check_ids(ids: Any, rows: int | None = None, first_row: int = 0) -> Ids:
    """Check ids and turn them into text. `rows` is how many there must be, and `first_row` a chunk's offset."""
    if ids is None:
        raise InputError("ids are missing; give each row an id, by which its label can find it")
    if np.ndim(ids) == 0:  # One id, or a collection that NumPy does not look into.
        ids = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    array = as_array(ids, "ids").reshape(-1)
    if rows is not None and len(array) != rows:
        raise InputError(f"there are {len(array):,} ids for {rows:,} rows; give one id a row")
    # NumPy rounds a list of large and small integers to floats, and cuts the zeros off the end of bytes.
    cells = np.array(ids, object).ravel().tolist() if array.dtype.kind in "fSO" else []
    if cells and all(isinstance(cell, bytes) and cell for cell in cells):
        return Ids(list(map(bytes_as_id, cells)), IdKind.BYTES)
    if array.dtype.kind in "iu" or (cells and all(isinstance(cell, int | np.integer) for cell in cells)):
        return Ids(list(map(str, cells or array.tolist())), IdKind.NUMBERS)
    if array.dtype.kind == "f":
        too_large = np.abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1)
        if too_large.any():
            raise InputError(
                f"the id in row {first_row + np.argmax(too_large)} is too large for {array.dtype}, so it has lost "
                "digits; give ids as integers or text"
            )
    values = array if array.dtype.kind == "M" else array.tolist()
    texts = [_without_decimals(as_text(value).strip()) for value in values]
    if not MISSING_AS_KEY.isdisjoint(texts):
        row = [text in MISSING_AS_KEY for text in texts].index(True)
        raise InputError(f"there is no id in row {first_row + row}")
    are_whole_numbers = array.dtype.kind == "f" and not (array % 1).any()
    return Ids(texts, IdKind.NUMBERS if are_whole_numbers else IdKind.TEXT)
