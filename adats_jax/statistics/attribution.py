"""Saying what moved: which columns of a table, or the classifier's scores for features that are as they were."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adats_jax.numerics.projection import Projected
from adats_jax.runtime.chunks import chunk_slices
from adats_jax.runtime.records import Stored, float32, float64, weights_record
from adats_jax.statistics.column_views import FARTHEST, VIEWS, Columns, Gaps, moments
from adats_jax.statistics.covariate_shift import feature_measurements
from adats_jax.statistics.ordinary_periods import Timeline, Variation
from adats_jax.statistics.surrogate import Surrogate, fit_surrogate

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

    def change(self, values_of: Callable[[slice], np.ndarray], period: JudgedPeriod) -> Change:
        """`values_of` gives the measurements of some rows. Those of all rows of a wide table would fill the memory."""
        size = period.weights.sum(dtype=np.float64)
        gaps = np.zeros(len(self.means))
        mean_squares = np.zeros(len(self.means))
        for part in chunk_slices(len(period.weights), len(self.means)):
            centred = float64(values_of(part) - self.means)
            gaps += period.weights[part] @ centred / size
            mean_squares += period.weights[part] @ np.square(centred) / size
        # A value that is rare in one set of rows shows its variance only in the other.
        variances = np.maximum(self.variances, mean_squares - np.square(gaps)) + 1e-12
        # The shares are an estimate, which moved scores can mislead. So a mean must be off with them and without.
        gaps = np.minimum(np.abs(gaps), np.abs(gaps - period.share_changes @ self.class_effects))
        drift = self.variation.drift_of_each(gaps, variances * (1 / size + period.reference_variance), period.rows)
        effect = gaps / self.scales
        return Change(np.minimum(drift, np.square(effect / _LEAST_EFFECT)), effect)


def _scales(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    _, deviations = moments(values, weights)
    return float32(np.where(deviations < _ROUNDING, 1, deviations))


def _fit_mean_test(
    values: np.ndarray, scales: np.ndarray, classes: np.ndarray, weights: np.ndarray, timeline: Timeline
) -> MeanTest:
    """`classes` has a column for each class or label, which is 1 in its rows."""
    means, deviations = moments(values, weights)
    centred = values - means
    memberships = classes - weights @ classes / weights.sum()
    if (classes.sum(axis=1) <= 1).all():  # Classes that exclude each other need no regression.
        effects = (classes.T * weights) @ centred / (weights @ classes + 1)[:, None]
    else:
        precision = (memberships.T * weights) @ memberships + np.eye(classes.shape[1])
        effects = np.linalg.solve(precision, (memberships.T * weights) @ centred)
    return MeanTest(float32(means), float32(deviations**2), scales, float32(effects), timeline.variation(values))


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
        self, features: np.ndarray, projected: Projected, scores: np.ndarray, period: JudgedPeriod, gaps: Gaps | None
    ) -> Attributed:
        of_scores = self.score_test.change(
            lambda part: scores[part] - self.surrogate(projected.components[part]), period
        )
        score_drift = float(of_scores.drift.max())
        columns = self.columns
        if columns is None:
            measurements = feature_measurements(*projected)
            of_components = self.feature_test.change(lambda part: measurements[part], period)
            return Attributed(None, float(of_components.drift.max()), score_drift)
        gaps = gaps or Gaps(*np.zeros((2, *features.shape), bool))
        with_new_gaps = np.where(gaps.new, np.nan, features)
        of_views = self.feature_test.change(lambda part: columns.views(with_new_gaps[part]), period)
        stuck = columns.stuck_drift(features, ~gaps.everywhere, period.weights)
        # Each column is judged by its worst view. One that is stuck has changed as much as any can.
        drift = np.vstack([of_views.drift.reshape(VIEWS, -1), stuck])
        effect = np.vstack([of_views.effect.reshape(VIEWS, -1), np.full(len(stuck), FARTHEST)])
        of_columns = Change(drift.max(axis=0), np.where(drift > 1, effect, 0).max(axis=0))
        return Attributed(of_columns, float(drift.max()), score_drift)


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
    values = feature_measurements(*projected) if columns is None else columns.views(features)
    return Attribution(
        feature_test=_fit_mean_test(values, _scales(values, weights), classes, weights, timeline),
        score_test=_fit_mean_test(residuals, _scales(scores, weights), classes, weights, timeline),
        surrogate=surrogate,
        columns=columns,
    )
