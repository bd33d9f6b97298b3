"""Published corrupted sets, without their versions of the images that are calibrated on.

TFDS shuffles rows and keeps no common id, so the pixels must say which clean image a corrupted one was made from.
"""

import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np

from adats_jax.experiment.datasets.images import ImageSet
from adats_jax.experiment.datasets.splits import Splits

# A match is trusted if the number of distinct originals found is at least this share of the images. It is below 1
# because a few images of a test set are near duplicates. Unrelated images reach well under two thirds.
_DISTINCT_SHARE = 0.95
_logger = logging.getLogger(__name__)


def _edges(images: np.ndarray) -> np.ndarray:
    """Differences of neighbouring pixels, at unit length. Fog, brightness and contrast hardly change them."""
    pixels = images.mean(axis=-1, dtype=np.float32)
    edges = np.hstack([np.diff(pixels, axis=axis).reshape(len(pixels), -1) for axis in (1, 2)])
    return edges / (np.linalg.norm(edges, axis=1, keepdims=True) + 1e-6)


def find_originals(corrupted: ImageSet, clean: ImageSet) -> tuple[np.ndarray, bool]:
    """For each image, the most alike clean one of its class, or -1; and whether that looks like a true match."""
    originals = np.full(len(corrupted), -1)
    for label in np.intersect1d(corrupted.labels, clean.labels):
        own = np.flatnonzero(corrupted.labels == label)
        candidates = np.flatnonzero(clean.labels == label)
        likeness = _edges(corrupted.images(own)) @ _edges(clean.images(candidates)).T
        originals[own] = candidates[likeness.argmax(axis=1)]
    return originals, len(np.unique(originals)) >= _DISTINCT_SHARE * len(corrupted)


class UnseenImages:
    """Removes the versions of calibration images from a family of corrupted sets.

    The sets of a family share one order. So it is matched once, on the first of `mildest` that matches well.
    """

    def __init__(self, splits: Splits, mildest: Sequence[Callable[[], ImageSet]]) -> None:
        self._splits = splits
        self._mildest = mildest

    def _match(self, corrupted: ImageSet) -> tuple[np.ndarray, bool]:
        clean, calibration_rows = self._splits.whole_test_split()
        originals, is_sure = find_originals(corrupted, clean)
        return np.flatnonzero(~np.isin(originals, calibration_rows)), is_sure

    @functools.cached_property
    def _shared_order(self) -> tuple[np.ndarray, np.ndarray] | None:
        for load in self._mildest:
            corrupted = load()
            unseen, is_sure = self._match(corrupted)
            if is_sure:
                return corrupted.labels, unseen
        return None

    def of(self, corrupted: ImageSet, name: str) -> ImageSet:
        if self._shared_order is not None:
            labels, unseen = self._shared_order
            if np.array_equal(labels, corrupted.labels):
                return corrupted.take(unseen)
        unseen, is_sure = self._match(corrupted)
        if not is_sure:
            _logger.warning("%s matches the test images poorly, so calibration images may be left in.", name)
        return corrupted.take(unseen)
