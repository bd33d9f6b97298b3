"""Probabilities written a chunk at a time, so that memory does not grow with the rows."""

import csv
import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from adats_jax.files.atomic import atomic_file
from adats_jax.files.cache import write_npy_header

SUFFIXES = (".npz", ".npy", ".csv", ".tsv")


def _write_table(file: IO[bytes], chunks: Iterable[np.ndarray], classes: Sequence[str], delimiter: str) -> None:
    header = io.StringIO()
    # The prefix also keeps a spreadsheet from taking a class name for a formula.
    csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(f"prob_{name}" for name in classes)
    file.write(header.getvalue().encode())
    for chunk in chunks:
        np.savetxt(file, chunk.reshape(-1, len(classes)), "%.9g", delimiter)


def _write_array(file: IO[bytes], chunks: Iterable[np.ndarray], classes: int, scratch: Path) -> None:
    """The header needs the number of rows, which a CSV reveals only at its end."""
    rows, trailing = 0, (classes,)
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for chunk in chunks:
            spool.write(chunk.tobytes())
            rows, trailing = rows + len(chunk), chunk.shape[1:]
        write_npy_header(file, (rows, *trailing), np.float32)
        spool.seek(0)
        shutil.copyfileobj(spool, file)


def write_probabilities(path: Path, chunks: Iterable[np.ndarray], classes: Sequence[str]) -> None:
    suffix, scratch = path.suffix.lower(), path.resolve().parent
    with atomic_file(path) as file:
        if suffix == ".npz":
            with (
                zipfile.ZipFile(file, "w") as archive,
                archive.open("probabilities.npy", "w", force_zip64=True) as member,
            ):
                _write_array(member, chunks, len(classes), scratch)
        elif suffix == ".npy":
            _write_array(file, chunks, len(classes), scratch)
        else:
            _write_table(file, chunks, classes, "\t" if suffix == ".tsv" else ",")
