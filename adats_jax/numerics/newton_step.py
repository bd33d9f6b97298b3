"""One Newton step of a penalised regression for each column, on all rows and without each fold."""

from typing import NamedTuple

import numpy as np
import scipy  # It loads a submodule on first use, which spares programs that only predict.

# A Hessian skips the flattest rows, up to this share of the total curvature. A good classifier is sure of most rows,
# so that skips most of them.
_IGNORED_CURVATURE = 0.01


class Step(NamedTuple):
    """Coefficients, shaped (basis, columns)."""

    whole: np.ndarray  # Fitted on all rows.
    by_fold: list[np.ndarray]  # Each fitted without that fold.

    def out_of_fold(self, basis: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Each row's prediction, from the coefficients that left out its fold."""
        predictions = np.empty((len(basis), self.whole.shape[1]), np.float32)
        for fold, coefficients in enumerate(self.by_fold):
            predictions[folds == fold] = basis[folds == fold] @ coefficients
        return predictions


def _hessian(basis: np.ndarray, curvatures: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The upper triangle of B' C B, over those of the `rows` that matter to it."""
    rising = rows[np.argsort(curvatures[rows])]
    totals = np.cumsum(curvatures[rising], dtype=np.float64)
    curved = rising[totals >= _IGNORED_CURVATURE * totals[-1:]]
    if not len(curved):
        return np.zeros((basis.shape[1],) * 2, basis.dtype, order="F")
    # NumPy has a BLAS of its own, whose threads would contend with those of SciPy's solves.
    syrk = scipy.linalg.get_blas_funcs("syrk", [basis])
    return syrk(1.0, (basis[curved] * np.sqrt(curvatures[curved, None])).T)


def _solve(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    hessian[np.diag_indices_from(hessian)] += 5e-7 * np.trace(hessian)  # Or rounding might make it indefinite.
    factor = scipy.linalg.cho_factor(hessian, overwrite_a=True, check_finite=False)
    return scipy.linalg.cho_solve(factor, gradient, check_finite=False)


def newton_step(
    basis: np.ndarray, residuals: np.ndarray, curvatures: np.ndarray, penalty: np.ndarray, folds: np.ndarray
) -> Step:
    """Solves (B' C B + penalty) x = B' r, for the basis B, each column r of `residuals`, and the rows' curvatures C.

    `curvatures` may have fewer columns, each of which then serves as many successive residuals, with one solve.
    Both arrays include the rows' weights. The solves have the precision of `basis`.
    """
    members = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
    gradients = np.stack([basis[rows].T @ residuals[rows] for rows in members])
    parts = []
    for curvature, own in zip(curvatures.T, np.split(gradients, curvatures.shape[1], axis=-1), strict=True):
        hessians = [_hessian(basis, curvature, rows) for rows in members]
        whole = sum(hessians, np.asfortranarray(penalty, basis.dtype))
        gradient = own.sum(axis=0)
        by_fold = [_solve(whole - hessian, gradient - slope) for hessian, slope in zip(hessians, own, strict=True)]
        parts.append([_solve(whole, gradient), *by_fold])
    of_all, *of_folds = np.concatenate(parts, axis=-1, dtype=np.float32)
    return Step(of_all, of_folds)
