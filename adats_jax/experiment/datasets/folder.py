"""A folder of class folders, or a folder of splits (train, test, ...) that each hold class folders."""

import functools
import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.experiment.datasets.decoding import upright_size
from adats_jax.experiment.datasets.depth import ValueRanges
from adats_jax.experiment.datasets.images import ImageSet, Source, pixel_store
from adats_jax.experiment.datasets.reader import ImageReader, find_value_ranges

_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_NOT_READ = {".heic", ".heif"}  # Photos from phones. Pillow has no decoder for them.
_logger = logging.getLogger(__name__)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir() and not _is_hidden(child.name))


def _class_images(folder: Path) -> list[Path]:
    files = [path for path in sorted(folder.rglob("*")) if not any(map(_is_hidden, path.relative_to(folder).parts))]
    for path in files:
        if path.suffix.lower() in _NOT_READ:
            raise InputError(f"{path} is a HEIF image, which cannot be read; save such images as JPEG or PNG")
    images = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not images:
        _logger.warning("%s holds no image that can be read, so it is not a class.", folder)
    return images


def _images_by_class(folder: Path) -> list[tuple[str, Path]]:
    return [(one.name, path) for one in _subfolders(folder) for path in _class_images(one)]


class ImageFolder(Source):
    def __init__(
        self, root: Path, class_names: tuple[str, ...] | None = None, value_ranges: ValueRanges | None = None
    ) -> None:
        """`class_names` and `value_ranges` are the training set's, when this folder is only evaluated on."""
        self._value_ranges = value_ranges
        self.name = root.resolve().name
        self._root = root
        folders = {child.name.lower(): child for child in _subfolders(root)}
        # "train" may also be a class, beside "car" and "plane".
        has_splits = "train" in folders and bool(_subfolders(folders["train"]))
        split_folders = folders if has_splits else {"train": root}
        splits = {name: _images_by_class(folder) for name, folder in split_folders.items()}
        self._splits = {name: files for name, files in splits.items() if files}
        self._classes = class_names or tuple(sorted({name for name, _ in self._splits.get("train", [])}))
        if len(self._classes) < 2 or not self._splits:
            raise InputError(f"{root} must hold a folder of images for each class, and at least two classes")
        for split, files in self._splits.items():
            unknown = sorted({name for name, _ in files} - set(self._classes))
            if unknown:
                raise InputError(f"{root}: the class {unknown[0]!r} in {split} is not among the training classes")

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256()
        for files in self._splits.values():
            for _, path in files:
                digest.update(path.relative_to(self._root).as_posix().encode(errors="replace") + path.read_bytes())
        return digest.hexdigest()

    def identity(self) -> Any:
        return self._digest

    def split_sizes(self) -> dict[str, int]:
        return {split: len(files) for split, files in self._splits.items()}

    def class_names(self) -> tuple[str, ...]:
        return self._classes

    def image_shape(self) -> tuple[int | None, ...]:
        files = next(iter(self._splits.values()))
        sample = files[:: max(1, len(files) // 64)]
        sizes = {upright_size(path) for _, path in sample}
        return (*sizes.pop(), 3) if len(sizes) == 1 else (None, None, 3)

    def value_ranges(self) -> ValueRanges:
        if self._value_ranges is None:
            self._value_ranges = find_value_ranges(path for files in self._splits.values() for _, path in files)
        return self._value_ranges

    def load(self, split: str, shape: tuple[int, ...]) -> ImageSet:
        files = self._splits[split]
        pixels = pixel_store((len(files), *shape))
        reader = ImageReader(self.value_ranges)
        for row, (_, path) in enumerate(files):
            pixels[row] = reader.read(path, shape)
        index = {name: label for label, name in enumerate(self._classes)}
        return ImageSet.whole(pixels, np.array([index[name] for name, _ in files]))
