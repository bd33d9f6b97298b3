"""One Newton step of a penalised regression for each column, on all rows and without each fold."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from adats_jax.runtime.records import float32, float64


class Step(NamedTuple):
    """Coefficients, shaped (basis, columns)."""

    whole: np.ndarray
    by_fold: list[np.ndarray]  # Each fitted without that fold.

    def out_of_fold(self, basis: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Each row's prediction, from the coefficients that left out its fold."""
        predictions = np.empty((len(basis), self.whole.shape[1]), np.float32)
        for fold, coefficients in enumerate(self.by_fold):
            predictions[folds == fold] = basis[folds == fold] @ coefficients
        return predictions


def _solve(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    # The sums were taken in float32, whose rounding must not make the Hessian indefinite.
    hessian[np.diag_indices_from(hessian)] += 5e-7 * np.trace(hessian)
    factor = linalg.cho_factor(hessian.T, overwrite_a=True, check_finite=False)
    return float32(linalg.cho_solve(factor, gradient, check_finite=False))


def newton_step(
    basis: np.ndarray, residuals: np.ndarray, curvatures: np.ndarray, penalty: np.ndarray, folds: np.ndarray
) -> Step:
    """Solves (B' C B + penalty) x = B' r, for the basis B, each column r of `residuals`, and the rows' curvatures C.

    Both `residuals` and `curvatures` include the rows' weights.
    """
    hessians, gradients = [], []
    for fold in range(folds.max() + 1):
        own = basis[folds == fold]
        gradients.append(own.T @ residuals[folds == fold])
        own *= np.sqrt(curvatures[folds == fold, None])
        hessians.append(own.T @ own)
    hessian = sum(hessians, float64(penalty))
    gradient = sum(gradients, np.zeros(gradients[0].shape))
    by_fold = [_solve(hessian - own, gradient - slope) for own, slope in zip(hessians, gradients, strict=True)]
    return Step(_solve(hessian, gradient), by_fold)
