"""Arrays in `.npy`, `.npz` and `.safetensors` files: sized from their headers, and read in pieces."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from adats_jax.errors import InputError

MAX_COLUMNS = 2**20  # Four times the largest vocabularies of language models.
MAX_STORED_BYTES = 2**40  # Streaming needs no memory, so this only stops a header that is absurd.
MAX_LOADED_BYTES = 2**34  # About what a workstation can hold, with room left for the work.
_MAX_HEADER_BYTES = 2**26  # A header is parsed whole, and real ones are far smaller.
_READ_BYTES = 2**24  # A read from a zip file makes a copy of this size.
_SAFETENSORS_TYPES: dict[str, Any] = {
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    **{"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": ml_dtypes.bfloat16, "BOOL": bool},
}
# What a cut or damaged file makes zipfile, zlib and NumPy's header parser raise.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError, tokenize.TokenError)


def refuse_many_columns(count: int, what: str = "the table") -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{what} has {count:,} columns, past the limit of {MAX_COLUMNS:,}")


@contextlib.contextmanager
def _reporting_damage(where: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{where} is truncated or damaged ({error})") from error


@dataclasses.dataclass(frozen=True)
class StoredArray:
    where: str
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], Any]
    offset: int
    available: int  # Bytes that the file holds after the offset.
    column_major: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, limit: int = MAX_STORED_BYTES) -> None:
        """Refuse from the header alone, before anything is allocated."""
        if self.dtype.hasobject:
            raise InputError(
                f"{self.where} holds Python objects, which only unpickling can read, and that can run code. "
                "Save it again as np.array(values.tolist()), which stores plain numbers or text"
            )
        if self.nbytes > limit:
            raise InputError(
                f"{self.where} is {self.nbytes / 2**30:,.1f} GiB, past the limit of {limit // 2**30:,} GiB"
            )
        if len(self.shape) > 1:
            refuse_many_columns(self.shape[-1], self.where)
        if min(self.shape, default=0) < 0 or self.available < self.nbytes:
            left = max(0, self.available)
            raise InputError(f"{self.where} is truncated: its shape needs {self.nbytes:,} bytes, and it has {left:,}")

    def _fill(self, file: Any, shape: tuple[int, ...]) -> np.ndarray:
        raw = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        for start in range(0, len(raw), _READ_BYTES):
            piece = raw[start : start + _READ_BYTES]
            if file.readinto(piece.data) != len(piece):
                raise EOFError("the data ends early")
        return raw.view(self.dtype).reshape(shape, order="F" if self.column_major else "C")

    def read(self) -> np.ndarray:
        self.check(MAX_LOADED_BYTES)
        with _reporting_damage(self.where), self.open() as file:
            file.seek(self.offset)
            return self._fill(file, self.shape)

    def chunks(self, rows: int) -> Iterator[np.ndarray]:
        self.check()
        with _reporting_damage(self.where), self.open() as file:
            file.seek(self.offset)
            if self.column_major:
                yield from self._column_major_chunks(file, rows)
                return
            for start in range(0, self.shape[0], rows):
                yield self._fill(file, (min(rows, self.shape[0] - start), *self.shape[1:]))

    def _column_major_chunks(self, file: Any, rows: int) -> Iterator[np.ndarray]:
        """pandas saves columns one after another, so a chunk of rows takes a piece of each."""
        count, size = self.shape[0], self.dtype.itemsize
        with tempfile.TemporaryFile() as seekable:
            shutil.copyfileobj(file, seekable)
            for start in range(0, count, rows):
                length, pieces = min(rows, count - start), []
                for column in range(math.prod(self.shape[1:])):
                    seekable.seek((column * count + start) * size)
                    pieces.append(seekable.read(length * size))
                yield np.frombuffer(b"".join(pieces), self.dtype).reshape((length, *self.shape[1:]), order="F")


def _open_npy(where: str, opener: Callable[[], Any], size: int) -> StoredArray:
    with _reporting_damage(where), opener() as file:
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
        # NumPy saves JAX's bfloat16 as two anonymous bytes.
        dtype = np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype
        return StoredArray(where, shape, dtype, opener, file.tell(), size - file.tell(), column_major)


def open_npy_folder(folder: Path) -> dict[str, StoredArray]:
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".npy" and not path.name.startswith("."))
    return {path.stem: _open_npy(str(path), functools.partial(path.open, "rb"), path.stat().st_size) for path in paths}


@contextlib.contextmanager
def _open_member(path: Path, name: str) -> Iterator[Any]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        yield file


def open_npz(path: Path) -> dict[str, StoredArray]:
    with _reporting_damage(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith(".pkl") for member in members):
        raise refuse_pickle(path, from_torch=True)
    if any(member.filename.startswith("xl/") or member.filename == "content.xml" for member in members):
        raise InputError(f"{path} is a spreadsheet; save it as CSV")
    if members and not any(member.filename.endswith(".npy") for member in members):
        raise InputError(f"{path} is a ZIP archive with no arrays in it; unpack it first")
    arrays = {}
    for member in members:
        name = Path(member.filename).stem
        if member.filename.endswith(".npy") and not name.startswith("."):
            if name in arrays:
                raise InputError(f"{path} holds two arrays named {name}")
            opener = functools.partial(_open_member, path, member.filename)
            arrays[name] = _open_npy(f"{name} in {path}", opener, member.file_size)
    return arrays


def _refuse_pickle(path: Path, conversion: str) -> InputError:
    advice = "If you trust it, convert it in Python with:"
    return InputError(f"{path} is a pickle, and loading one can run code. {advice}\n{conversion}")


def refuse_pickle(path: Path, from_torch: bool) -> InputError:
    source, target = repr(str(path)), repr(str(path.with_suffix(".npz")))
    library, loaded = "pickle", f"pickle.load(open({source}, 'rb'))"
    if from_torch:
        library = "torch"
        loaded = f"{{k: v.detach().float().numpy() for k, v in torch.load({source}, map_location='cpu').items()}}"
    return _refuse_pickle(path, f"import numpy, {library}; numpy.savez({target}, **{loaded})")


def open_safetensors(path: str | os.PathLike[str]) -> dict[str, StoredArray]:
    """The header is parsed here so that these arrays get the same limits and streaming as the others."""
    path = Path(path)
    size, opener = path.stat().st_size, functools.partial(path.open, "rb")
    with path.open("rb") as file:
        start = file.read(9)
        if start[8:] != b"{" and start.startswith((b"PK", b"\x80")):
            loading = f"saved = torch.load({str(path)!r}, map_location='cpu')"
            target = str(path.with_suffix(".safetensors"))
            saving = f"safetensors.torch.save_file(saved.get('state_dict', saved), {target!r})"
            raise _refuse_pickle(path, f"import torch, safetensors.torch; {loading}; {saving}")
        length = int.from_bytes(start[:8], "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise InputError(f"{path} is truncated, or is not a safetensors file")
        file.seek(8)
        header = file.read(length)
    arrays = {}
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                first, last = (8 + length + int(offset) for offset in entry["data_offsets"])
                shape, dtype = tuple(map(int, entry["shape"])), np.dtype(_SAFETENSORS_TYPES[entry["dtype"]])
                arrays[name] = StoredArray(f"{name} in {path}", shape, dtype, opener, first, min(last, size) - first)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} has a damaged safetensors header, or a type that is not supported ({error})"
        ) from error
    return arrays
