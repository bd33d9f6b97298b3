"""From a file, a PIL image or an array to an upright image that has lost no bit.

Pillow keeps only the high bytes of 16-bit colour. A camera's 10 or 12 bits lie mostly in the low ones, and would be
left with 4 or 16 shades. So such a file is decoded twice.
"""

import contextlib
import dataclasses
import functools
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import ExifTags, Image, ImageOps

from adats_jax.errors import InputError
from adats_jax.experiment.datasets.depth import ValueRange, as_shades, usual_white
from adats_jax.experiment.datasets.images import as_pil

ImageLike = Image.Image | np.ndarray | str | os.PathLike[str]
# Pillow's names for how a file lays out a pixel are its "raw modes".
_COLOUR_16_BIT = ("RGB;16", "RGBX;16", "RGBA;16", "LA;16")
_KEY_FACTORS = {"L;2": 85, "L;4": 17}  # Pillow scales these shades up to 255, but not their colour key.
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_TIFF_UNSIGNED = (1,)
_TIFF_SIGNED = (2,)
_TIFF_PLANAR = 2


@dataclasses.dataclass(frozen=True)
class DeepImage:
    values: Shaped[np.ndarray, "height width channels"]
    alpha: UInt8[np.ndarray, "height width"] | None

    @property
    def kind(self) -> str:
        return "float" if self.values.dtype.kind == "f" else "integer"

    @functools.cached_property
    def visible_values(self) -> Shaped[np.ndarray, " values"]:
        values = self.values if self.alpha is None else self.values[self.alpha > 0]
        return values[np.isfinite(values)] if self.kind == "float" else values.ravel()


def image_name(source: ImageLike) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "filename", "") or f"the given {type(source).__name__}")


@contextlib.contextmanager
def opened(source: Image.Image | str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Pillow decodes lazily, so errors are caught for as long as the image is in use."""
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with open(source, "rb") as file:
                yield Image.open(file)
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"{image_name(source)} cannot be read as an image: it is damaged, or of a kind that Pillow does not decode"
        ) from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{image_name(source)} cannot be read as an image: {error}") from error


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


def is_deep(image: Image.Image) -> bool:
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
    return as_shades(alpha, ValueRange(0, usual_white("integer", float(alpha.max()))))


def _split_alpha(values: np.ndarray, colour_key: Any = None) -> DeepImage:
    if values.shape[-1] in (2, 4):
        return DeepImage(values[..., :-1], _alpha_bytes(values[..., -1]))
    if colour_key is None:
        return DeepImage(values, None)
    is_opaque = np.any(values != colour_key, axis=-1)
    return DeepImage(values, 255 * is_opaque.astype(np.uint8))


def _decode_deep(image: Image.Image) -> DeepImage:
    values = _colour_values(image) if _is_16_bit_colour(image) else _grey_values(image)[..., None]
    return _split_alpha(values, image.info.get("transparency"))


def decode(source: ImageLike) -> Image.Image | DeepImage:
    if isinstance(source, np.ndarray):
        return as_pil(source) if source.dtype == np.uint8 else _split_alpha(source)
    with opened(source) as image:
        return _decode_deep(image) if is_deep(image) else _upright(image)


def upright_size(path: os.PathLike[str]) -> tuple[int, int]:
    """Height and width."""
    image = decode(path)
    if isinstance(image, DeepImage):
        return image.values.shape[0], image.values.shape[1]
    return image.height, image.width
