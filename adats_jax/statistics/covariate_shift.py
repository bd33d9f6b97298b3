"""Tests for covariate shift, which tell moved inputs from moved class shares.

If only the shares moved, a row's expected measurements are those of the classes, mixed by its posterior. So the
residual from that mix has a mean of 0, whatever the shares. Moved inputs move that mean.

`weights` are those of the rows, and add up to their effective size.
"""

import numpy as np
from jaxtyping import Float

from adats_jax.numerics.softmax import Logits, PerRow, Probabilities, tempered_softmax
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, namespace, weights_record
from adats_jax.statistics.effective_size import errors_for_95_percent, standard_error
from adats_jax.statistics.ordinary_periods import Variation

MEASURED_COLUMNS = 62  # With two summaries, 64 measurements: few enough to whiten on a thousand rows.
LOG_RANGE = 20.0  # Beyond this, a few far-off classes would decide a mean of log-probabilities or log-odds.
# In standard deviations. A row with no category, say, lies thousands away, where no calibration row varied at all, and
# would outweigh its whole batch. The rarest category that a fit keeps lies just within this.
_FARTHEST = 60.0
# These three were set on the development batches of docs/results.md.
_MARGIN = 1.3  # On the sampling variance: measurements are not Gaussian, and estimated shares add some noise.
# Features count as broken if their correlation with the logits falls below this share of what it was in calibration.
# Corrupted images keep more than this.
_BROKEN_CORRELATION = 0.18
_LEAST_LOST_CORRELATION = 0.05  # The fall must also exceed three margins of error (at 95%) by this much.


def probabilities_and_entropy(temperature: NumpyOrJax, logits: Logits) -> tuple[Probabilities, PerRow]:
    probabilities = tempered_softmax(temperature, logits)
    return probabilities, -(probabilities * namespace(logits).log(probabilities + 1e-30)).sum(axis=1)


def logit_measurements(probabilities: np.ndarray, entropy: np.ndarray, columns: NumpyOrJax) -> np.ndarray:
    """What is tested of the logits: the log-probabilities of some classes, the entropy and the confidence."""
    logs = np.maximum(np.log(probabilities[:, np.asarray(columns, int)] + 1e-30), -LOG_RANGE)
    return np.column_stack([logs, entropy, probabilities.max(axis=1)])


def feature_measurements(components: np.ndarray, log_length: np.ndarray) -> np.ndarray:
    """What is tested of the features: their leading principal components, and the log of their length.

    Added noise leaves the mean of the components where it was, but shows in the length.
    """
    return np.column_stack([components[:, :MEASURED_COLUMNS], log_length])


def _centred(values: NumpyOrJax, weights: np.ndarray) -> tuple[NumpyOrJax, float]:
    """The values less their mean, and their variance summed over columns."""
    centred = values - np.average(values, axis=0, weights=weights)
    return centred, float(np.average(np.square(centred).sum(axis=1), weights=weights))


def _correlation_terms(measured: NumpyOrJax, expected: NumpyOrJax, weights: np.ndarray) -> np.ndarray:
    """Each row's term in the correlation between the measurements and those that the logits predict.

    The weighted mean of the terms is that correlation.
    """
    first, first_variance = _centred(measured, weights)
    second, second_variance = _centred(expected, weights)
    return np.asarray((first * second).sum(axis=1) / np.sqrt(first_variance * second_variance + 1e-20))


@weights_record
class ResidualTest:
    """A chi-squared test that the mean residual is still what it was in calibration.

    After `whitening`, the calibration rows' residuals have mean `offset` and unit covariance.
    """

    whitening: Float[Stored, "_ _"]
    class_means: Float[Stored, "classes _"]
    offset: Float[Stored, " _"]
    degrees: Float[Stored, ""]
    correlation: Float[Stored, ""]

    def residuals(self, measurements: np.ndarray, posterior: np.ndarray) -> np.ndarray:
        residuals = np.asarray(measurements @ self.whitening - posterior @ self.class_means - self.offset)
        return residuals.clip(-_FARTHEST, _FARTHEST)

    def distance(self, measurements: np.ndarray, posterior: np.ndarray, weights: np.ndarray) -> float:
        """An effect size: the length of the mean residual, over the typical length of one row's residual.

        Unlike `drift`, it does not grow with the number of rows.
        """
        mean = np.average(self.residuals(measurements, posterior), axis=0, weights=weights)
        return float(np.sqrt(np.square(mean).sum() / self.degrees))

    def drift(
        self, residuals: np.ndarray, variation: Variation, weights: np.ndarray, reference_variance: float, rows: int
    ) -> float:
        """The test statistic, divided by its limit, so that above 1 is more than ordinary.

        `reference_variance` is the variance of each entry of `offset`, and `rows` the length of the period.
        """
        degrees = float(self.degrees)
        mean = np.average(residuals, axis=0, weights=weights)
        row_variance = max(_centred(residuals, weights)[1], degrees / 2)
        noise = row_variance / weights.sum() + degrees * reference_variance
        return variation.drift_of_all(mean, _MARGIN * noise, degrees, rows)

    def has_lost_correlation(
        self, measurements: np.ndarray, posterior: np.ndarray, weights: np.ndarray, units: np.ndarray
    ) -> bool:
        """Whether the measurements have stopped agreeing with what the logits predict for them.

        Corruption harms features and logits together. Another encoder, or shuffled rows, pulls them apart.
        """
        expected = posterior @ self.class_means
        terms = _correlation_terms(expected + self.residuals(measurements, posterior), expected, weights)
        now = np.average(terms, weights=weights)
        before = float(self.correlation)
        margin_of_error = standard_error(terms, weights, units) * errors_for_95_percent(weights, units)
        is_clear_fall = before - now > 3 * margin_of_error + _LEAST_LOST_CORRELATION
        return bool(now < _BROKEN_CORRELATION * before and is_clear_fall)


def fit_residual_test(
    measurements: np.ndarray, posterior: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> ResidualTest:
    """Fit the test from each class's mean measurements.

    A class with no rows gets the mean of all rows. A row whose label is -1 counts towards no class.
    """
    middle = np.average(measurements, axis=0, weights=weights)
    means = np.tile(float32(middle), (posterior.shape[1], 1))
    known = labels >= 0
    seen, places = np.unique(labels[known], return_inverse=True)
    totals = np.zeros((len(seen), len(middle)))
    np.add.at(totals, places, ((measurements - middle) * weights[:, None])[known])
    means[seen] += totals / (np.bincount(places, weights[known])[:, None] + 1e-3 * weights.mean())
    return residual_test_about(means, measurements, posterior, weights)


def residual_test_about(
    means: np.ndarray, measurements: np.ndarray, posterior: np.ndarray, weights: np.ndarray
) -> ResidualTest:
    """Fit the test, given `means`: what each class adds to a row's expected measurements."""
    residuals = measurements - posterior @ means
    offset = np.average(residuals, axis=0, weights=weights)
    spreads = np.sqrt(np.average(np.square(residuals - offset), axis=0, weights=weights))
    spreads = np.maximum(spreads, 1e-3 * np.abs(measurements).mean(axis=0) + 1e-6)
    standard = (residuals - offset) / spreads
    variances, axes = np.linalg.eigh((standard.T * weights) @ standard / weights.sum())
    # Few rows understate the smallest variances, and whitening would then blow up plain noise.
    shrunk = np.maximum(variances, 0) + 0.01 + len(variances) / weights.sum()
    whitening = float32(axes / np.sqrt(shrunk) / spreads[:, None])
    degrees = max(1.0, (variances / shrunk).sum())
    class_means = means @ whitening
    terms = _correlation_terms(measurements @ whitening, posterior @ class_means, weights)
    return ResidualTest(
        whitening=whitening,
        class_means=class_means,
        offset=float32(offset @ whitening),
        degrees=float32(degrees),
        correlation=float32(np.average(terms, weights=weights)),
    )
