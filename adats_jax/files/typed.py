"""Tables whose columns have types: what they all share, and Feather and DataFrames. Arrow reads them."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from adats_jax.errors import InputError
from adats_jax.files.cells import Cells, Habits
from adats_jax.inputs.columns import as_arrow, frame_names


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


@dataclasses.dataclass(frozen=True)
class Typed:
    kind: str
    header: Sequence[str]
    read: Callable[[list[str]], Iterator[Any]]  # It gives Arrow tables that hold at least the named columns.
    declared_bytes: Callable[[list[str]], int] = lambda names: 0  # The least that they take, if the file says.
    may_quote_numbers: bool = False
    hint = ""

    def pieces(
        self, columns: Sequence[int], numbers: Collection[int], habits: Habits, aligned: bool
    ) -> Iterator[Cells]:
        names, first_row = [self.header[column] for column in columns], 0
        counts = collections.Counter(self.header)
        for name in names:
            if counts[name] > 1:
                raise InputError(f"two columns are named {name!r}")
        with reporting_damage(self.kind):
            for table in filter(len, self.read(names)):
                present = set(table.column_names)
                cells = [table[name] if name in present else pa.nulls(len(table)) for name in names]
                cells = [one if isinstance(one, pa.ChunkedArray) else pa.chunked_array([one]) for one in cells]
                locate = functools.partial(_row_at, first_row)
                by_place = dict(zip(columns, cells, strict=True))
                yield Cells(by_place, self.header, locate, habits, True, self.may_quote_numbers, first_row)
                first_row += len(table)


def open_feather(path: Path, is_stream: bool) -> Typed:
    def reader(fields: list[int]) -> Any:
        options = pa.ipc.IpcReadOptions(included_fields=fields)
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(pa.memory_map(str(path)), options=options)

    def read(names: list[str]) -> Iterator[Any]:
        file = reader(list(map(header.index, names)))
        for batch in file if is_stream else map(file.get_batch, range(file.num_record_batches)):
            batch.validate(full=True)  # Feather's arrays are used as they lie, so damage could point anywhere.
            yield batch

    def declared_bytes(names: list[str]) -> int:
        import pyarrow.dataset

        with reporting_damage("Feather"):
            return 0 if is_stream else 4 * len(names) * pyarrow.dataset.dataset(path, format="ipc").count_rows()

    with reporting_damage("Feather"):
        header = reader([]).schema.names
    return Typed("Feather", header, read, declared_bytes)


def open_frame(frame: Any) -> Typed:
    header = frame_names(frame)

    def read(names: list[str]) -> Iterator[Any]:
        """Only the columns in use are converted, so the others may hold anything."""
        is_pandas = hasattr(frame, "iloc")
        yield as_arrow(frame.iloc[:, [header.index(name) for name in names]] if is_pandas else frame.select(names))

    return Typed("table", header, read)
