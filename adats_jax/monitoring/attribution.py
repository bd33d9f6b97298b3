"""Saying what moved: which columns of a table, or the classifier's scores for features that are as they were."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adats_jax.monitoring.covariate_shift import feature_measurements
from adats_jax.monitoring.ordinary import Timeline, Variation
from adats_jax.monitoring.surrogate import Surrogate, fit_surrogate
from adats_jax.numerics.projection import Projected
from adats_jax.runtime.chunks import chunk_slices
from adats_jax.runtime.records import Stored, float32, float64, weights_record

VIEWS = 3  # Of each column of a table: its level, its spread and its magnitude.
_FARTHEST = 10.0  # In standard deviations. It keeps one wild value from deciding a mean.
_SMALL = 0.01  # Of a column's mean magnitude. It is added before taking logs.
_UNIT_OF_A_CONSTANT = 0.1  # Of its value. Storing that in bfloat16 changes it by up to 0.4%.
_ROUNDING = 1e-4  # A smaller standard deviation is that of a constant.
_LEAST_EFFECT = 0.1  # In standard deviations of a row. However sure, a smaller change is not worth an alarm.


class Change(NamedTuple):
    """How far each of some means has moved."""

    drift: np.ndarray  # Above 1 is more than ordinary.
    effect: np.ndarray  # In standard deviations of a row.


class JudgedPeriod(NamedTuple):
    """What the tests need to know of a batch, beside its measurements."""

    weights: np.ndarray  # They add up to its effective size.
    rows: int  # Its length, before any sampling.
    share_changes: np.ndarray  # Each class's estimated share, less its share in calibration.
    reference_variance: float  # What the reference's own noise adds to the variance of a standardised mean.


@weights_record
class MeanTest:
    """A test of the mean of each of some measurements. Other class shares move means too, and do not count."""

    means: Float[Stored, " _"]
    variances: Float[Stored, " _"]
    scales: Float[Stored, " _"]  # What the size of a change is measured in.
    class_effects: Float[Stored, "classes _"]  # How the means follow the class shares.
    variation: Variation = Variation()

    def change(self, values: np.ndarray, period: JudgedPeriod) -> Change:
        weights = float64(period.weights)
        size = weights.sum()
        means = weights @ values / size
        gaps = means - self.means
        # The shares are an estimate, which moved scores can mislead. So a mean must be off with them and without.
        gaps = np.minimum(np.abs(gaps), np.abs(gaps - period.share_changes @ self.class_effects))
        # A value that is rare in one set of rows shows its variance only in the other.
        variances = np.maximum(self.variances, weights @ np.square(values - means) / size) + 1e-12
        drift = self.variation.drift_of_each(gaps, variances * (1 / size + period.reference_variance), period.rows)
        effect = gaps / self.scales
        return Change(np.minimum(drift, np.square(effect / _LEAST_EFFECT)), effect)


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and standard deviation of each column."""
    shares = float64(weights) / weights.sum(dtype=np.float64)
    means = shares @ values
    return means, np.sqrt(shares @ np.square(values - means))


def _scales(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    _, deviations = _moments(values, weights)
    return float32(np.where(deviations < _ROUNDING, 1, deviations))


def _fit_mean_test(
    values: np.ndarray, scales: np.ndarray, classes: np.ndarray, weights: np.ndarray, timeline: Timeline
) -> MeanTest:
    """`classes` has a column for each class or label, which is 1 in its rows."""
    means, deviations = _moments(values, weights)
    centred = values - means
    memberships = classes - weights @ classes / weights.sum()
    if (classes.sum(axis=1) <= 1).all():  # Classes that exclude each other need no regression.
        effects = (classes.T * weights) @ centred / (weights @ classes + 1)[:, None]
    else:
        precision = (memberships.T * weights) @ memberships + np.eye(classes.shape[1])
        effects = np.linalg.solve(precision, (memberships.T * weights) @ centred)
    return MeanTest(float32(means), float32(deviations**2), scales, float32(effects), timeline.variation(values))


@weights_record
class Columns:
    """The usual level, spread and magnitude of a table's columns."""

    means: Float[Stored, " width"]
    deviations: Float[Stored, " width"]
    magnitudes: Float[Stored, " width"]

    @classmethod
    def of(cls, features: np.ndarray, weights: np.ndarray) -> "Columns":
        means, deviations = _moments(features, weights)
        magnitudes, _ = _moments(np.abs(features), weights)
        is_constant = deviations <= 1e-6 * np.abs(means) + 1e-30
        deviations = np.where(is_constant, _UNIT_OF_A_CONSTANT * np.abs(means) + 1e-6, deviations)
        return cls(float32(means), float32(deviations), float32(magnitudes + 1e-6))

    def views(self, features: np.ndarray) -> np.ndarray:
        """All the columns' levels, then their spreads, then their magnitudes.

        The spread shows a column that is stuck, and the magnitude one in smaller units. A NaN counts as far off.
        """
        levels = ((features - self.means) / self.deviations).clip(-_FARTHEST, _FARTHEST)
        magnitudes = np.log(np.abs(features) / self.magnitudes + _SMALL).clip(max=_FARTHEST)
        return np.nan_to_num(np.concatenate([levels, np.abs(levels), magnitudes], axis=1), nan=_FARTHEST)


class Attributed(NamedTuple):
    columns: Change | None  # For each column of a table, its worst view.
    feature_drift: float  # The most that any column or component has moved.
    score_drift: float  # How far the scores are from those that the features predict.


@weights_record
class Attribution:
    """Tests of the features alone, and of the scores given the features."""

    feature_test: MeanTest
    score_test: MeanTest
    surrogate: Surrogate
    columns: Columns | None = None  # An embedding has none, and its components are tested instead.

    def __call__(
        self, features: np.ndarray, projected: Projected, scores: np.ndarray, period: JudgedPeriod
    ) -> Attributed:
        """`features` are NaN where a value is missing that never was in calibration."""
        of_scores = self.score_test.change(scores - self.surrogate(projected.components), period)
        drift, effect = self.feature_test.change(_feature_values(self.columns, features, projected), period)
        of_columns = None
        if self.columns is not None:
            effect = np.where(drift > 1, effect, 0)
            of_columns = Change(drift.reshape(VIEWS, -1).max(axis=0), effect.reshape(VIEWS, -1).max(axis=0))
        return Attributed(of_columns, float(drift.max()), float(of_scores.drift.max()))


def _feature_values(columns: Columns | None, features: np.ndarray, projected: Projected) -> np.ndarray:
    if columns is None:
        return feature_measurements(*projected)
    return np.concatenate([columns.views(features[part]) for part in chunk_slices(*features.shape)])


def fit_attribution(
    features: np.ndarray,
    projected: Projected,
    scores: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    timeline: Timeline,
    is_table: bool,
    rng: np.random.Generator,
) -> Attribution:
    """All the arrays have a row for each of the timeline's. For privacy, every stored mean takes the `weights`."""
    columns = Columns.of(features, weights) if is_table else None
    surrogate, residuals = fit_surrogate(projected.components, scores, rng)
    values = _feature_values(columns, features, projected)
    return Attribution(
        feature_test=_fit_mean_test(values, _scales(values, weights), classes, weights, timeline),
        score_test=_fit_mean_test(residuals, _scales(scores, weights), classes, weights, timeline),
        surrogate=surrogate,
        columns=columns,
    )
