"""Files of classifier outputs, of every supported kind, behind one reader."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files import stored
from adats_jax.files.cache import read_manifest
from adats_jax.files.delimited import Delimited
from adats_jax.files.roles import KNOWN, Names, find_columns, find_one, listing
from adats_jax.outputs.labels import check_class_names

_CHUNK_VALUES = 2**22
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")
Arrays = dict[str, Any]  # By role: logits or probabilities, and perhaps labels and features.


@contextlib.contextmanager
def naming(where: object) -> Iterator[None]:
    """Make sure that an error says which file it is about."""
    try:
        yield
    except InputError as error:
        if str(where) in str(error):
            raise
        raise InputError(f"{where}: {error}") from error


@dataclasses.dataclass(frozen=True)
class OutputsFile:
    path: Path
    roles: frozenset[str]
    class_names: tuple[str, ...] | None
    holds: str
    _chunks: Callable[[Collection[str]], Iterator[Arrays]]
    _read: Callable[[Collection[str]], Arrays]
    labels_are_indices: bool = False

    @property
    def score_role(self) -> str:
        return "logits" if "logits" in self.roles else "probabilities"

    @property
    def is_predictions(self) -> bool:
        """Whether it has only each row's label, predicted label and confidence."""
        return self.score_role not in self.roles and self.roles >= {"labels", "predicted", "confidence"}

    def require(self, *roles: str) -> None:
        for role in roles:
            if role not in self.roles:
                if role == self.score_role and "confidence" in self.roles and not self.is_predictions:
                    raise InputError(
                        f"{self.path} has neither a logit or probability for each class, nor all of true_label, "
                        f"pred_label and confidence; {self.holds}. Name them with --logits, --probabilities or --labels"
                    )
                wanted = "logits or probabilities" if role == self.score_role else role
                flags = "--logits or --probabilities" if role == self.score_role else f"--{role}"
                raise InputError(
                    f"{self.path} has no {wanted} under a usual name; {self.holds}. Name them with {flags}"
                )

    def chunks(self, *roles: str) -> Iterator[Arrays]:
        """Pieces of bounded size. Roles that the file lacks are left out."""
        with naming(self.path):
            yield from self._chunks([role for role in roles if role in self.roles])

    def read(self, *roles: str) -> Arrays:
        with naming(self.path):
            return self._read([role for role in roles if role in self.roles])


def _from_arrays(path: Path, arrays: dict[str, stored.StoredArray], names: Names, class_names: Any) -> OutputsFile:
    found = {
        role: find_one(list(arrays), role, names) for role in (*names.score_roles, "labels", "features", "class_names")
    }
    chosen = {role: list(arrays.values())[index] for role, index in found.items() if index is not None}
    if "class_names" in chosen:
        listed = chosen.pop("class_names").read()
        class_names = check_class_names(listed, listed.size)

    def read(roles: Collection[str]) -> Arrays:
        for role in roles:
            chosen[role].check(stored.MAX_LOADED_BYTES)
        return {role: chosen[role].read() for role in roles}

    def chunks(roles: Collection[str]) -> Iterator[Arrays]:
        shapes = {role: chosen[role].shape for role in roles}
        if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
            raise InputError(f"these must have one entry for each row, but their shapes are {shapes}")
        rows = max(1, _CHUNK_VALUES // max(1, sum(math.prod(shape[1:]) for shape in shapes.values())))
        for pieces in zip(*(chosen[role].chunks(min(rows, 2**16)) for role in roles), strict=True):
            yield dict(zip(roles, pieces, strict=True))

    holds = f"it holds: {listing([f'{name} {array.shape}' for name, array in arrays.items()])}"
    return OutputsFile(path, frozenset(chosen), class_names, holds, chunks, read)


def _from_table(path: Path, names: Names) -> OutputsFile:
    table = Delimited(path, names)
    numeric: dict[str, list[int]] = {}
    class_names = None
    for role in names.score_roles:
        columns, class_names = find_columns(table.header, role, names)
        if columns:
            numeric[role] = columns
            break
    text = {"labels": find_one(table.header, "labels", names)}
    if not numeric:
        text["predicted"], confidence = (find_one(table.header, role, names) for role in ("predicted", "confidence"))
        numeric["confidence"] = [] if confidence is None else [confidence]
    numeric["features"] = find_columns(table.header, "features", names)[0]
    roles = {role for role, columns in numeric.items() if columns} | {role for role in text if text[role] is not None}

    def chunks(wanted: Collection[str]) -> Iterator[Arrays]:
        for lines in table.chunks():
            yield {
                role: table.numbers(lines, numeric[role]) if role in numeric else table.labels(lines, text[role] or 0)
                for role in wanted
            }

    def read(wanted: Collection[str]) -> Arrays:
        pieces, size = [], 0
        for piece in chunks(wanted):
            pieces.append(piece)
            size += sum(array.nbytes for array in piece.values())
            if size > stored.MAX_LOADED_BYTES:
                raise InputError(f"the numbers are past the limit of {stored.MAX_LOADED_BYTES // 2**30} GiB")
        if not pieces:
            raise InputError("there are no rows below the header")
        return {role: np.concatenate([piece[role] for piece in pieces]) for role in wanted}

    return OutputsFile(path, frozenset(roles), class_names, table.holds(), chunks, read)


def _open(path: Path, names: Names) -> OutputsFile:
    if path.is_dir():
        manifest = read_manifest(path)
        class_names = None if manifest is None else tuple(manifest["class_names"])
        file = _from_arrays(path, stored.open_npy_folder(path), names, class_names)
        return dataclasses.replace(file, labels_are_indices=manifest is not None)
    if path.exists() and not path.is_file():
        raise InputError("this is a pipe or a device; save it to a file first")
    with path.open("rb") as stream:
        start = stream.read(9)
    suffix = path.suffix.lower()
    if not start:
        raise InputError("the file is empty")
    if start.startswith(b"\x93NUMPY"):
        raise InputError("a .npy file holds one array; give a folder with logits.npy and labels.npy, or an .npz")
    if suffix == ".adats":
        raise InputError("this is a calibrator, where a file of classifier outputs was expected")
    if start[8:] == b"{" and start[4:8] == bytes(4):
        return _from_arrays(path, stored.open_safetensors(path), names, None)
    if start.startswith(b"\x80") or suffix in _PICKLE_SUFFIXES:
        raise stored.refuse_pickle(path, from_torch=suffix in (".pt", ".pth"))
    if start.startswith(b"PK\x03\x04") or suffix == ".npz":
        return _from_arrays(path, stored.open_npz(path), names, None)
    if suffix == ".safetensors":
        raise InputError("the file is truncated, or is not a safetensors file")
    return _from_table(path, names)


def open_outputs(path: str | os.PathLike[str], names: Names | None = None) -> OutputsFile:
    """The kind of file is told from its first bytes. Nothing but headers is read yet."""
    names = names or Names()
    with naming(path):
        file = _open(Path(path), names)
    for role in KNOWN:
        if names.given(role) is not None and role not in file.roles:
            raise InputError(f"{path} has no {names.given(role)!r} for the {role}; {file.holds}")
    return file
