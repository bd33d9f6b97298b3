"""Points among the calibration rows, to measure how near a new row is to them."""

import numpy as np
from jaxtyping import Float

from adats_jax.numerics.projection import Components
from adats_jax.runtime.chunks import pad_rows
from adats_jax.runtime.records import AnyArray, namespace, weights_record

OUT_OF_REACH = 1e12  # The squared distance to padding: past any real one, and finite so that 0 times it is 0.
_BLOCK = 256  # Landmarks are padded to a multiple of this.


def padded_count(count: int) -> int:
    """Fits on about as many rows get the same shapes, and so share a compiled program."""
    return -(-count // _BLOCK) * _BLOCK


@weights_record
class Landmarks:
    points: Float[AnyArray, "nearby landmarks"]
    squared_lengths: Float[AnyArray, " landmarks"]

    def squared_distances(self, components: Components) -> Float[AnyArray, "rows landmarks"]:
        return namespace(components).maximum(self.rounded_distances(components), 0)

    def rounded_distances(self, components: Components) -> Float[AnyArray, "rows landmarks"]:
        """Squared distances that rounding may leave just under 0.

        |x|^2 - 2 x.p + |p|^2 is one matrix product, because ONNX would take a pass over the result for each sum.
        """
        xp, used = namespace(components), components[:, : self.points.shape[0]]
        own = (used * used).sum(axis=-1, keepdims=True)
        rows = xp.concatenate([-2 * used, own, xp.ones_like(own)], axis=1)
        lengths = self.squared_lengths[None]
        return rows @ xp.concatenate([self.points, xp.ones_like(lengths), lengths])

    def distances_to_others(
        self, components: np.ndarray, groups: np.ndarray, landmark_groups: np.ndarray
    ) -> np.ndarray:
        """Squared distances of calibration rows, with the landmarks of each row's own group out of reach."""
        distances = np.asarray(self.squared_distances(components))
        distances[:, : len(landmark_groups)][groups[:, None] == landmark_groups] = OUT_OF_REACH
        return distances


def as_landmarks(components: np.ndarray) -> Landmarks:
    squared_lengths = np.full(padded_count(len(components)), OUT_OF_REACH, np.float32)
    squared_lengths[: len(components)] = np.square(components).sum(axis=1)
    return Landmarks(np.ascontiguousarray(pad_rows(components, len(squared_lengths)).T), squared_lengths)
