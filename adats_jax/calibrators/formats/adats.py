"""The `.adats` file: safetensors, with a versioned JSON header in its metadata. Nothing is pickled."""

import dataclasses
import functools
import io
import json
import os
import typing
import zlib
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from adats_jax.calibrators.decisions.flags import Flags
from adats_jax.calibrators.decisions.thresholds import Thresholds
from adats_jax.calibrators.decisions.tracked import Tracked
from adats_jax.calibrators.formats.old.upgrading import has_checksum, upgraded, upgraded_header
from adats_jax.calibrators.methods import METHODS
from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.reference.multilabel import LabelReference
from adats_jax.calibrators.reference.reference import Reference
from adats_jax.calibrators.scaling import Scaler
from adats_jax.calibrators.serving.corrections import Adjustment
from adats_jax.calibrators.serving.linear_head import LinearHead
from adats_jax.calibrators.serving.prediction import answer
from adats_jax.calibrators.state import State
from adats_jax.calibrators.summary import Summary, SummaryLeaves
from adats_jax.errors import InputError, check_version
from adats_jax.inputs.schema import Schema
from adats_jax.runtime.atomic import write_atomically

VERSION = 8
MAX_BYTES = 2**31  # Far above what any method writes. A file is read whole, so a larger one is refused first.
_HEADER_KEY = "adats"
# The scaler's arrays have no prefix, and those of each other part have a + and its name.
_PARTS = {
    "preprocessing": Preprocessing,
    "reference": Reference,
    "thresholds": Thresholds,
    "adjustment": Adjustment,
    "tracked": Tracked,
    "flags": Flags,
    "head": LinearHead,
}


def _stored_part(name: str, schema: Schema) -> tuple[str, type]:
    """The prefix of a part's arrays, and its record."""
    if name == "reference" and schema.multilabel:
        return "+label_reference/", LabelReference
    return f"+{name}/", _PARTS[name]


def _as_tuples(value: Any) -> Any:
    """JSON has only lists, and a frozen record needs tuples."""
    if isinstance(value, dict):
        return {name: _as_tuples(item) for name, item in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    total = 0
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(array.tobytes(), zlib.crc32(f"{name}{array.shape}{array.dtype}".encode(), total))
    return total


def to_bytes(state: State) -> bytes:
    if state.scaler.is_own_function:
        raise InputError(
            f"{state.summary.method} returns a Python function, and a calibrator's file holds no code. To save it, "
            "return a Scaler, as docs/extending.md shows"
        )
    trees = {"": state.scaler} | {_stored_part(name, state.schema)[0]: getattr(state, name) for name in _PARTS}
    arrays = {}
    for prefix, tree in trees.items():
        for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
            name = prefix + jax.tree_util.keystr(path, simple=True, separator="/")
            arrays[name] = np.array(leaf, order="C")
    header = {"version": VERSION, "kind": state.scaler.kind, **dataclasses.asdict(state.schema)}
    header |= {"summary": dataclasses.asdict(state.summary.read()), "checksum": _checksum(arrays)}
    return safetensors.numpy.save(arrays, {_HEADER_KEY: json.dumps(header)})


def _under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays whose paths start with `prefix`, by the rest of their paths."""
    return {path.removeprefix(prefix): array for path, array in arrays.items() if path.startswith(prefix)}


def _rebuild(record: Any, arrays: dict[str, np.ndarray]) -> Any:
    """A weights record from its arrays by path. A field with no array keeps its default."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(record):
        kinds = field.type, *typing.get_args(field.type)
        if inner := _under(f"{field.name}/", arrays):
            nested = next(filter(dataclasses.is_dataclass, kinds), None)
            values[field.name] = inner if nested is None else _rebuild(nested, inner)
        elif field.name in arrays:
            array = arrays[field.name]
            values[field.name] = array
            if not array.size and field.name not in ("sources", "codes"):
                raise ValueError(f"{field.name} is empty")
            if "temperature" in field.name and record.__module__.startswith("adats_jax.") and array.min() <= 0:
                raise ValueError(f"{field.name} is not positive")
    return record(**values)


def _check_class_axes(record: Any, classes: int) -> None:
    """Each axis that an annotation calls `classes` must have that length; a length of 1 would broadcast unseen."""
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if dataclasses.is_dataclass(value):
            _check_class_axes(value, classes)
        if not isinstance(value, np.ndarray):
            continue
        for kind in (field.type, *typing.get_args(field.type)):
            axes = getattr(kind, "dim_str", "*").split()
            if any(axis.startswith("*") for axis in axes):  # It may have any shape.
                continue
            if len(axes) != value.ndim or ("classes" in axes and value.shape[axes.index("classes")] != classes):
                raise ValueError(f"{field.name} has shape {value.shape}")


def _check_fit_together(state: State) -> None:
    """Refuse a state whose arrays do not match its schema. It predicts for three rows to find out."""
    schema = state.schema
    schema.check()
    for part in filter(None, [state.scaler, *(getattr(state, name) for name in _PARTS)]):
        _check_class_axes(part, schema.num_classes)
    logits = np.zeros((3, *schema.logits_shape), np.float32)
    features = np.zeros((3, schema.feature_width or 1), np.float32)
    predict: Any = functools.partial(answer, wanted=("probabilities",))
    if not state.scaler.takes_numpy:  # Running it would start JAX, and a server could then not fork.
        predict = functools.partial(jax.eval_shape, predict)
    with np.errstate(all="ignore"):
        answers = predict(state.model, logits, features, None)
    lacks_features = state.model.uses_features and not schema.feature_width
    if answers["probabilities"].shape != (3, schema.num_classes) or lacks_features:
        raise ValueError("its weights do not fit its classes and features")


def _read_header(content: bytes, where: object) -> dict[str, Any]:
    try:
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"][_HEADER_KEY])
        version = header["version"]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} is not a calibrator saved by adats-jax, or is truncated") from error
    check_version(version, VERSION, where)
    return _as_tuples(header)


def _scaler_class(kind: str, method: str, where: object) -> type[Scaler]:
    """The class of scaler that a file names. Importing a method registers its kind, so it is imported if need be."""
    if kind not in Scaler.kinds and method in METHODS:
        METHODS[method].load()
    if kind not in Scaler.kinds:
        raise InputError(
            f"{where} holds the method {method!r}, which is not part of this release. First import the module that "
            f"defines its Scaler, of the kind {kind!r}; for the adats command, pass --import MODULE"
        )
    return Scaler.kinds[kind]


def from_bytes(content: bytes, where: object) -> State:
    header = _read_header(content, where)
    try:
        arrays = safetensors.numpy.load(content)
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("its weights are not finite")
        if has_checksum(header) and header["checksum"] != _checksum(arrays):
            raise ValueError("its weights do not match their checksum")
        arrays = upgraded(header, arrays)
        header = upgraded_header(header)
        summary = Summary(**header["summary"])
        kind = _scaler_class(header["kind"], summary.method, where)
        str(summary)  # A field of the wrong type fails here, and not later.
        schema_fields = [field.name for field in dataclasses.fields(Schema)]
        schema = Schema(**{name: header[name] for name in schema_fields if name in header})
        parts = {}
        for name in _PARTS:
            prefix, record = _stored_part(name, schema)
            if part_arrays := _under(prefix, arrays):
                parts[name] = _rebuild(record, part_arrays)
        state = State(_rebuild(kind, arrays), SummaryLeaves.of(summary), schema, **parts)
        _check_fit_together(state)
        return state
    except InputError:
        raise
    except (safetensors.SafetensorError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{where} is truncated or damaged ({error})") from error


def _binary(file: Any, method: str) -> Any:
    if isinstance(file, io.TextIOBase) or getattr(file, "encoding", None) or not hasattr(file, method):
        raise InputError(f"give a path, or a file that was opened in binary mode, and not {type(file).__name__}")
    return file


def write(state: State, target: str | os.PathLike[str] | IO[bytes]) -> None:
    content = to_bytes(state)
    if isinstance(target, str | os.PathLike):
        write_atomically(target, content)
        return
    while content:  # An unbuffered file may take only part.
        written = _binary(target, "write").write(content)
        content = b"" if written is None else content[written:]


def read(source: str | os.PathLike[str] | IO[bytes]) -> State:
    if isinstance(source, str | os.PathLike):
        where = source
        size = Path(source).stat().st_size
        pieces = [Path(source).read_bytes()] if size <= MAX_BYTES else []
    else:
        where = "the file"
        size = 0
        pieces = []
        while size <= MAX_BYTES:
            piece = _binary(source, "read").read(2**24)
            if not piece:
                break
            pieces.append(piece)
            size += len(piece)
    if size > MAX_BYTES:
        raise InputError(f"{where} is past the limit of {MAX_BYTES // 2**30} GiB for a calibrator")
    return from_bytes(b"".join(pieces), where)
