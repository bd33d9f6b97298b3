"""Parquet: one file, or a folder of parts as Spark and Polars write it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from adats_jax.errors import InputError
from adats_jax.files.roles import natural_order
from adats_jax.files.source import naming
from adats_jax.files.typed import Typed, reporting_damage

_PIECE_BYTES = 2**24
# Their logs say which parts are current, so reading all the parts would count some rows twice.
_TABLE_FORMATS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}


def _open(path: Path) -> Any:
    with reporting_damage("Parquet"):
        return pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**16)


def _batches(file: Any, names: list[str]) -> Iterator[Any]:
    if file.metadata.num_rows:
        if (first := next(file.iter_batches(1, columns=names), None)) is None:
            raise InputError("the file is not valid Parquet: it lacks the rows that its footer declares")
        yield from file.iter_batches(max(1, _PIECE_BYTES // max(8, first.nbytes)), columns=names)


def _declared_bytes(file: Any, names: list[str]) -> int:
    """What these columns take once they are read, by the footer."""
    footer, wanted, total = file.metadata, set(names), 0
    for index in range(footer.num_columns):
        column = footer.schema.column(index)
        if column.path in wanted or column.path.split(".")[0] in wanted:
            values = sum(footer.row_group(group).column(index).num_values for group in range(footer.num_row_groups))
            total += max(values, footer.num_rows) * (4 if column.physical_type == "FLOAT" else 8)
    return total


def open_parquet(path: Path) -> Typed:
    file = _open(path)
    return Typed(
        "Parquet",
        file.schema_arrow.names,
        lambda names: _batches(file, names),
        lambda names: _declared_bytes(file, names),
    )


def _is_part(path: Path) -> bool:
    """Hive and Athena write parts with no suffix, and some people end theirs in .gzip."""
    if not path.is_file():
        return False
    if path.suffix.lower() in (".parquet", ".pq"):
        return True
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def find_parts(folder: Path) -> list[Path]:
    """In the order of their names, with part 2 before part 10. A name that starts with _ or . is hidden."""
    visible = (
        path
        for path in folder.rglob("*")
        if not any(name[0] in "_." and "=" not in name for name in path.relative_to(folder).parts)
    )
    return sorted(filter(_is_part, visible), key=lambda path: natural_order(str(path)))


def _partition_values(folder: Path, parts: list[Path]) -> dict[str, Any]:
    """For each key in folder names such as day=2026-03-01, its value for each part."""
    folders = (name for part in parts for name in part.relative_to(folder).parent.parts)
    keys = pa.schema(dict.fromkeys((name.split("=")[0] for name in folders if "=" in name), pa.string()))
    partitioning = pyarrow.dataset.partitioning(keys, flavor="hive") if keys else None
    dataset = pyarrow.dataset.dataset(
        list(map(str, parts)), keys, "parquet", partitioning=partitioning, partition_base_dir=str(folder)
    )
    found = [pyarrow.dataset.get_partition_keys(part.partition_expression) for part in dataset.get_fragments()]
    values = {key: pa.array([own.get(key) for own in found], pa.string()) for key in keys.names}
    is_whole = re.compile(r"0|-?[1-9]\d{0,17}").fullmatch
    return {
        key: own.cast("int64") if all(map(is_whole, own.drop_null().to_pylist())) else own
        for key, own in values.items()
    }


def open_parts(folder: Path, parts: list[Path]) -> Typed:
    for pattern, kind in _TABLE_FORMATS.items():
        if any(folder.glob(pattern)):
            raise InputError(f"this is {kind} table, whose folder may hold stale parts; write it out as plain Parquet")
    with reporting_damage("Parquet"):
        partitions = _partition_values(folder, parts)

    def each_file() -> Iterator[Any]:
        for part in parts:
            with naming(part):
                yield _open(part)

    def read(names: list[str]) -> Iterator[Any]:
        for index, file in enumerate(each_file()):
            held = set(file.schema_arrow.names)
            of_folders = {name: partitions[name][index] for name in names if name not in held and name in partitions}
            for batch in _batches(file, [name for name in names if name in held] or file.schema_arrow.names[:1]):
                columns = dict(zip(batch.column_names, batch.columns, strict=True))
                yield pa.table(columns | {name: pa.repeat(value, len(batch)) for name, value in of_folders.items()})

    header = dict.fromkeys([*(name for file in each_file() for name in file.schema_arrow.names), *partitions])
    return Typed("Parquet", list(header), read, lambda names: sum(_declared_bytes(file, names) for file in each_file()))
