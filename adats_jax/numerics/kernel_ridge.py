"""Kernel ridge regression on a bounded number of landmarks (Nystrom), with exact leave-one-group-out results."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from adats_jax.numerics.softmax import flushed_exp
from adats_jax.runtime.records import AnyArray, float32

LANDMARKS = 1024  # The solve takes their number cubed, and this many take a few tenths of a second.
# These two were chosen out of fold on the calibration rows of the sets in docs/results.md.
_RIDGE = 0.2
_WIDTH = 0.5  # Of the median squared distance between rows.
_JITTER = 1e-3  # Keeps the landmarks' kernel matrix positive definite in float32 when some are equal.
_NEGLIGIBLE = 30.0  # Three factors of exp(-30) would be a denormal number.


def kernel(squared_distances: AnyArray, inverse_width: AnyArray) -> AnyArray:
    """exp(-d^2 / width) for the first landmarks. Tiny values become 0."""
    exponent = squared_distances[:, :LANDMARKS] * inverse_width
    return flushed_exp(-exponent) * (exponent < _NEGLIGIBLE)


def typical_distance(squared_distances: np.ndarray) -> float:
    apart = squared_distances[(squared_distances > 1e-6) & (squared_distances < 1e9)]
    return float(np.median(apart)) if len(apart) else 1.0


def fit_inverse_width(squared_distances: np.ndarray) -> np.ndarray:
    return float32(1 / (_WIDTH * typical_distance(squared_distances[:256, :LANDMARKS])))


def _own_influence(basis: np.ndarray, residuals: np.ndarray, queries: list[np.ndarray], members: np.ndarray) -> list:
    """What each group's rows add to their own predictions. `members` lists the rows of groups of one size."""
    rows, size = basis[members], members.shape[1]
    if size == 1:
        scaled = residuals[members] / (1 - np.square(rows).sum(axis=-1, keepdims=True))
        return [(query[members] * rows).sum(axis=-1, keepdims=True) * scaled for query in queries]
    if size > basis.shape[1]:  # The same by Woodbury's identity, with the smaller matrix.
        change = np.linalg.solve(np.eye(basis.shape[1]) - rows.mT @ rows, rows.mT @ residuals[members])
        return [query[members] @ change for query in queries]
    scaled = np.linalg.solve(np.eye(size) - rows @ rows.mT, residuals[members])
    return [query[members] @ rows.mT @ scaled for query in queries]


def fit_ridge(
    kernels: Sequence[np.ndarray], targets: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Fit on `kernels[0]`, whose first rows are the landmarks; the other kernels are of copies of its rows.

    Returns the coefficients, and for each kernel the predictions of the fits that leave out each row's group.
    """
    count = min(kernels[0].shape)
    fitted, root = kernels[0][:, :count], np.sqrt(weights)[:, None]
    among = float32(linalg.cholesky(fitted[:count] + _JITTER * np.eye(count), lower=True))
    whitened = linalg.solve_triangular(among, (fitted * root).T, lower=True, check_finite=False)
    inner = float32(linalg.cholesky(whitened @ whitened.T + _RIDGE * np.eye(count), lower=True))
    # In this basis the hat matrix is basis @ basis.T.
    basis = linalg.solve_triangular(inner, whitened, lower=True, check_finite=False).T
    factor, solution = among @ inner, basis.T @ (targets * root)
    copies = (linalg.solve_triangular(factor, copy[:, :count].T, lower=True).T for copy in kernels[1:])
    queries, residuals = (
        [np.ascontiguousarray(query) for query in (basis / root, *copies)],
        targets * root - basis @ solution,
    )
    predictions, basis = [query @ solution for query in queries], queries[0] * root
    sizes = np.bincount(groups)[groups]
    order = np.lexsort((groups, sizes))
    for size in np.unique(sizes):
        members = order[sizes[order] == size].reshape(-1, size)
        for prediction, own in zip(predictions, _own_influence(basis, residuals, queries, members), strict=True):
            prediction[members] -= own
    coefficients = np.zeros((kernels[0].shape[1], targets.shape[1]), np.float32)
    coefficients[:count] = linalg.solve_triangular(factor, solution, lower=True, trans="T")
    return coefficients, predictions
