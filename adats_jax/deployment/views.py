"""Telling moved inputs from moved class shares.

If only the shares moved, a row's expected measurements are those of the classes, mixed by its posterior. So the
residual from that mix has a mean of 0, whatever the shares. Moved inputs move that mean.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.runtime.records import Numbers, single, weights_record

COMPONENTS = 62
_LOWEST_LOG = -20.0
_FALSE_ALARMS = 1e-3
_MARGIN = 1.3  # Measurements are not Gaussian, and estimated shares add some noise.


def entropy(probabilities: np.ndarray) -> np.ndarray:
    return -(probabilities * np.log(probabilities + 1e-30)).sum(axis=1)


def logit_measurements(probabilities: np.ndarray, columns: Any) -> np.ndarray:
    logs = np.maximum(np.log(probabilities[:, np.asarray(columns, int)] + 1e-30), _LOWEST_LOG)
    return np.column_stack([logs, entropy(probabilities), probabilities.max(axis=1)])


def feature_measurements(components: np.ndarray, log_length: np.ndarray) -> np.ndarray:
    """The length shows noise, which leaves the mean of the components where it was."""
    return np.column_stack([components[:, :COMPONENTS], log_length])


def chance_limit(degrees: float) -> float:
    """What a mean of this many squared standard normals seldom exceeds."""
    from scipy.special import chdtri

    return float(chdtri(degrees, _FALSE_ALARMS) / degrees)


def _agreement(measured: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """The correlation between rows' measurements and those that their logits lead one to expect, and its error."""
    measured, expected = (values - values.mean(axis=0) for values in (measured, expected))
    products = (measured * expected).sum(axis=1) / np.sqrt(
        measured.var(axis=0).sum() * expected.var(axis=0).sum() + 1e-20
    )
    return float(products.mean()), float(products.std() / np.sqrt(len(products)))


@weights_record
class View:
    """After `whitening`, the calibration rows' residuals have mean `offset` and unit covariance."""

    whitening: Float[Numbers, "_ _"]
    class_means: Float[Numbers, "classes _"]
    offset: Float[Numbers, " _"]
    degrees: Float[Numbers, ""]
    agreement: Float[Numbers, ""]

    def drift(self, measurements: np.ndarray, posterior: np.ndarray, rows: float, reference_noise: float) -> float:
        """The squared mean residual, as a multiple of what chance seldom exceeds."""
        residuals = measurements @ self.whitening - posterior @ self.class_means - self.offset
        noise = max(residuals.var(axis=0).sum(), self.degrees / 2) / rows + self.degrees * reference_noise
        return float(np.square(residuals.mean(axis=0)).sum() / noise / (_MARGIN * chance_limit(float(self.degrees))))

    def has_parted_from_logits(self, measurements: np.ndarray, posterior: np.ndarray) -> bool:
        """Corruption harms features and logits together. Another encoder, or shuffled rows, pulls them apart."""
        agreement, error = _agreement(measurements @ self.whitening, posterior @ self.class_means)
        return bool(agreement < 0.18 * self.agreement and self.agreement - agreement > 6 * error + 0.05)


def fit_view(measurements: np.ndarray, posterior: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> View:
    middle = np.average(measurements, axis=0, weights=weights)
    totals = np.zeros((posterior.shape[1], measurements.shape[1]))
    np.add.at(totals, labels, (measurements - middle) * weights[:, None])
    means = single(middle + totals / (np.bincount(labels, weights, len(totals))[:, None] + 1e-3))
    residuals = measurements - posterior @ means
    offset = np.average(residuals, axis=0, weights=weights)
    units = np.sqrt(np.average(np.square(residuals - offset), axis=0, weights=weights))
    units = np.maximum(units, 1e-3 * np.abs(measurements).mean(axis=0) + 1e-6)
    standard = (residuals - offset) / units
    variances, axes = np.linalg.eigh((standard.T * weights) @ standard / weights.sum())
    # Few rows understate the smallest variances, and whitening would then blow up plain noise.
    shrunk = np.maximum(variances, 0) + 0.01 + len(variances) / len(labels)
    whitening = single(axes / np.sqrt(shrunk) / units[:, None])
    degrees, class_means = max(1.0, (variances / shrunk).sum()), means @ whitening
    agreement, _ = _agreement(measurements @ whitening, posterior @ class_means)
    return View(whitening, class_means, single(offset @ whitening), single(degrees), single(agreement))
