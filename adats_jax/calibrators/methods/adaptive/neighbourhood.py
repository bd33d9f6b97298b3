"""Evidence from the calibration rows near a row: their votes, and two kernel ridge regressions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive import ridge
from adats_jax.calibrators.methods.adaptive.gaussians import Readings
from adats_jax.outputs.landmarks import Landmarks, as_landmarks
from adats_jax.outputs.projection import Components
from adats_jax.outputs.softmax import exp_of, largest
from adats_jax.runtime.records import Numbers, namespace, single, weights_record
from adats_jax.runtime.sharding import chunk_slices, pad_rows

COMPONENTS = 128
_MAX_LANDMARKS = 8192
_MULTIPLY_ADDS = 1_250_000  # For one prediction. What the projection and the regressions leave buys landmarks.
_VOTE_WIDTH = 0.12  # Of the median squared distance to the tenth neighbour.
_VOTE_FLOOR = 0.003


def _votes(squared_distances: Any, inverse_width: Any, labels: Any, classes: int) -> Any:
    """log(0.003 + each class's share of the neighbours), which are weighted by exp(-d^2 / width)."""
    nearness = squared_distances * -inverse_width
    nearness = exp_of(nearness - largest(nearness))
    votes = (nearness @ labels).reshape(-1, labels.shape[1] // classes, classes)
    shares = votes / (votes.sum(axis=-1, keepdims=True) + 1e-30)
    return namespace(shares).log(shares + _VOTE_FLOOR).reshape(-1, labels.shape[1])


def _readings(votes: Any, regressions: Any) -> Readings:
    columns = votes.shape[1]
    return {"votes": votes, "label_ridge": regressions[:, :columns], "residual_ridge": regressions[:, columns:]}


@weights_record
class Neighbourhood:
    landmarks: Landmarks
    labels: Float[Numbers, "landmarks columns"]  # One-hot, times the row's weight.
    inverse_vote_width: Float[Numbers, ""]
    inverse_kernel_width: Float[Numbers, ""]
    coefficients: Float[Numbers, "_ 2*columns"]  # On the one-hot labels, and on those less the probabilities.

    def read(self, components: Components, classes: int) -> Readings:
        distances = self.landmarks.squared_distances(components)
        regressions = ridge.kernel(distances, self.inverse_kernel_width) @ self.coefficients
        return _readings(_votes(distances, self.inverse_vote_width, self.labels, classes), regressions)


def landmark_count(projection_size: int, columns: int) -> int:
    affordable = (_MULTIPLY_ADDS - projection_size - 2 * ridge.LANDMARKS * columns) // (COMPONENTS + columns)
    return min(_MAX_LANDMARKS, max(2 * ridge.LANDMARKS, affordable // 256 * 256))


def fit_neighbourhood(
    sets: Sequence[np.ndarray],
    hot: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    count: int,
) -> tuple[Neighbourhood, list[Readings]]:
    """`sets` are the components of the clean rows, in random order, and then of each copy of them.

    Also returns the readings of each set, none of which has seen a label of the row's own group.
    """
    landmarks, classes = as_landmarks(sets[0][:count, :COMPONENTS]), probabilities.shape[-1]
    size, own_groups = len(landmarks.squared_lengths), groups[:count]
    labels = pad_rows(hot[:count] * weights[:count, None], size)
    distances = landmarks.distances_to_others(sets[0][:512], groups[:512], own_groups)
    vote_width = single(1 / (_VOTE_WIDTH * ridge.typical_distance(np.partition(distances, 9, axis=1)[:, 9])))
    kernel_width, nearest = ridge.kernel_inverse_width(distances), as_landmarks(sets[0][: ridge.LANDMARKS, :COMPONENTS])
    kernels = [ridge.kernel(nearest.squared_distances(components), kernel_width) for components in sets]
    targets = np.column_stack([hot, hot - probabilities.reshape(hot.shape)])
    coefficients, regressions = ridge.fit_ridge(kernels, targets, weights, groups)
    readings = []
    for components, regression in zip(sets, regressions, strict=True):
        parts = chunk_slices(len(groups), size)
        apart = (landmarks.distances_to_others(components[part], groups[part], own_groups) for part in parts)
        readings.append(
            _readings(np.concatenate([_votes(one, vote_width, labels, classes) for one in apart]), regression)
        )
    return Neighbourhood(landmarks, labels, vote_width, kernel_width, coefficients), readings
