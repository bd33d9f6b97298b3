"""Local files that appear whole or not at all."""

import contextlib
import os
import sys
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from adats_jax.errors import InputError


def _claim(file: BinaryIO) -> None:
    """The lock dies with its process. Windows needs none: it refuses to delete an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path, stem: str) -> None:
    for partial in folder.glob(f"{stem}.*.partial"):
        with contextlib.suppress(OSError):
            with partial.open("rb") as file:
                _claim(file)
            # An empty one may belong to a writer that has not claimed it yet.
            if partial.stat().st_size or time.time() - partial.stat().st_mtime > 1:
                partial.unlink()


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only when the block ends without an error."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{zlib.crc32(os.fsencode(target.name)):08x}"
    _remove_abandoned(target.parent, stem)
    partial = target.with_name(f"{stem}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                _claim(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()
            partial.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = os.fspath(path)
        raise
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
        if target.suffix.lower() == ".parquet" and source.resolve() in target.parents and not any(source.glob("*.npy")):
            raise InputError(f"the output {path} would become a part of the input {source}; write it elsewhere")
        if target.exists() and any(part.exists() and target.samefile(part) for part in parts):
            raise InputError(f"the output {path} would overwrite the input {source}; choose another name")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"the output {path} cannot be written: {folder} is not a writable folder")
