"""The `.adats` file: safetensors, with a versioned JSON header in its metadata. Nothing is pickled."""

import dataclasses
import json
import os
import typing
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from adats_jax.calibrators.contents import Contents
from adats_jax.calibrators.methods import METHODS
from adats_jax.calibrators.scaling import Scaler, calibrate
from adats_jax.calibrators.summary import Summary
from adats_jax.errors import InputError, check_version

VERSION = 1
MAX_BYTES = 2**31
_HEADER_KEY = "adats"


def to_bytes(calibrator: Contents) -> bytes:
    header = {
        "version": VERSION,
        "kind": calibrator.scaler.kind,
        "num_classes": calibrator.num_classes,
        "feature_width": calibrator.feature_width,
        "class_names": calibrator.class_names,
        "summary": dataclasses.asdict(calibrator.summary),
    }
    arrays = {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.array(leaf, order="C")
        for path, leaf in jax.tree_util.tree_leaves_with_path(calibrator.scaler)
    }
    return safetensors.numpy.save(arrays, {_HEADER_KEY: json.dumps(header)})


def _rebuild(record: Any, arrays: dict[str, np.ndarray]) -> Any:
    """A weights record from its arrays by path. A field with no array keeps its default."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(record):
        prefix = f"{field.name}/"
        inner = {path.removeprefix(prefix): array for path, array in arrays.items() if path.startswith(prefix)}
        nested = [kind for kind in (field.type, *typing.get_args(field.type)) if dataclasses.is_dataclass(kind)]
        if inner:
            values[field.name] = _rebuild(nested[0], inner) if nested else inner
        elif field.name in arrays:
            values[field.name] = arrays[field.name]
    return record(**values)


def _read_header(content: bytes, where: object) -> dict[str, Any]:
    try:
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"][_HEADER_KEY])
        version = header["version"]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} is not a calibrator saved by adats-jax, or is truncated") from error
    check_version(version, VERSION, where)
    return header


def _tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def from_bytes(content: bytes, where: object) -> Contents:
    header = _tuples(_read_header(content, where))
    try:
        arrays = safetensors.numpy.load(content)
        summary = Summary(**_tuples(header["summary"]))
        if summary.method in METHODS:
            METHODS[summary.method].load()  # Importing a method registers its kind of scaler.
        if header["kind"] not in Scaler.kinds:
            raise InputError(
                f"{where} holds the method {summary.method!r}, which this release lacks; upgrade adats-jax"
            )
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("its weights are not finite")
        scaler = jax.device_put(_rebuild(Scaler.kinds[header["kind"]], arrays))
        logits, features = (
            jax.ShapeDtypeStruct((2, header[key] or 1), "float32") for key in ("num_classes", "feature_width")
        )
        jax.eval_shape(calibrate, scaler, logits, features)
        return Contents(scaler, summary, header["num_classes"], header["feature_width"], header["class_names"])
    except InputError:
        raise
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{where} is truncated or damaged ({error})") from error


def read(path: str | os.PathLike[str]) -> Contents:
    if Path(path).stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES // 2**30} GiB for a calibrator")
    return from_bytes(Path(path).read_bytes(), path)
