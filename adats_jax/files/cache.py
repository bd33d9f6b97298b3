"""The feature cache: three `.npy` files that can be memory-mapped, and a manifest that is written last."""

import contextlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adats_jax.errors import InputError, check_version
from adats_jax.inputs.record import ClassifierOutputs

MANIFEST = "manifest.json"
FORMAT = "adats-feature-cache"
VERSION = 1
_ARRAYS = ("logits", "labels", "features")


def write_npy_header(file: Any, shape: tuple[int, ...], dtype: Any) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def write_cache(folder: Path, batches: Iterable[ClassifierOutputs], rows: int, class_names: Sequence[str]) -> None:
    """Append batch by batch. Writing through a memory map would crash, and not raise, on a full disk."""
    arrays: dict[str, Any] = {}
    written = 0
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.npy").open("wb")) for name in _ARRAYS}
        for batch in batches:
            for name, file in files.items():
                array = getattr(batch, name)
                if name not in arrays:
                    arrays[name] = {"shape": (rows, *array.shape[1:]), "dtype": array.dtype.name}
                    write_npy_header(file, **arrays[name])
                file.write(array.tobytes())
            written += len(batch)
    if written != rows:
        raise RuntimeError(f"the cache was promised {rows} rows and given {written}")
    manifest = {"format": FORMAT, "version": VERSION, "arrays": arrays, "class_names": list(class_names)}
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """The manifest, or None if this is some other folder."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    check_version(manifest.get("version"), VERSION, folder)
    if not isinstance(names := manifest.get("class_names"), list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{folder / MANIFEST} is damaged: it has no list of class names")
    return manifest


def read_cache(folder: str | os.PathLike[str]) -> ClassifierOutputs:
    manifest = read_manifest(Path(folder))
    if manifest is None:
        raise InputError(f"{folder} is not a finished feature cache")
    try:
        logits, labels, features = (np.load(Path(folder) / f"{name}.npy", mmap_mode="r") for name in _ARRAYS)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"the feature cache {folder} is damaged ({error}); delete it to have it made again") from error
    return ClassifierOutputs(
        np.asarray(logits), np.asarray(labels), np.asarray(features), tuple(manifest["class_names"])
    )
