"""Folders that may be local or in an object store, which has no folder rename and no memory mapping.

A folder counts as whole only when its marker file exists, and the marker is always written last.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from adats_jax.files.atomic import write_atomically

# One client for gs:// (gcsfs), whether or not TensorFlow was built with its own.
os.environ.setdefault("EPATH_USE_TF", "0")
_COPY_BUFFER = 2**24


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def as_path(path: str | os.PathLike[str]) -> epath.Path:
    return epath.Path(path if is_remote(path) else Path(path).expanduser().absolute())


def _forget_listings(path: epath.Path) -> None:
    """gcsfs caches listings, and would miss what another host has written since."""
    if os.fspath(path).startswith("gs://"):
        import fsspec

        fsspec.filesystem("gcs", finalize_on_close=True).invalidate_cache()


def exists(path: epath.Path) -> bool:
    _forget_listings(path)
    return path.exists()


def children(folder: epath.Path) -> list[epath.Path]:
    return sorted(folder.iterdir()) if exists(folder) else []


def write_file(path: epath.Path, content: bytes) -> None:
    if is_remote(path):
        path.write_bytes(content)  # An object appears whole or not at all.
    else:
        write_atomically(path, content)


def remove_folder(folder: epath.Path, marker: str | None = None) -> None:
    """The marker goes first, so that a half-removed folder is never taken for a whole one."""
    if marker is not None and exists(folder / marker):
        (folder / marker).unlink()
    if exists(folder):
        folder.rmtree()


def copy_folder(source: epath.Path, target: epath.Path, marker: str | None = None) -> None:
    if not is_remote(target):
        target.mkdir(parents=True, exist_ok=True)
    for child in sorted(children(source), key=lambda child: child.name == marker):
        if child.is_dir():
            copy_folder(child, target / child.name)
            continue
        with child.open("rb") as reader, (target / child.name).open("wb") as writer:
            shutil.copyfileobj(reader, writer, _COPY_BUFFER)


def _flush_to_disk(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def publishing(target: epath.Path, marker: str) -> Iterator[Path]:
    """A local folder to fill, marker included. It becomes `target` when the block ends without an error."""
    if is_remote(target):
        staging = Path(tempfile.mkdtemp(prefix="adats-"))
    else:
        staging = Path(target).with_name(f".{target.name}.partial")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
    try:
        yield staging
        remove_folder(target, marker)
        if is_remote(target):
            copy_folder(epath.Path(staging), target, marker)
        else:
            _flush_to_disk(staging)
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def local_copy(folder: epath.Path) -> Iterator[Path]:
    """The folder itself if it is local, otherwise a temporary download of it."""
    if not is_remote(folder):
        yield Path(folder)
        return
    # Arrays mapped from the copy stay readable after it is removed.
    with tempfile.TemporaryDirectory(prefix="adats-", ignore_cleanup_errors=True) as temporary:
        copy_folder(folder, epath.Path(temporary))
        yield Path(temporary)
