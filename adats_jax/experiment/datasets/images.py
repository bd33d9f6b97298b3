"""Decoded images with random access, and the interface of everything that supplies them."""

import dataclasses
import math
import tempfile
from typing import Any, Protocol

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image, ImageOps

from adats_jax.experiment.datasets.depth import ValueRanges
from adats_jax.runtime.compilation import user_cache

_IN_MEMORY_BYTES = 2**31  # Tiny-ImageNet's 1.2 GB of training images fit.


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """The `rows` of a store of pixels. Taking a subset copies no images."""

    pixels: UInt8[np.ndarray, "stored height width channels"]
    labels: Int[np.ndarray, " rows"]
    rows: Int[np.ndarray, " rows"]

    @classmethod
    def whole(cls, pixels: np.ndarray, labels: np.ndarray) -> "ImageSet":
        return cls(pixels, labels.astype(np.int32), np.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        return len(self) * self.pixels[0].nbytes

    def take(self, indices: Any) -> "ImageSet":
        return ImageSet(self.pixels, self.labels[indices], self.rows[indices])

    def images(self, indices: Any) -> np.ndarray:
        return np.asarray(self.pixels[self.rows[indices]])


def as_pil(pixels: UInt8[np.ndarray, "height width channels"]) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def resized(image: Image.Image, shape: tuple[int, ...]) -> UInt8[np.ndarray, "height width channels"]:
    """Cropped to the centre and resized, if the image has another shape."""
    height, width, channels = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def resized_batch(images: np.ndarray, shape: tuple[int, ...]) -> UInt8[np.ndarray, "batch height width channels"]:
    """For opaque 8-bit arrays, which need no `ImageReader`."""
    return images if images.shape[1:] == shape else np.stack([resized(as_pil(image), shape) for image in images])


def pixel_store(shape: tuple[int, ...]) -> np.ndarray:
    """Room for decoded images: in memory, or in an unnamed file when they are many."""
    if math.prod(shape) <= _IN_MEMORY_BYTES:
        return np.empty(shape, np.uint8)
    user_cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=user_cache()) as file:
        # Claim the space now: a full disk would otherwise crash a write to the map.
        block = bytes(2**24)
        for _ in range(math.ceil(math.prod(shape) / len(block))):
            file.write(block)
        file.flush()
        return np.memmap(file, np.uint8, "r+", shape=shape)


class Source(Protocol):
    """A labelled image dataset. The defaults suit one of 8-bit images that needs no download."""

    name: str

    def is_prepared(self) -> bool:
        return True

    def prepare(self) -> None:
        """Make the data available, or raise an `InputError` that says how to."""
        return None

    def identity(self) -> Any:
        """JSON that changes whenever the data does."""

    def split_sizes(self) -> dict[str, int]: ...

    def class_names(self) -> tuple[str, ...]: ...

    def image_shape(self) -> tuple[int | None, ...]:
        """Height, width and channels, with None for a side that varies."""

    def value_ranges(self) -> ValueRanges:
        """What counts as black and as white, in all splits, for images that are not 8-bit."""
        return {}

    def load(self, split: str, shape: tuple[int, ...]) -> ImageSet:
        """A split in a fixed order, cropped to the centre and resized if its images have another shape."""
