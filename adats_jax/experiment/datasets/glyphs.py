"""Handwritten-looking glyphs of a made-up alphabet, drawn from a seed, for a run that needs no download."""

from typing import Any

import numpy as np

from adats_jax.experiment.datasets.images import ImageSet, Source, resized_batch

# Small enough for the quickstart to train in under a minute on a CPU.
_CLASSES = 10
_STYLES = 3
_CORNERS = 4
_SIDE = 12
_SIZES = {"train": 10_000, "test": 4_000}
_TREMOR = 0.8  # The standard deviation of each corner's position, in pixels.
_DRIFT = 0.6  # The standard deviation of the whole glyph's position, in pixels.
_PEN = 0.6  # The standard deviation of the ink across a stroke, in pixels.
_GRAIN = 0.1  # The standard deviation of the noise in each pixel's value.


def _ink(corners: np.ndarray) -> np.ndarray:
    """Each row's corners, joined by strokes, as pixels from 0 to 1."""
    pixels = np.indices((_SIDE, _SIDE), np.float32).reshape(2, -1).T
    starts = corners[:, :-1, None]
    strokes = np.diff(corners, axis=1)[:, :, None]
    along = ((pixels - starts) * strokes).sum(axis=-1) / (np.square(strokes).sum(axis=-1) + 1e-6)
    offsets = pixels - starts - along.clip(0, 1)[..., None] * strokes  # From the nearest point of each stroke.
    squared_distances = np.square(offsets).sum(axis=-1).min(axis=1)
    return np.exp(-np.minimum(squared_distances / (2 * _PEN**2), 30)).reshape(-1, _SIDE, _SIDE, 1)


class Glyphs(Source):
    """Each class has a few styles, and each image is one of them, drawn with an unsteady hand."""

    name = "glyphs"

    def identity(self) -> Any:
        return [self.name, _CLASSES, _STYLES, _CORNERS, _SIDE, _SIZES, _TREMOR, _DRIFT, _PEN, _GRAIN]

    def split_sizes(self) -> dict[str, int]:
        return dict(_SIZES)

    def class_names(self) -> tuple[str, ...]:
        return tuple(f"glyph {letter}" for letter in "ABCDEFGHIJ")

    def image_shape(self) -> tuple[int | None, ...]:
        return (_SIDE, _SIDE, 1)

    def load(self, split: str, shape: tuple[int, ...]) -> ImageSet:
        # The legacy generator's stream never changes.
        alphabet = np.random.RandomState(0).uniform(1.5, _SIDE - 2.5, (_CLASSES, _STYLES, _CORNERS, 2))
        rng = np.random.RandomState(1 + list(_SIZES).index(split))
        count = _SIZES[split]
        labels = rng.randint(_CLASSES, size=count)
        styles = rng.randint(_STYLES, size=count)
        tremor = rng.normal(0, _TREMOR, (count, _CORNERS, 2))
        drift = rng.normal(0, _DRIFT, (count, 1, 2))
        corners = alphabet[labels, styles] + tremor + drift
        ink = _ink(corners.astype(np.float32))
        grain = rng.normal(0, _GRAIN, ink.shape)
        pixels = np.round(255 * (ink + grain).clip(0, 1)).astype(np.uint8)
        return ImageSet.whole(resized_batch(pixels, shape), labels)
