"""Files of classifier outputs, of every supported kind, DataFrames and records, behind one reader."""

import atexit
import contextlib
import dataclasses
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files import stored
from adats_jax.files.array_source import from_arrays
from adats_jax.files.cache import read_manifest
from adats_jax.files.roles import Names, array_roles, count_roles
from adats_jax.files.source import OutputsFile, naming
from adats_jax.inputs.arrays import as_array
from adats_jax.inputs.columns import is_frame
from adats_jax.inputs.schema import SCORE_ROLES, Schema

STANDARD_INPUT = "-"
_SAFETENSORS = b"\0\0\0\0{"  # After four bytes: the rest of its header's length, and the header's start.
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")
_NOT_READ = {
    b"\x89HDF": "an HDF5 file",
    b"\xd0\xcf\x11\xe0": "an Excel 97 workbook",
    b"SQLite format": "an SQLite database",
    b"ORC\n": "an ORC file",
    b"Obj\x01": "an Avro file",
    b"FEA1": "a Feather file of version 1",
    b"MATLAB ": "a MATLAB file",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
}
_FORMATS = "adats reads .npz, .safetensors, CSV, TSV, Parquet, Feather and JSON Lines"


def _spool(path: Path) -> Path:
    """A pipe can be read only once, and Parquet is read from its end."""
    folder = tempfile.mkdtemp(prefix="adats-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with (
        contextlib.nullcontext(sys.stdin.buffer) if str(path) == STANDARD_INPUT else path.open("rb") as source,
        Path(folder, "input").open("wb") as copy,
    ):
        shutil.copyfileobj(source, copy)
    return Path(folder, "input")


def _start(path: Path) -> bytes:
    """The first bytes of a file, unless they show that it is not to be read."""
    if path.exists() and not path.is_file():
        raise InputError("this is a device; give a file, or - for standard input")
    with path.open("rb") as stream:
        start = stream.read(16)
    suffix = path.suffix.lower()
    if not start:
        raise InputError("the file is empty")
    if start.startswith(b"\x93NUMPY"):
        raise InputError("a .npy file holds one array; give a folder with logits.npy and labels.npy, or an .npz")
    if suffix == ".adats":
        raise InputError("this is a calibrator, where a file of classifier outputs was expected")
    for magic, kind in _NOT_READ.items():
        if start.startswith(magic):
            raise InputError(f"this is {kind}; {_FORMATS}")
    if (start.startswith(b"\x80") or suffix in _PICKLE_SUFFIXES) and start[4:9] != _SAFETENSORS:
        raise stored.refuse_pickle(path, from_torch=suffix in (".pt", ".pth"))
    return start


def _open_arrays(name: str, path: Path, names: Names) -> OutputsFile | None:
    """None if this is no file or folder of arrays."""
    if path.is_dir():
        manifest = read_manifest(path)
        known: Any = {"class_names": tuple(manifest["class_names"]), "labels_are_indices": True} if manifest else {}
        arrays = stored.open_npy_folder(path)
        return from_arrays(name, arrays, names, **known) if arrays else None
    start = _start(path)
    if start[4:9] == _SAFETENSORS or path.suffix.lower() == ".safetensors":
        return from_arrays(name, stored.open_safetensors(path), names)
    if start.startswith(b"PK\x03\x04") or path.suffix.lower() == ".npz":
        return from_arrays(name, stored.open_npz(path), names)
    return None


def _open_table(data: Any, names: Names) -> Any:
    """Arrow takes a while to import, and its Parquet library as long again, so only those who need them wait."""
    from adats_jax.files.tables import arrow_table, delimited, json_lines, text

    if not isinstance(data, Path):
        return arrow_table.FrameTable(data) if is_frame(data) else arrow_table.Records(data)
    if data.is_dir() or (start := _start(data)).startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from adats_jax.files.tables.columnar import Feather, Parquet, find_parts

        if data.is_dir():
            return Parquet(find_parts(data))
        return Parquet({data: {}}) if start.startswith(b"PAR1") else Feather(data, is_stream=start[0] == 0xFF)
    file = text.TextFile(data)
    opening = "".join(file.start(256)[:256].split())
    if opening.startswith(("[{", "[[")):
        raise InputError("this is a JSON array; save it as JSON Lines, with one object on each line")
    if opening.startswith(('{"', "{}")):
        return json_lines.JsonLines(file)
    return delimited.Delimited(file, functools.partial(count_roles, names))


def lone_score_table(data: Mapping[str, Any], names: Names) -> Any:
    """A mapping's scores, labels and predicted classes as an Arrow table, or None unless each is one value a row."""
    keys = list(data)
    roles = array_roles(keys, names)
    is_plain = "predicted" not in roles and names.probability_of is None
    if is_plain or roles.keys().isdisjoint(SCORE_ROLES):
        return None
    used = [keys[match.place] for role in (*SCORE_ROLES, "labels", "predicted") for match in roles.get(role, ())]
    columns = {key: np.squeeze(as_array(data[key], key)) for key in used}
    if {column.shape for column in columns.values()} != {(columns[used[0]].size,)}:
        return None
    import pyarrow as pa

    from adats_jax.files.tables.arrow_table import column_of

    return pa.table({key: column_of(column.tolist()) for key, column in columns.items()})


def describe(data: Any) -> str:
    if not isinstance(data, str | os.PathLike):
        return "arrays" if isinstance(data, Mapping) else "the table"
    return "standard input" if os.fspath(data) == STANDARD_INPUT else os.fspath(data)


def open_outputs(
    data: Any, names: Names, schema: Schema | None, multilabel: bool, class_names: tuple[str, ...] | None
) -> OutputsFile:
    """A path, a DataFrame or a list of records. The kind of a file is told from its first bytes."""
    name = describe(data)
    are_records = isinstance(data, list) and all(isinstance(row, Mapping) for row in data)
    if not (isinstance(data, str | os.PathLike) or is_frame(data) or are_records):
        raise InputError(
            "give a path, a DataFrame, a list of dictionaries, or a mapping with logits, labels and features, "
            f"not {type(data).__name__}"
        )
    with naming(name):
        if isinstance(data, str | os.PathLike):
            data = _spool(Path(data)) if str(data) == STANDARD_INPUT or Path(data).is_fifo() else Path(data)
            if (file := _open_arrays(name, data, names)) is not None:
                return dataclasses.replace(file, multilabel=multilabel)
        from adats_jax.files.table_source import from_table

        return from_table(name, _open_table(data, names), names, schema, multilabel, class_names)
