"""What `apply` and `track --ask` write, a chunk at a time, so that memory does not grow with the rows."""

import contextlib
import csv
import shutil
import tempfile
import types
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from adats_jax.errors import InputError
from adats_jax.files.cache import write_npy_header
from adats_jax.files.numbers import inert
from adats_jax.inputs.columns import column_numbers, column_text, is_text, is_vector
from adats_jax.names import repeated
from adats_jax.runtime.atomic import atomic_file

_MAX_PADDING = 20
_FREE_CHARACTERS = 2**24  # Up to 64 MiB, text in an .npz may be padded by any amount.
SUFFIXES = (".npz", ".npy", ".csv", ".tsv", ".parquet")
# For results that have a column for each class. The last two do only in a multi-label task.
_PREFIXES = {"probabilities": "prob_", "prediction_set": "in_set_", "action": "action_", "flagged": "flagged_"}


class Chunk(NamedTuple):
    results: dict[str, np.ndarray]  # The probabilities come first.
    kept: dict[str, Any]  # NumPy arrays, or Arrow columns.


def _without_clashes(names: Sequence[str]) -> None:
    if (name := repeated(names)) is not None:
        raise InputError(f"{name} cannot be kept, because the output has its own {name}")


def _as_table(chunk: Chunk, classes: Sequence[str]) -> Any:
    """Leading axes are flattened, and a kept value is repeated for each row under its index."""
    rows = chunk.results["probabilities"].size // len(classes)
    names = list(chunk.kept)
    columns = []
    for name, column in chunk.kept.items():
        if isinstance(column, np.ndarray):
            if rows % column.size or column.shape != chunk.results["probabilities"].shape[: column.ndim]:
                raise InputError(f"{name} has several values a row, so it can be kept only in an .npz")
            column = pa.array(np.repeat(column.ravel(), rows // column.size))
        columns.append(column)
    for name, values in chunk.results.items():
        is_by_class = values.shape == chunk.results["probabilities"].shape
        names += [_PREFIXES[name] + label for label in classes] if is_by_class else [name]
        columns += list(np.ascontiguousarray(values.reshape(rows, -1).T))
    if chunk.kept:
        _without_clashes(names)
    return pa.table(columns, names)


def _cells(column: Any) -> list[Any]:
    if is_vector(column) or pa.types.is_nested(column.type):
        return column.to_pylist()
    text = column_text(column.cast("int8") if pa.types.is_boolean(column.type) else column).tolist()
    return list(map(inert, text)) if is_text(column) else text


def _write_delimited(file: IO[bytes], tables: Iterable[Any], delimiter: str) -> None:
    for index, table in enumerate(tables):
        lines: list[str] = []
        # The writer quotes a carriage return only if its lines end in one, so that is cut off afterwards.
        writer = csv.writer(types.SimpleNamespace(write=lines.append), delimiter=delimiter, lineterminator="\r\n")
        if index == 0:
            writer.writerow(map(inert, table.column_names))
        writer.writerows(zip(*map(_cells, table.columns), strict=True))
        file.write("".join(f"{line[:-2]}\n" for line in lines).encode())


def _write_parquet(file: IO[bytes], tables: Iterable[Any]) -> None:
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            # JSON Lines gives no type to a column that is empty in its first piece.
            fields = [field.with_type(pa.string()) if pa.types.is_null(field.type) else field for field in table.schema]
            writer = writer or stack.enter_context(pyarrow.parquet.ParquetWriter(file, pa.schema(fields)))
            try:
                writer.write_table(table.cast(writer.schema))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise InputError(f"a kept column changes its type within the file ({error})") from error


def _as_array(column: Any, name: str) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return column
    if is_vector(column):
        return column_numbers(column, name)
    array = column.to_numpy(zero_copy_only=False)
    return column_text(column) if is_text(column) or array.dtype == object else array


class _Spool:
    """A .npy header needs the number of rows and the longest text, which a table reveals only at its end."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        self._name = name
        self._pieces = list[tuple[tuple[int, ...], np.dtype]]()
        self._texts = self._characters = self._longest = 0

    def _at_one_width(self, texts: np.ndarray) -> np.ndarray:
        lengths = list(map(len, texts.tolist()))
        self._texts = self._texts + len(lengths)
        self._characters = self._characters + sum(lengths)
        self._longest = max(self._longest, *lengths)
        if self._texts * self._longest > max(_FREE_CHARACTERS, _MAX_PADDING * self._characters):
            raise InputError(
                f"{self._name} has a cell of {self._longest:,} characters, and an .npz pads every cell to that, past "
                f"the limit of {_MAX_PADDING} times the text's size; write a .parquet or .csv file"
            )
        return texts.astype(str)

    def add(self, array: np.ndarray) -> None:
        array = self._at_one_width(array) if array.dtype == object else array
        self._file.write(array.tobytes())
        self._pieces.append((array.shape, array.dtype))

    def copy_to(self, target: IO[bytes]) -> None:
        shapes, kinds = zip(*self._pieces, strict=True)
        common = np.result_type(*set(kinds))
        write_npy_header(target, (sum(shape[0] for shape in shapes), *shapes[0][1:]), common)
        self._file.seek(0)
        if set(kinds) == {common}:
            shutil.copyfileobj(self._file, target)
            return
        for shape, dtype in self._pieces:
            target.write(
                np.frombuffer(self._file.read(int(np.prod(shape)) * dtype.itemsize), dtype).astype(common).tobytes()
            )


def _write_arrays(file: IO[bytes], chunks: Iterable[Chunk], scratch: Path, is_archive: bool) -> None:
    with contextlib.ExitStack() as stack:
        spools: dict[str, _Spool] = {}
        for results, kept in chunks:
            _without_clashes([*results, *kept])
            for name, column in (results | kept).items():
                if name not in spools:
                    spools[name] = _Spool(stack.enter_context(tempfile.TemporaryFile(dir=scratch)), name)
                spools[name].add(_as_array(column, name))
        if not is_archive:
            spools["probabilities"].copy_to(file)
            return
        archive = stack.enter_context(zipfile.ZipFile(file, "w"))
        for name, spool in spools.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                spool.copy_to(member)


def _write_tables(file: IO[bytes], tables: Iterable[Any], suffix: str) -> None:
    if suffix == ".parquet":
        _write_parquet(file, tables)
    else:
        _write_delimited(file, tables, "\t" if suffix == ".tsv" else ",")


def write_table(path: Path, columns: dict[str, Any]) -> None:
    """As Parquet or TSV if the name says so, and otherwise as CSV."""
    with atomic_file(path) as file:
        _write_tables(file, [pa.table(columns)], path.suffix.lower())


def write_results(path: Path, chunks: Iterable[Chunk], classes: Sequence[str]) -> None:
    suffix = path.suffix.lower()
    with atomic_file(path) as file:
        if suffix in (".npz", ".npy"):
            _write_arrays(file, chunks, path.resolve().parent, suffix == ".npz")
        else:
            _write_tables(file, (_as_table(chunk, classes) for chunk in chunks), suffix)
