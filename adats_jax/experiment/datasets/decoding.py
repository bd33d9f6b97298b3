"""From a file, a PIL image or an array to an upright image. What Pillow would misread is refused."""

import contextlib
import dataclasses
import functools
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
# Pillow's names for how a file lays out a pixel are its "raw modes". It knows them only until it has decoded the file.
_FORMATS_WITH_DEPTH = ("PNG", "TIFF", "PPM")
_KEY_FACTORS = {"L;2": 85, "L;4": 17}  # Pillow scales these shades up to 255, but not their colour key.
_SWAPPED_TWICE = ("I;16BS", "I;32BS", "F;32BF")  # If compressed: libtiff puts the bytes in order, and Pillow again.
_TIFF_UNSIGNED = (1,)
_TIFF_SIGNED = (2,)
_TIFF_PLANAR = 2


@dataclasses.dataclass(frozen=True)
class DeepImage:
    values: Shaped[np.ndarray, "height width channels"]
    alpha: UInt8[np.ndarray, "height width"] | None
    lacks_low_bytes: bool = False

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


def _raw_mode(image: Any) -> str:
    """It is empty once the image is decoded, and for formats that have only bytes."""
    if image.format not in _FORMATS_WITH_DEPTH or not getattr(image, "tile", None) or image.fp is None:
        return ""
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


@contextlib.contextmanager
def opened(source: Any) -> Iterator[Image.Image]:
    """A path or a PIL image. Pillow decodes lazily, so errors are caught for as long as the image is in use.

    Pillow is never given a file's name. It would map the file into memory, which scrambles a TIFF that is on its side.
    """
    try:
        if not isinstance(source, Image.Image):
            with open(source, "rb") as file:
                yield Image.open(file)
        elif _raw_mode(source):  # The caller's image stays undecoded, and so reads the same the next time.
            image = Image.open(source.fp)  # type: ignore[attr-defined]
            image.seek(source.tell())
            yield image
        else:
            yield source
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"{image_name(source)} cannot be read as an image: it is damaged, or of a kind that Pillow does not decode"
        ) from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{image_name(source)} cannot be read as an image: {error}") from error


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


def _colour_values(image: Any) -> np.ndarray:
    """The high bytes, on the scale of 16 bits."""
    is_planar = _tiff_tag(image, ExifTags.Base.PlanarConfiguration) == _TIFF_PLANAR
    if image.mode == "CMYK" or is_planar or "transparency" in image.info:
        raise InputError("its 16-bit colour is CMYK, planar or has a transparent colour; save it as an 8-bit PNG")
    return 257 * np.asarray(ImageOps.exif_transpose(image), np.uint16)


def _grey_values(image: Any) -> np.ndarray:
    if _raw_mode(image) in _SWAPPED_TWICE and image.tile[0].codec_name == "libtiff":
        raise InputError("Pillow misreads a compressed big-endian TIFF of this type; save it without compression")
    values = np.asarray(ImageOps.exif_transpose(image))
    # Pillow takes all bytes as unsigned, and all 32-bit integers as signed.
    sample_format = _tiff_tag(image, ExifTags.Base.SampleFormat, _TIFF_UNSIGNED)
    if image.mode == "L" and sample_format == _TIFF_SIGNED:
        return values.view(np.int8)
    if image.mode == "I" and sample_format == _TIFF_UNSIGNED:
        return values.view(np.uint32)
    return values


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


def decode(source: ImageLike) -> Image.Image | DeepImage:
    if isinstance(source, np.ndarray):
        return as_pil(source) if source.dtype == np.uint8 else _split_alpha(source)
    with opened(source) as image:
        if _is_16_bit_colour(image):
            return dataclasses.replace(_split_alpha(_colour_values(image)), lacks_low_bytes=True)
        if is_deep(image):
            return _split_alpha(_grey_values(image)[..., None], image.info.get("transparency"))
        if _raw_mode(image) in _KEY_FACTORS and "transparency" in image.info:
            image.info["transparency"] *= _KEY_FACTORS[_raw_mode(image)]
        return ImageOps.exif_transpose(image)


def upright_size(path: os.PathLike[str]) -> tuple[int, int]:
    """Height and width."""
    image = decode(path)
    if isinstance(image, DeepImage):
        return image.values.shape[0], image.values.shape[1]
    return image.height, image.width
