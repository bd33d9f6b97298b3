"""Calibration rows kept as points, to measure how near a new row is to them."""

from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.outputs.projection import Components
from adats_jax.runtime.records import Numbers, namespace, weights_record
from adats_jax.runtime.sharding import pad_rows

OUT_OF_REACH = 1e12
_BLOCK = 256


def padded_count(count: int) -> int:
    """Fits on about as many rows get the same shapes, and so share a compiled program."""
    return -(-count // _BLOCK) * _BLOCK


@weights_record
class Landmarks:
    points: Float[Numbers, "nearby landmarks"]
    squared_lengths: Float[Numbers, " landmarks"]

    def squared_distances(self, components: Components) -> Float[Numbers, "rows landmarks"]:
        used = components[:, : self.points.shape[0]]
        squared = (used * used).sum(axis=-1, keepdims=True) + self.squared_lengths + (-2 * used) @ self.points
        return namespace(components).maximum(squared, 0)

    def distances_to_others(self, components: np.ndarray, groups: np.ndarray, own_groups: np.ndarray) -> Any:
        """For calibration rows: the landmarks of a row's own group, among `own_groups`, are out of its reach."""
        distances = self.squared_distances(components)
        distances[:, : len(own_groups)][groups[:, None] == own_groups] = OUT_OF_REACH
        return distances


def as_landmarks(components: np.ndarray) -> Landmarks:
    squared_lengths = np.full(padded_count(len(components)), OUT_OF_REACH, np.float32)
    squared_lengths[: len(components)] = np.square(components).sum(axis=1)
    return Landmarks(np.ascontiguousarray(pad_rows(components, len(squared_lengths)).T), squared_lengths)
