"""The one way in: whatever its source, a table is a header, and Arrow columns that come a piece at a time."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from adats_jax.errors import InputError
from adats_jax.inputs.columns import as_arrow, frame_names
from adats_jax.names import repeated


class PieceRequest(NamedTuple):
    places: list[int]  # Of columns, in the header.
    size: int  # Of a piece, in bytes, roughly.
    numbers: Collection[int] = ()  # The places of those that should hold numbers.
    aligned: bool = False  # Whether a row of empty cells above others is an error: leaving it out would shift them.


class Piece(NamedTuple):
    table: Any  # An Arrow table of the columns that were asked for, in that order.
    locate: Callable[[int], str]  # From a row of this piece to "line 7" or "row 5".


@contextlib.contextmanager
def reporting_damage(kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        if isinstance(error, MemoryError):
            raise InputError(f"the file needs more memory than there is, or is damaged ({error})") from error
        raise InputError(f"the file is not valid {kind}, or is truncated ({str(error)[:200]})") from error


def _row_at(first_row: int, row: int) -> str:
    return f"row {first_row + row}"


class SourceTable:
    """A new kind of source gives its `header` and its `batches`."""

    kind = "table"
    header: Sequence[str]
    has_types = True  # Without them, a column of text may turn out to be numbers.

    def batches(self, names: list[str], size: int) -> Iterator[Any]:
        """Arrow tables of about `size` bytes, with the named columns. One that a batch lacks counts as empty."""
        raise NotImplementedError

    def declared_bytes(self, names: list[str]) -> int:
        """The least that these columns take once they are read, if the file says."""
        return 0

    def pieces(self, request: PieceRequest) -> Iterator[Piece]:
        names = [self.header[place] for place in request.places]
        wanted = set(names)
        if (twice := repeated([name for name in self.header if name in wanted])) is not None:
            raise InputError(f"two columns are named {twice!r}")
        first_row = 0
        with reporting_damage(self.kind):
            for batch in filter(len, self.batches(names, request.size)):
                table = pa.table(batch)
                for name in wanted.difference(table.column_names):
                    table = table.append_column(name, pa.nulls(len(table)))
                yield Piece(table.select(names), functools.partial(_row_at, first_row))
                first_row += len(batch)


def _is_nested(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {float, int, str} and not all(map(np.isscalar, value))
    return isinstance(value, Mapping) or (hasattr(value, "__dict__") and not isinstance(value, str))


def _as_json(value: Any) -> Any:
    """For what `json` does not know: arrays, Spark's vectors, and the objects of an API's client."""
    value = value.toArray() if hasattr(value, "toArray") else value
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", None) or str(value)


def column_of(values: list[Any]) -> Any:
    """Objects stay as JSON, since Arrow would give every row the keys of all rows. Mixed values become text."""
    is_nested = not set(map(type, values)) <= {float, int, str} and any(map(_is_nested, values))
    if not is_nested:
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    try:
        texts = [one if one is None or isinstance(one, str) else json.dumps(one, default=_as_json) for one in values]
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a column holds objects that cannot be read ({error})") from error
    column = pa.array([text and text.encode(errors="replace") for text in texts], pa.string())
    return column.cast(pa.json_()) if is_nested else column


def records_as_arrow(records: Sequence[Mapping[str, Any]], names: list[str]) -> Any:
    return pa.table({name: column_of([record.get(name) for record in records]) for name in names})


@dataclasses.dataclass
class Records(SourceTable):
    """A list with a dictionary for each row."""

    records: Sequence[Mapping[str, Any]]
    has_types = False

    def __post_init__(self) -> None:
        self.header = [key for key in {key: 0 for record in self.records for key in record} if isinstance(key, str)]

    def batches(self, names: list[str], size: int) -> Iterator[Any]:
        yield records_as_arrow(self.records, names)


@dataclasses.dataclass
class FrameTable(SourceTable):
    """A pandas or Polars DataFrame, or an Arrow table."""

    frame: Any

    def __post_init__(self) -> None:
        self.header = frame_names(self.frame)

    def batches(self, names: list[str], size: int) -> Iterator[Any]:
        """Only the columns in use are converted, so the others may hold anything."""
        if not hasattr(self.frame, "iloc"):
            yield as_arrow(self.frame.select(names))
            return
        frame = self.frame.set_axis(self.header, axis=1)[names]
        nested = [name for name in names if frame[name].dtype == object and any(map(_is_nested, frame[name]))]
        plain = as_arrow(frame.drop(columns=nested))
        columns = dict(zip(plain.column_names, plain.columns, strict=True))
        yield pa.table(columns | {name: column_of(frame[name].tolist()) for name in nested})
