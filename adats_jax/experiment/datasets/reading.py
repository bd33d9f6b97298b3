"""The one way in for an image: from a file, a PIL image or an array to upright, opaque, 8-bit pixels of one shape.

A deep image is one whose values are not unsigned bytes: it has more than 8 bits, or a sign, or floats.
"""

import contextlib
import dataclasses
import functools
import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import ExifTags, Image, ImageOps

from adats_jax.errors import InputError

ImageLike = Image.Image | np.ndarray | str | os.PathLike[str]

_GROUNDS = (255, 0, 128)  # White, black and grey.
_VISIBLE_CONTRAST = 48  # Ink that is fewer shades than this from its ground counts as hidden.
_NEGLIGIBLE_INK = 0.01  # A ground may hide this share, such as a stray highlight.
_SHARE_TO_FILL = 1 / 2  # Images that fill less of their usual range are stretched.
_SHARE_TO_FILL_ALONE = 1 / 16  # An image on its own may just be dark, so it is stretched only as a last resort.
_FEW_SHADES = 8

# Pillow's names for how a file lays out a pixel are its "raw modes".
_COLOUR_16_BIT = ("RGB;16", "RGBX;16", "RGBA;16", "LA;16")
_KEY_FACTORS = {"L;2": 85, "L;4": 17}  # Pillow scales these shades up to 255, but not their colour key.
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_TIFF_UNSIGNED = (1,)
_TIFF_SIGNED = (2,)
_TIFF_PLANAR = 2
_logger = logging.getLogger(__name__)


class ValueRange(NamedTuple):
    """The values of a deep image that become shades 0 and 255."""

    black: float
    white: float


ValueRanges = dict[str, ValueRange]  # For "integer" and for "float" images, which are in unrelated units.


@dataclasses.dataclass(frozen=True)
class _DeepImage:
    values: Shaped[np.ndarray, "height width channels"]
    alpha: UInt8[np.ndarray, "height width"] | None

    @property
    def kind(self) -> str:
        return "float" if self.values.dtype.kind == "f" else "integer"

    @functools.cached_property
    def visible_values(self) -> Shaped[np.ndarray, " values"]:
        values = self.values if self.alpha is None else self.values[self.alpha > 0]
        return values[np.isfinite(values)] if self.kind == "float" else values.ravel()


# Decoding, which keeps every bit.


def _name(source: ImageLike) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "filename", "") or f"the given {type(source).__name__}")


@contextlib.contextmanager
def _opened(source: Image.Image | str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Pillow decodes lazily, so errors are caught for as long as the image is in use."""
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with open(source, "rb") as file:
                yield Image.open(file)
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"{_name(source)} cannot be read as an image: it is damaged, or of a kind that Pillow does not decode"
        ) from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{_name(source)} cannot be read as an image: {error}") from error


def _raw_mode(image: Any) -> str:
    """It is empty once the image is decoded, and for formats that have only bytes."""
    if image.format not in ("PNG", "TIFF", "PPM") or not getattr(image, "tile", None) or image.fp is None:
        return ""
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def _tiff_tag(image: Any, tag: int, default: Any = None) -> Any:
    return image.tag_v2.get(tag, default) if hasattr(image, "tag_v2") else None


def _is_16_bit_colour(image: Any) -> bool:
    """Pillow calls these RGB or RGBA, and keeps only the high byte of each value."""
    raw_mode = _raw_mode(image)
    if not raw_mode or image.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    if image.format == "PPM":
        return image.tile[0].codec_name != "raw" and image.tile[0].args[1] > 255
    return ";16" in raw_mode or 16 in (_tiff_tag(image, ExifTags.Base.BitsPerSample) or ())


def _is_deep(image: Image.Image) -> bool:
    is_signed = _tiff_tag(image, ExifTags.Base.SampleFormat) == _TIFF_SIGNED
    return image.mode.startswith(("I", "F")) or is_signed or _is_16_bit_colour(image)


def _file_bytes(image: Any) -> bytes:
    image.fp.seek(0)
    return image.fp.read()


def _decode_as(image: Any, raw_mode: str) -> Image.Image:
    """From a copy of the file, so that a caller's image stays undecoded and reads the same the next time."""
    copy: Any = Image.open(io.BytesIO(_file_bytes(image)))
    copy.seek(image.tell())
    copy.tile = [
        tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])) for tile in copy.tile
    ]
    return ImageOps.exif_transpose(copy)


def _colour_values(image: Any) -> np.ndarray:
    """All 16 bits. Decoded in the opposite byte order, an image gives the low bytes in place of the high ones."""
    raw_mode = _raw_mode(image)
    tile = image.tile[0]
    if tile.codec_name == "ppm":
        values = np.frombuffer(_file_bytes(image), ">u2", 3 * image.height * image.width, tile.offset)
        # Pillow scales a grey PGM by its stated maximum in the same way.
        return np.rint(values * (65535 / tile.args[1])).astype(np.int32).reshape(image.height, image.width, 3)
    if not raw_mode.startswith(_COLOUR_16_BIT) or _tiff_tag(image, ExifTags.Base.PlanarConfiguration) == _TIFF_PLANAR:
        raise InputError(
            "its 16-bit colour is CMYK, premultiplied, planar or text, which would lose shades; save it as a 16-bit PNG"
        )
    if raw_mode == "LA;16B":  # It has no opposite, but its four bytes fit in one 8-bit RGBA pixel.
        return np.asarray(_decode_as(image, "RGBA")).view(">u2")
    is_big_endian = raw_mode.endswith("B") or (raw_mode.endswith("N") and not np.little_endian)
    high_bytes = np.asarray(_decode_as(image, raw_mode))
    low_bytes = np.asarray(_decode_as(image, raw_mode[:-1] + ("L" if is_big_endian else "B")))
    return 256 * high_bytes.astype(np.uint16) + low_bytes


def _grey_values(image: Any) -> np.ndarray:
    raw_mode = _raw_mode(image)
    if raw_mode in _NATIVE_ORDER and image.tile[0].codec_name == "libtiff":
        # libtiff has put the bytes in order, and Pillow would swap them again.
        return np.asarray(_decode_as(image, _NATIVE_ORDER[raw_mode]))
    values = np.asarray(_upright(image))
    # Pillow takes all bytes as unsigned, and all 32-bit integers as signed.
    sample_format = _tiff_tag(image, ExifTags.Base.SampleFormat, _TIFF_UNSIGNED)
    if image.mode == "L" and sample_format == _TIFF_SIGNED:
        return values.view(np.int8)
    if image.mode == "I" and sample_format == _TIFF_UNSIGNED:
        return values.view(np.uint32)
    return values


def _upright(image: Any) -> Image.Image:
    raw_mode = _raw_mode(image)
    if raw_mode in _KEY_FACTORS and "transparency" in image.info:
        upright = _decode_as(image, raw_mode)
        upright.info["transparency"] *= _KEY_FACTORS[raw_mode]
        return upright
    is_on_its_side = _tiff_tag(image, ExifTags.Base.Orientation) in (5, 6, 7, 8)
    if raw_mode and is_on_its_side and len(image.tile) == 1:
        # Pillow scrambles such a TIFF when it maps the file into memory, which it cannot do to a copy.
        return _decode_as(image, raw_mode)
    return ImageOps.exif_transpose(image)


def _alpha_bytes(alpha: np.ndarray) -> np.ndarray:
    """Alpha has a range of its own. In a file of 10-bit values, opaque may be 1023 or 65535."""
    return _shades(alpha, ValueRange(0, _usual_white("integer", float(alpha.max()))))


def _split_alpha(values: np.ndarray, colour_key: Any = None) -> _DeepImage:
    if values.shape[-1] in (2, 4):
        return _DeepImage(values[..., :-1], _alpha_bytes(values[..., -1]))
    if colour_key is None:
        return _DeepImage(values, None)
    is_opaque = np.any(values != colour_key, axis=-1)
    return _DeepImage(values, 255 * is_opaque.astype(np.uint8))


def _from_bytes(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _decode_deep(image: Image.Image) -> _DeepImage:
    values = _colour_values(image) if _is_16_bit_colour(image) else _grey_values(image)[..., None]
    return _split_alpha(values, image.info.get("transparency"))


def _decode(source: ImageLike) -> Image.Image | _DeepImage:
    if isinstance(source, np.ndarray):
        return _from_bytes(source) if source.dtype == np.uint8 else _split_alpha(source)
    with _opened(source) as image:
        return _decode_deep(image) if _is_deep(image) else _upright(image)


def upright_size(path: os.PathLike[str]) -> tuple[int, int]:
    """Height and width."""
    image = _decode(path)
    if isinstance(image, _DeepImage):
        return image.values.shape[0], image.values.shape[1]
    return image.height, image.width


# Depth. Deep images share one range, so that a dark one stays darker than a bright one.


def _usual_white(kind: str, highest: float) -> float:
    """1 for floats that stay within it. Otherwise the top of the fewest bits that hold `highest`: 255, 511, ..."""
    if kind == "float" and highest <= 1:
        return 1
    return 2 ** max(8, int(highest).bit_length()) - 1


def _choose_range(kind: str, lowest: float, highest: float, share_to_fill: float) -> ValueRange:
    """The usual range leaves room for brighter images to come. The exact one serves signed or narrow values."""
    white = float(_usual_white(kind, highest))
    is_narrow = highest - lowest < share_to_fill * white
    if lowest < highest and (lowest < 0 or is_narrow):
        return ValueRange(lowest, highest)
    return ValueRange(min(lowest, 0.0), white)


def _visible_deep_images(sources: Iterable[ImageLike]) -> Iterator[_DeepImage]:
    for source in sources:
        if not isinstance(source, np.ndarray):
            with _opened(source) as header:
                if not _is_deep(header):
                    continue
        image = _decode(source)
        if isinstance(image, _DeepImage) and image.visible_values.size:
            yield image


def find_value_ranges(sources: Iterable[ImageLike]) -> ValueRanges:
    """The ranges that hold all of these images. Of an 8-bit file, only the header is read."""
    extremes: dict[str, list[float]] = {}
    for image in _visible_deep_images(sources):
        values = image.visible_values
        extremes.setdefault(image.kind, []).extend([float(values.min()), float(values.max())])
    return {kind: _choose_range(kind, min(found), max(found), _SHARE_TO_FILL) for kind, found in extremes.items()}


def _own_range(image: _DeepImage) -> ValueRange:
    values = image.visible_values
    if not values.size:
        return ValueRange(0, 1)
    return _choose_range(image.kind, float(values.min()), float(values.max()), _SHARE_TO_FILL_ALONE)


def _shades(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """256 steps of equal width, so the whole 16-bit range gives the high byte. NaN is black."""
    black, white = value_range
    steps = (values.astype(np.float64) - black) * 256 / (white - black)
    return np.nan_to_num(steps, copy=False).clip(0, 255).astype(np.uint8)


# Transparency.


def _choose_ground(image: Image.Image, alpha: Image.Image) -> int:
    """The shade that hides the least ink, and among those that hide next to none, the one with the most contrast."""
    ink = np.bincount(np.asarray(image.convert("L")).ravel(), weights=np.asarray(alpha).ravel(), minlength=256)

    def cost(ground: int) -> tuple[float, float]:
        contrast = np.abs(np.arange(256) - ground)
        hidden = ink[contrast < _VISIBLE_CONTRAST].sum()
        return max(hidden, _NEGLIGIBLE_INK * ink.sum()), -float(ink @ contrast)

    return min(_GROUNDS, key=cost)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Without the copy that `convert` makes when there is nothing to do."""
    return image if image.mode == mode else image.convert(mode)


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    if image.mode == "La":  # Pillow converts this one only to LA.
        image = image.convert("LA")
    image = _in_mode(image, "RGBA")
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
        if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape == shape:
            return source
        image = _decode(source)
        if isinstance(image, _DeepImage):
            image = self._to_8_bits(image, _name(source))
        height, width, channels = shape
        # Before resizing, which would blend hidden colours into their neighbours.
        image = _in_mode(_opaque(image), "L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(shape)

    def _to_8_bits(self, image: _DeepImage, name: str) -> Image.Image:
        value_range = self._value_ranges().get(image.kind) or _own_range(image)
        self._warn_of_lost_shades(image, value_range, name)
        shades = _shades(image.values, value_range)
        return _from_bytes(shades if image.alpha is None else np.dstack([shades, image.alpha]))

    def _warn_of_lost_shades(self, image: _DeepImage, value_range: ValueRange, name: str) -> None:
        """One outlier, or a mix of bit depths, can make the shared range far too wide."""
        values = image.visible_values
        if self._has_warned or not values.size:
            return
        extremes = np.array([values.min(), values.max()])
        kept = int(np.ptp(_shades(extremes, value_range))) + 1
        if kept < _FEW_SHADES and len(np.unique(values)) > _FEW_SHADES:
            self._has_warned = True
            _logger.warning(
                "%s has values from %g to %g, but images are read from %g (black) to %g (white), so it keeps only %d "
                "of 256 shades. Other images may too. Unless that is meant, save all images on one scale.",
                *(name, *extremes, *value_range, kept),
            )
