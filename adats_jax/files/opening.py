"""Files of classifier outputs, of every supported kind, and DataFrames, behind one reader."""

import atexit
import contextlib
import dataclasses
import functools
import importlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from adats_jax.errors import InputError
from adats_jax.files import stored
from adats_jax.files.array_source import from_arrays
from adats_jax.files.cache import read_manifest
from adats_jax.files.roles import KNOWN, Names
from adats_jax.files.source import OutputsFile, naming
from adats_jax.files.table_source import from_table
from adats_jax.files.text import open_text, refuse_if_it_expands
from adats_jax.inputs.columns import is_frame
from adats_jax.inputs.schema import SCORE_ROLES, Schema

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


def _parquet() -> Any:
    """Only these files need Arrow's Parquet library, which takes a while to import."""
    return importlib.import_module(f"{__package__}.parquet")


def _open_table(path: Path, start: bytes, names: Names) -> Any:
    from adats_jax.files.delimited import Delimited
    from adats_jax.files.json_lines import open_json_lines
    from adats_jax.files.typed import open_feather

    if start.startswith(b"PAR1"):
        return _parquet().open_parquet(path)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return open_feather(path, is_stream=not start.startswith(b"A"))
    refuse_if_it_expands(path)
    with open_text(path) as text:
        opening = "".join(text.read(256).replace("\ufeff", "").split())
    if opening.startswith(("[{", "[[")):
        raise InputError("this is a JSON array; save it as JSON Lines, with one object on each line")
    return open_json_lines(path) if opening.startswith(('{"', "{}")) else Delimited(path, names)


def _open(name: str, path: Path, names: Names, as_outputs: Callable[[Any], OutputsFile]) -> OutputsFile:
    """`as_outputs` takes a table."""
    if str(path) == STANDARD_INPUT or path.is_fifo():
        path = _spool(path)
    if path.is_dir():
        manifest = read_manifest(path)
        class_names = None if manifest is None else tuple(manifest["class_names"])
        if not (arrays := stored.open_npy_folder(path)) and (parts := _parquet().find_parts(path)):
            return as_outputs(_parquet().open_parts(path, parts))
        if not arrays:
            raise InputError("the folder holds neither .npy files nor Parquet parts")
        file = from_arrays(name, arrays, names, class_names)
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
    from adats_jax.files.delimited import Delimited

    table = _open_table(path, start, names)
    return dataclasses.replace(as_outputs(table), is_delimited=isinstance(table, Delimited))


def describe(data: Any) -> str:
    if not isinstance(data, str | os.PathLike):
        return "the table" if is_frame(data) else "arrays"
    return "standard input" if os.fspath(data) == STANDARD_INPUT else os.fspath(data)


def open_outputs(
    data: Any,
    names: Names | None = None,
    schema: Schema | None = None,
    multilabel: bool = False,
    class_names: tuple[str, ...] | None = None,
    may_lack_labels: bool = False,
) -> OutputsFile:
    """A path or a DataFrame. The kind of file is told from its first bytes, and no more than its start is read yet."""
    names, name = names or Names(), describe(data)
    if schema is not None:
        names = dataclasses.replace(names, remembered=schema.source_names)
    as_outputs = functools.partial(
        from_table, name, names=names, schema=schema, multilabel=multilabel, class_names=class_names
    )
    with naming(name):
        if is_frame(data):
            from adats_jax.files.typed import open_frame

            file = as_outputs(open_frame(data))
        else:
            file = _open(name, Path(data), names, as_outputs)
    # Rows that come after the calibration rows need not have groups or weights. Only scored rows need segments.
    optional = {"by", *["labels"] * may_lack_labels, *["groups", "sample_weight"] * (schema is not None)}
    for role in KNOWN.keys() - optional:
        # Top log-probabilities become logits, whichever flag names them.
        is_score = role in SCORE_ROLES
        if names.given(role) is not None and (file.score_role if is_score else role) not in file.roles:
            raise InputError(f"{name} has no {names.given(role)!r} for the {role}; {file.holds}")
    return file
