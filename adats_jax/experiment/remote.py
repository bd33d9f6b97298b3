"""Folders that may be local or in an object store, which has no folder rename and no memory mapping.

A folder counts as whole only when its marker file exists, and the marker is always written last.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from adats_jax.errors import RunError
from adats_jax.runtime.atomic import write_atomically

# One client for gs:// (gcsfs), whether or not TensorFlow was built with its own.
os.environ.setdefault("EPATH_USE_TF", "0")
_COPY_BUFFER = 2**24  # Each piece is a request to a bucket, so they are large.


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def as_path(path: str | os.PathLike[str]) -> epath.Path:
    return epath.Path(path if is_remote(path) else Path(path).expanduser().absolute())


def bucket_client() -> Any:
    """The gcsfs client that `epath` uses too."""
    import fsspec

    return fsspec.filesystem("gcs", finalize_on_close=True)


@contextlib.contextmanager
def reporting_store_errors() -> Iterator[None]:
    """Turn an error of the object store into a `RunError`.

    gcsfs raises `HttpError`, which is no `OSError`. gcsfs is slow to import, so its errors are known by their module.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not type(error).__module__.startswith("gcsfs"):
            raise
        raise RunError(f"the object store failed ({error}); the same command resumes") from error


def exists(path: epath.Path) -> bool:
    if os.fspath(path).startswith("gs://"):
        bucket_client().invalidate_cache()  # Cached listings would miss what another host has written since.
    return path.exists()


def children(folder: epath.Path) -> list[epath.Path]:
    # Consoles and gcsfuse leave an empty object named "folder/", which is listed as a child of itself.
    return sorted(child for child in folder.iterdir() if child != folder) if exists(folder) else []


def write_file(path: epath.Path, content: bytes) -> None:
    if is_remote(path):
        path.write_bytes(content)  # An object appears whole or not at all.
    else:
        write_atomically(path, content)


def write_json(path: epath.Path, content: object) -> None:
    write_file(path, json.dumps(content, indent=1).encode())


def remove_folder(folder: epath.Path, marker: str | None = None) -> None:
    """Remove a folder, starting with its marker, so that a half-removed folder is never taken for a whole one."""
    if marker is not None and exists(folder / marker):
        (folder / marker).unlink()
    if exists(folder):
        folder.rmtree()


def copy_folder(source: epath.Path, target: epath.Path, marker: str | None = None) -> None:
    if not is_remote(target):
        target.mkdir(parents=True, exist_ok=True)
    marker_last = sorted(children(source), key=lambda child: child.name == marker)
    for child in marker_last:
        if child.is_dir():
            copy_folder(child, target / child.name)
            continue
        with child.open("rb") as reader, (target / child.name).open("wb") as writer:
            shutil.copyfileobj(reader, writer, _COPY_BUFFER)


def flush_to_disk(folder: Path) -> None:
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
            flush_to_disk(staging)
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
