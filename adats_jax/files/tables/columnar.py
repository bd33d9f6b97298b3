"""Parquet, as one file or a folder of parts, and Feather."""

import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from adats_jax.errors import InputError
from adats_jax.files.column_names import natural_order
from adats_jax.files.source import naming
from adats_jax.files.tables.arrow_table import SourceTable, reporting_damage

# Their logs say which parts are current, so reading all the parts would count some rows twice.
_TABLE_FORMATS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}
_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # A postcode such as 01234 is none.
_NOTES = (".txt", ".md", ".json", ".yaml", ".yml", ".crc", ".log")  # Any other file in a folder must be Parquet.


def _is_hidden(name: str) -> bool:
    """As in Spark, a name that starts with _ is a job's own file, unless it is a partition such as _day=3."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _partition_keys(paths: list[Path], folder: Path) -> dict[Path, dict[str, Any]]:
    """The values that each part's folders give it. They are text, unless every one is a plain whole number."""
    folders = (part for path in paths for part in path.parent.relative_to(folder).parts)
    names = list(dict.fromkeys(urllib.parse.unquote(part.partition("=")[0]) for part in folders if "=" in part))
    as_text = pyarrow.dataset.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
    keys = {path: pyarrow.dataset.get_partition_keys(as_text.parse(f"/{path.relative_to(folder)}")) for path in paths}
    for name in names:
        holders = [own for own in keys.values() if own.get(name) is not None]
        if all(_PLAIN_NUMBER.fullmatch(own[name]) for own in holders):
            for own in holders:
                own[name] = int(own[name])
    return keys


def find_parts(folder: Path) -> dict[Path, dict[str, Any]]:
    """Each part, with the values that folders such as day=2026-03-01 give it. Part 2 comes before part 10."""
    for pattern, kind in _TABLE_FORMATS.items():
        if any(folder.glob(pattern)):
            raise InputError(f"this is {kind} table, whose folder may hold stale parts; write it out as plain Parquet")
    root = folder.resolve()
    with reporting_damage("Parquet"):
        entries = pa.fs.LocalFileSystem().get_file_info(pa.fs.FileSelector(str(root), recursive=True))
    files = [Path(entry.path) for entry in entries if entry.is_file]
    shown = [path for path in files if not any(map(_is_hidden, path.relative_to(root).parts))]
    paths = sorted((path for path in shown if path.suffix not in _NOTES), key=lambda path: natural_order(str(path)))
    if all(".csv" in path.suffixes for path in paths):
        raise InputError("the folder holds neither .npy files nor Parquet parts; give CSV as one file")
    real = {path.resolve(): path for path in paths}
    if twice := set(paths).difference(real.values()):
        raise InputError(f"links lead twice to the part {min(twice).resolve()}, so its rows would count twice")
    # Arrow passes over a link that leads nowhere.
    for place in {parent for path in paths for parent in path.parents if parent.is_relative_to(root)}:
        if broken := [one for one in place.iterdir() if not one.exists() and not _is_hidden(one.name)]:
            raise InputError(f"{broken[0]} is a link to nothing, so its rows would be missing")
    with reporting_damage("Parquet"):
        return _partition_keys(paths, root)


def _declared_bytes(footer: Any, names: set[str]) -> int:
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    total = 0
    for index, column in enumerate(map(footer.schema.column, range(footer.num_columns))):
        if column.path in names or column.path.split(".")[0] in names:
            for group in groups:
                values = max(group.column(index).num_values, group.num_rows)
                is_text = column.physical_type == "BYTE_ARRAY"
                total += values * (4 if column.physical_type == "FLOAT" else 8)
                total += is_text * group.column(index).total_uncompressed_size
    return total


class Parquet(SourceTable):
    """Parts are read one by one: a dataset's own scan holds several times the memory, and needs one schema."""

    kind = "Parquet"

    def __init__(self, parts: dict[Path, dict[str, Any]]) -> None:
        self._parts = parts
        self.header = []
        for file, keys in self._files():
            known = set(self.header)
            self.header += [name for name in file.schema_arrow.names if name not in known]
            self.header += [key for key in keys if key not in self.header]

    def _files(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        for path, keys in self._parts.items():
            with naming(path), reporting_damage(self.kind):
                file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**16)
            yield file, keys

    def declared_bytes(self, names: list[str]) -> int:
        return sum(_declared_bytes(file.metadata, set(names)) for file, _ in self._files())

    def batches(self, names: list[str], size: int) -> Iterator[Any]:
        for file, keys in self._files():
            held = set(file.schema_arrow.names)
            columns = [name for name in names if name in held] or file.schema_arrow.names[:1]
            rows = 0
            row_bytes = _declared_bytes(file.metadata, set(columns)) // max(1, file.metadata.num_rows)
            for batch in file.iter_batches(max(1, size // max(8, row_bytes)), columns=columns):
                for key in keys.keys() - held:
                    batch = batch.append_column(key, pa.repeat(keys[key], len(batch)))
                rows += len(batch)
                yield batch
            if rows != file.metadata.num_rows:
                raise InputError("the file is not valid Parquet: it lacks rows that its footer declares")


class Feather(SourceTable):
    kind = "Feather"

    def __init__(self, path: Path, is_stream: bool) -> None:
        self._path = path
        self._is_stream = is_stream
        with reporting_damage(self.kind):
            self.header = self._open([]).schema.names

    def _open(self, fields: list[int]) -> Any:
        opener = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        return opener(pa.memory_map(str(self._path)), options=pa.ipc.IpcReadOptions(included_fields=fields))

    def declared_bytes(self, names: list[str]) -> int:
        with reporting_damage(self.kind):
            rows = 0 if self._is_stream else pyarrow.dataset.dataset(self._path, format="ipc").count_rows()
        return 4 * len(names) * rows

    def batches(self, names: list[str], size: int) -> Iterator[Any]:
        file = self._open(list(map(self.header.index, names)))
        for batch in file if self._is_stream else map(file.get_batch, range(file.num_record_batches)):
            batch.validate(full=True)  # Feather's arrays are used as they lie, so damage could point anywhere.
            yield batch
