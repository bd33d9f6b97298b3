"""The one way in for an image: from a file, a PIL image or an array to upright, opaque, 8-bit pixels of one shape.

A deep image is one whose values are not unsigned bytes: it has more than 8 bits, or a sign, or floats.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from adats_jax.experiment.datasets.decoding import DeepImage, ImageLike, decode, image_name, is_deep, opened
from adats_jax.experiment.datasets.depth import ValueRange, ValueRanges, as_shades, choose_range
from adats_jax.experiment.datasets.images import as_pil, resized

_GROUNDS = (255, 0, 128)  # White, black and grey.
_VISIBLE_CONTRAST = 48  # Ink that is fewer shades than this from its ground counts as hidden.
_NEGLIGIBLE_INK = 0.01  # A ground may hide this share, such as a stray highlight.
_SHARE_TO_FILL = 1 / 2  # Images that fill less of their usual range are stretched.
_SHARE_TO_FILL_ALONE = 1 / 16  # An image on its own may just be dark, so it is stretched only as a last resort.
_FEW_SHADES = 8
_logger = logging.getLogger(__name__)


def _visible_deep_images(sources: Iterable[ImageLike]) -> Iterator[DeepImage]:
    for source in sources:
        if not isinstance(source, np.ndarray):
            with opened(source) as header:
                if not is_deep(header):
                    continue
        image = decode(source)
        if isinstance(image, DeepImage) and image.visible_values.size:
            yield image


def find_value_ranges(sources: Iterable[ImageLike]) -> ValueRanges:
    """The ranges that hold all of these images. Of an 8-bit file, only the header is read."""
    extremes: dict[str, list[float]] = {}
    for image in _visible_deep_images(sources):
        values = image.visible_values
        extremes.setdefault(image.kind, []).extend([float(values.min()), float(values.max())])
    return {kind: choose_range(kind, min(found), max(found), _SHARE_TO_FILL) for kind, found in extremes.items()}


def _own_range(image: DeepImage) -> ValueRange:
    values = image.visible_values
    if not values.size:
        return ValueRange(0, 1)
    return choose_range(image.kind, float(values.min()), float(values.max()), _SHARE_TO_FILL_ALONE)


def _choose_ground(image: Image.Image, alpha: Image.Image) -> int:
    """The shade that hides the least ink, and among those that hide next to none, the one with the most contrast."""
    ink = np.bincount(np.asarray(image.convert("L")).ravel(), weights=np.asarray(alpha).ravel(), minlength=256)

    def cost(ground: int) -> tuple[float, float]:
        contrast = np.abs(np.arange(256) - ground)
        hidden = ink[contrast < _VISIBLE_CONTRAST].sum()
        return max(hidden, _NEGLIGIBLE_INK * ink.sum()), -float(ink @ contrast)

    return min(_GROUNDS, key=cost)


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    if image.mode == "La":  # Pillow converts this one only to LA.
        image = image.convert("LA")
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return image
    ground = Image.new("RGB", image.size, (_choose_ground(image, alpha),) * 3)
    ground.paste(image, mask=alpha)
    return ground


class ImageReader:
    """Reads images on one scale.

    `value_ranges` is first called at a deep image, so 8-bit images never pay for finding them. A deep image of a kind
    that they lack is read on a range of its own.
    """

    def __init__(self, value_ranges: Callable[[], ValueRanges] = dict) -> None:
        self._value_ranges = functools.cache(value_ranges)
        self._has_warned = False

    def read(self, source: ImageLike, shape: tuple[int, ...]) -> UInt8[np.ndarray, "height width channels"]:
        """Cropped to the centre and resized, if the image has another shape."""
        image = decode(source)
        if isinstance(image, DeepImage):
            image = self._to_8_bits(image, image_name(source))
        return resized(_opaque(image), shape)  # In the other order, hidden colours would blend into their neighbours.

    def _to_8_bits(self, image: DeepImage, name: str) -> Image.Image:
        value_range = self._value_ranges().get(image.kind) or _own_range(image)
        self._warn_of_lost_shades(image, value_range, name)
        shades = as_shades(image.values, value_range)
        return as_pil(shades if image.alpha is None else np.dstack([shades, image.alpha]))

    def _warn_of_lost_shades(self, image: DeepImage, value_range: ValueRange, name: str) -> None:
        """One outlier, or a mix of bit depths, can make the shared range far too wide."""
        values = image.visible_values
        if self._has_warned or not values.size:
            return
        extremes = np.array([values.min(), values.max()])
        kept = int(np.ptp(as_shades(extremes, value_range))) + 1
        if kept < _FEW_SHADES and len(np.unique(values)) > _FEW_SHADES:
            self._has_warned = True
            _logger.warning(
                "%s has values from %g to %g, but images are read from %g (black) to %g (white), so it keeps only %d "
                "of 256 shades. Other images may too. Unless that is meant, save all images on one scale.",
                *(name, *extremes, *value_range, kept),
            )
