"""Tables whose columns have types: Parquet, Feather, JSON Lines and DataFrames. Arrow reads them all."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from adats_jax.errors import InputError
from adats_jax.files.cells import Cells, Habits
from adats_jax.files.text import blocks, open_text
from adats_jax.inputs.columns import as_arrow, frame_names

_PIECE_VALUES = 2**21  # 16 MiB of float64 at a time.
_JSON_LINES = "JSON Lines"


@contextlib.contextmanager
def _reporting_damage(kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise InputError(f"the file is not valid {kind}, or is truncated ({str(error)[:200]})") from error


def _row_at(first_row: int, row: int) -> str:
    return f"row {first_row + row}"


class Typed:
    """`read` gives Arrow tables that hold at least the named columns."""

    def __init__(self, kind: str, header: Sequence[str], read: Callable[[list[str]], Iterator[Any]]) -> None:
        self._kind, self.header, self._read = kind, list(header), read

    def pieces(
        self, columns: Sequence[int], numbers: Collection[int], habits: Habits, aligned: bool
    ) -> Iterator[Cells]:
        names, first_row = [self.header[column] for column in columns], 0
        for name in names:
            if self.header.count(name) > 1:
                raise InputError(f"two columns are named {name!r}")
        with _reporting_damage(self._kind):
            for table in filter(len, self._read(names)):
                present = set(table.column_names)
                cells = [table[name] if name in present else pa.nulls(len(table)) for name in names]
                cells = [one if isinstance(one, pa.ChunkedArray) else pa.chunked_array([one]) for one in cells]
                locate = functools.partial(_row_at, first_row)
                yield Cells(
                    dict(zip(columns, cells, strict=True)), self.header, locate, habits, True, self._kind == _JSON_LINES
                )
                first_row += len(table)


def open_parquet(path: Path) -> Typed:
    import pyarrow.parquet

    with _reporting_damage("Parquet"):
        file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**16)

    def read(names: list[str]) -> Iterator[Any]:
        if file.metadata.num_rows:
            first = next(file.iter_batches(1, columns=names))
            yield from file.iter_batches(max(1, 8 * _PIECE_VALUES // max(8, first.nbytes)), columns=names)

    return Typed("Parquet", file.schema_arrow.names, read)


def open_feather(path: Path, is_stream: bool) -> Typed:
    def reader() -> Any:
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(pa.memory_map(str(path)))

    def read(names: list[str]) -> Iterator[Any]:
        file = reader()
        yield from file if is_stream else map(file.get_batch, range(file.num_record_batches))

    with _reporting_damage("Feather"):
        return Typed("Feather", reader().schema.names, read)


def open_json_lines(path: Path) -> Typed:
    import pyarrow.json

    def read(names: list[str]) -> Iterator[Any]:
        with open_text(path) as text:
            for _, block in blocks(text, 1, has_quoted_lines=False):
                if content := block.encode(errors="replace").strip():
                    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
                    yield pyarrow.json.read_json(pa.BufferReader(content), options)

    with _reporting_damage(_JSON_LINES):
        return Typed(_JSON_LINES, next(read([])).column_names, read)


def open_frame(frame: Any) -> Typed:
    header = frame_names(frame)

    def read(names: list[str]) -> Iterator[Any]:
        """Only the columns in use are converted, so the others may hold anything."""
        is_pandas = hasattr(frame, "iloc")
        yield as_arrow(frame.iloc[:, [header.index(name) for name in names]] if is_pandas else frame.select(names))

    return Typed("table", header, read)
