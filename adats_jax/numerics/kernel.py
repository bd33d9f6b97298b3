"""A Gaussian kernel about a bounded number of centres (Nystrom), as the basis of a regression."""

import numpy as np

from adats_jax.numerics.landmarks import Landmarks
from adats_jax.runtime.records import AnyArray, float64, namespace

_FARTHEST = 25.0  # exp(-25) is of no account, and products of smaller numbers would be slow denormal ones.
_JITTER = 1e-2  # Keeps the penalty positive definite when centres nearly coincide.


def kernel(squared_distances: AnyArray, inverse_width: AnyArray) -> AnyArray:
    """exp(-d^2 / width)."""
    xp = namespace(squared_distances)
    return xp.exp(xp.clip(squared_distances * -inverse_width, -_FARTHEST, 0))


def typical_distance(squared_distances: np.ndarray) -> float:
    """The median, less equal points and those that are out of reach."""
    apart = squared_distances[(squared_distances > 1e-6) & (squared_distances < 1e9)]
    return float(np.median(apart)) if len(apart) else 1.0


def kernel_penalty(centres: np.ndarray, inverse_width: AnyArray) -> np.ndarray:
    """The matrix K for which x' K x is the squared norm of the function with coefficients x."""
    points = float64(centres)
    among = Landmarks(points.T, np.square(points).sum(axis=1)).squared_distances(points)
    return np.asarray(kernel(among, inverse_width)) + _JITTER * np.eye(len(points))
