"""Local files that appear whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from adats_jax.errors import InputError


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only when the block ends without an error."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def check_output(path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse, before any work, an output that would replace an input or cannot be written."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"the output {path} is a folder or a device; give the name of a file")
    for source in map(Path, inputs):
        parts = list(source.iterdir()) if source.is_dir() else [source]
        if target.exists() and any(part.exists() and target.samefile(part) for part in parts):
            raise InputError(f"the output {path} would overwrite the input {source}; choose another name")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"the output {path} cannot be written: {folder} is not a writable folder")
