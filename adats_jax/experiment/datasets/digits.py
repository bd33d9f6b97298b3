"""scikit-learn's bundled handwritten digits, which need no download."""

from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from adats_jax.experiment.datasets.images import ImageSet, Source, resized_batch


class Digits(Source):
    name = "digits"

    def __init__(self) -> None:
        self._digits = load_digits()

    def identity(self) -> Any:
        return self.name

    def split_sizes(self) -> dict[str, int]:
        return {"train": len(self._digits.target)}

    def class_names(self) -> tuple[str, ...]:
        return tuple(map(str, self._digits.target_names))

    def image_shape(self) -> tuple[int | None, ...]:
        return (8, 8, 1)

    def load(self, split: str, shape: tuple[int, ...]) -> ImageSet:
        pixels = np.round(self._digits.images * (255 / 16)).astype(np.uint8)[..., None]
        return ImageSet.whole(resized_batch(pixels, shape), self._digits.target)
