"""Class Gaussians with one shared covariance, over the components of the features."""

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.stack import Predictors
from adats_jax.numerics.projection import Components, length
from adats_jax.numerics.softmax import one_hot
from adats_jax.runtime.chunks import row_slices
from adats_jax.runtime.records import Stored, float32, weights_record

_ROWS_AT_ONCE = 4096  # Bounds the memory of the one-hot labels.
_MIN_SHRINKAGE = 0.1  # Towards a spherical covariance, so that whitening cannot blow up a direction of no variance.
_ROWS_AT_THE_ORIGIN = 0.5  # A prior: it shrinks the mean of a rare class, and gives one to a class with no rows.


@weights_record
class Gaussians:
    """After whitening, each class is a unit Gaussian around its mean."""

    whitening: Float[Stored, "components components"]
    means: Float[Stored, "components columns"]

    def predictors(self, components: Components) -> Predictors:
        """With z whitened: likelihood_k = z . m_k - |m_k|^2 / 2, and alignment_k = cos(z, m_k)."""
        whitened = components @ self.whitening
        overlap = whitened @ self.means
        sizes = length(self.means.T)[:, 0]
        likelihood = overlap - 0.5 * sizes * sizes
        alignment = overlap / (length(whitened) * (sizes + 1e-3))
        return {"likelihood": likelihood, "alignment": alignment}


def _sums(components: np.ndarray, labels: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
    """The sufficient statistics of the Gaussians, in one matrix. Those of different folds simply add.

    They are the weighted products of (components, one-hot labels) with (components, 1).
    """
    width = components.shape[1]
    columns = labels.shape[1] * classes
    sums = np.zeros((width + columns, width + 1))
    for part in row_slices(len(labels), _ROWS_AT_ONCE):
        weighted = np.column_stack([components[part] * weights[part, None], weights[part]])
        hot = one_hot(labels[part], classes).reshape(-1, columns)
        sums += np.column_stack([components[part], hot]).T @ weighted
    return sums


def _from_sums(sums: np.ndarray, tasks: int) -> Gaussians:
    width = sums.shape[1] - 1
    scatter = sums[:width, :width]
    totals = sums[width:, :width]
    counts = sums[width:, width:]
    rows = max(counts.sum() / tasks, 1.0)
    means = totals / (counts + _ROWS_AT_THE_ORIGIN)
    covariance = (scatter - means.T @ totals / tasks) / rows
    shrinkage = max(_MIN_SHRINKAGE, width / (width + rows))
    spherical = (shrinkage * np.trace(covariance) / width + 1e-8) * np.eye(width)
    covariance = (1 - shrinkage) * covariance + spherical
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    return Gaussians(float32(whitening), float32((means @ whitening).T))


def fit_gaussians(
    components: np.ndarray, labels: np.ndarray, weights: np.ndarray, folds: np.ndarray, classes: int
) -> tuple[Gaussians, list[Gaussians]]:
    """The Gaussians of all rows, and for each fold those of the other folds. A label of -1 is of no class."""
    members = [folds == fold for fold in range(folds.max() + 1)]
    weights = weights * (labels >= 0).any(axis=1)
    sums = [_sums(components[rows], labels[rows], weights[rows], classes) for rows in members]
    whole = np.sum(sums, axis=0)
    tasks = labels.shape[1]
    return _from_sums(whole, tasks), [_from_sums(whole - own, tasks) for own in sums]
