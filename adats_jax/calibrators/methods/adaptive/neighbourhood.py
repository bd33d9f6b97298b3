"""Predictors from the calibration rows near a row: their votes, and a kernel ridge regression of their residuals."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.stack import Predictors
from adats_jax.numerics import kernel_ridge
from adats_jax.numerics.landmarks import Landmarks, as_landmarks
from adats_jax.numerics.projection import Components
from adats_jax.numerics.softmax import flushed_exp, largest
from adats_jax.runtime.chunks import chunk_slices, pad_rows
from adats_jax.runtime.records import AnyArray, float32, namespace, weights_record

COMPONENTS = 128  # Half of the projection's, which halves the cost of a distance.
_MAX_LANDMARKS = 8192  # Their components take 4 MiB.
_MULTIPLICATIONS = 1_250_000  # The budget of one prediction, which gives some 40,000 rows a second on two cores.
# These two were chosen out of fold on the calibration rows of the sets in docs/results.md.
_VOTE_WIDTH = 0.12  # Of the median squared distance to the tenth neighbour.
_VOTE_FLOOR = 0.003


def _votes(squared_distances: AnyArray, inverse_width: AnyArray, labels: AnyArray, classes: int) -> AnyArray:
    """log(floor + each class's share of the neighbours), which are weighted by exp(-d^2 / width)."""
    nearness = squared_distances * -inverse_width
    nearness = flushed_exp(nearness - largest(nearness))
    votes = (nearness @ labels).reshape(-1, labels.shape[1] // classes, classes)
    shares = votes / (votes.sum(axis=-1, keepdims=True) + 1e-30)
    return namespace(shares).log(shares + _VOTE_FLOOR).reshape(-1, labels.shape[1])


@weights_record
class Neighbourhood:
    landmarks: Landmarks
    labels: Float[AnyArray, "landmarks columns"]  # One-hot, times the row's weight.
    inverse_vote_width: Float[AnyArray, ""]
    inverse_kernel_width: Float[AnyArray, ""]
    coefficients: Float[AnyArray, "_ _"]  # Of the regression of the one-hot label less the probabilities.

    def predictors(self, components: Components, classes: int) -> Predictors:
        distances = self.landmarks.squared_distances(components)
        return {
            "votes": _votes(distances, self.inverse_vote_width, self.labels, classes),
            "residual_ridge": kernel_ridge.kernel(distances, self.inverse_kernel_width) @ self.coefficients,
        }


def landmark_count(projection_size: int, columns: int) -> int:
    """As many as the budget allows, after the projection, the class Gaussians and the regression."""
    left = _MULTIPLICATIONS - projection_size - 2 * kernel_ridge.LANDMARKS * columns
    return min(_MAX_LANDMARKS, max(2 * kernel_ridge.LANDMARKS, left // (COMPONENTS + columns) // 256 * 256))


def fit_neighbourhood(
    sets: Sequence[np.ndarray],
    hot: np.ndarray,
    probabilities: AnyArray,
    weights: np.ndarray,
    blocks: np.ndarray,
    count: int,
) -> tuple[Neighbourhood, list[Predictors]]:
    """`sets` are the components of the clean rows, in random order, and then of each perturbed copy of them.

    Also returns the predictors of each set, with the labels of each row's own block left out.
    """
    landmarks, classes = as_landmarks(sets[0][:count, :COMPONENTS]), probabilities.shape[-1]
    size = len(landmarks.squared_lengths)
    labels = pad_rows(hot[:count] * weights[:count, None], size)
    distances = landmarks.distances_to_others(sets[0][:512], blocks[:512], blocks[:count])
    tenth_neighbour = kernel_ridge.typical_distance(np.partition(distances, 9, axis=1)[:, 9])
    inverse_vote_width = float32(1 / (_VOTE_WIDTH * tenth_neighbour))

    def votes(components: np.ndarray) -> np.ndarray:
        parts = chunk_slices(len(blocks), size)
        apart = (landmarks.distances_to_others(components[part], blocks[part], blocks[:count]) for part in parts)
        return np.concatenate([_votes(one, inverse_vote_width, labels, classes) for one in apart])

    inverse_kernel_width = kernel_ridge.fit_inverse_width(distances)
    centres = as_landmarks(sets[0][: kernel_ridge.LANDMARKS, :COMPONENTS])
    kernels = [np.asarray(kernel_ridge.kernel(centres.squared_distances(one), inverse_kernel_width)) for one in sets]
    residuals = hot - np.reshape(probabilities, hot.shape)
    coefficients, regressions = kernel_ridge.fit_ridge(kernels, residuals, weights, blocks)
    predictors: list[Predictors] = [
        {"votes": votes(components), "residual_ridge": regression}
        for components, regression in zip(sets, regressions, strict=True)
    ]
    return Neighbourhood(landmarks, labels, inverse_vote_width, inverse_kernel_width, coefficients), predictors
