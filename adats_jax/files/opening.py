"""Files of classifier outputs, of every supported kind, and DataFrames, behind one reader."""

import atexit
import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from adats_jax.errors import InputError
from adats_jax.files import stored
from adats_jax.files.array_source import from_arrays
from adats_jax.files.cache import read_manifest
from adats_jax.files.roles import KNOWN, Names
from adats_jax.files.source import OutputsFile, naming
from adats_jax.files.table_source import from_table
from adats_jax.files.text import open_text
from adats_jax.inputs.columns import is_frame
from adats_jax.inputs.schema import Schema

STANDARD_INPUT = "-"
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


def _open_table(path: Path, start: bytes, names: Names) -> Any:
    from adats_jax.files import typed
    from adats_jax.files.delimited import Delimited

    if start.startswith(b"PAR1"):
        return typed.open_parquet(path)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return typed.open_feather(path, is_stream=not start.startswith(b"A"))
    with open_text(path) as text:
        opening = "".join(text.read(256).replace("\ufeff", "").split())
    if opening.startswith(("[{", "[[")):
        raise InputError("this is a JSON array; save it as JSON Lines, with one object on each line")
    return typed.open_json_lines(path) if opening.startswith(('{"', "{}")) else Delimited(path, names)


def _open(name: str, path: Path, names: Names, schema: Schema | None, multilabel: bool) -> OutputsFile:
    if str(path) == STANDARD_INPUT or path.is_fifo():
        path = _spool(path)
    if path.is_dir():
        manifest = read_manifest(path)
        class_names = None if manifest is None else tuple(manifest["class_names"])
        file = from_arrays(name, stored.open_npy_folder(path), names, class_names)
        return dataclasses.replace(file, labels_are_indices=manifest is not None)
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
    for kind in (kind for magic, kind in _NOT_READ.items() if start.startswith(magic)):
        raise InputError(f"this is {kind}; {_FORMATS}")
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return from_arrays(name, stored.open_safetensors(path), names, None)
    if start.startswith(b"\x80") or suffix in _PICKLE_SUFFIXES:
        raise stored.refuse_pickle(path, from_torch=suffix in (".pt", ".pth"))
    if start.startswith(b"PK\x03\x04") or suffix == ".npz":
        return from_arrays(name, stored.open_npz(path), names, None)
    if suffix == ".safetensors":
        raise InputError("the file is truncated, or is not a safetensors file")
    return from_table(name, _open_table(path, start, names), names, schema, multilabel)


def describe(data: Any) -> str:
    if not isinstance(data, str | os.PathLike):
        return "the table" if is_frame(data) else "arrays"
    return "standard input" if os.fspath(data) == STANDARD_INPUT else os.fspath(data)


def open_outputs(
    data: Any, names: Names | None = None, schema: Schema | None = None, multilabel: bool = False
) -> OutputsFile:
    """A path or a DataFrame. The kind of file is told from its first bytes, and nothing but headers is read yet."""
    names, name = names or Names(), describe(data)
    with naming(name):
        if is_frame(data):
            from adats_jax.files.typed import open_frame

            file = from_table(name, open_frame(data), names, schema, multilabel)
        else:
            file = _open(name, Path(data), names, schema, multilabel)
    # Rows that come after the calibration rows need not have groups or weights. Only scored rows need segments.
    for role in KNOWN.keys() - {"by"} - ({"groups", "sample_weight"} if schema else set()):
        if names.given(role) is not None and role not in file.roles:
            raise InputError(f"{name} has no {names.given(role)!r} for the {role}; {file.holds}")
    return file
