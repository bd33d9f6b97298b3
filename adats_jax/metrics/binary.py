"""Scores of a binary task. They are about the probability of class 1, where the others are about the confidence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from adats_jax.limits import DEFAULT_BINS
from adats_jax.metrics import ranking
from adats_jax.metrics.bins import equal_count_bins
from adats_jax.metrics.sums import (
    Flags,
    Labels,
    PerRow,
    Scalar,
    Weights,
    at_least_float32,
    on_any_mesh,
    row_weights,
    weighted_mean,
)

_MAX_STEPS = 60  # Halved steps count too. Rows that overlap need about ten.
_TOLERANCE = 1e-4  # On a step, for a variable of unit variance. The error that it leaves is about its square.
_ROUNDING = 1e-5  # The relative error that float32 may leave in the loss.
BinaryProbabilities = Float[Array, "rows 2"] | PerRow


class _Search(NamedTuple):
    parameters: Array  # The intercept and the slope.
    step: Array
    loss: Scalar
    steps: Array


def _overlap(values: PerRow, outcomes: Flags, weights: Weights) -> Array:
    """Whether the values of the two outcomes overlap. If a threshold separates them, the best slope is infinite."""
    is_yes = outcomes & (weights > 0)
    is_no = ~outcomes & (weights > 0)
    yes_reaches_below = values.min(where=is_yes, initial=jnp.inf) < values.max(where=is_no, initial=-jnp.inf)
    no_reaches_below = values.min(where=is_no, initial=jnp.inf) < values.max(where=is_yes, initial=-jnp.inf)
    return yes_reaches_below & no_reaches_below


def logistic_slope(values: PerRow, outcomes: Flags, weights: Weights) -> Scalar:
    """The maximum-likelihood slope b of sigmoid(a + b * values), by Newton's method; NaN if there is none."""
    centred = values - weighted_mean(values, weights)
    spread = jnp.sqrt(weighted_mean(centred**2, weights))
    exists = _overlap(values, outcomes, weights)
    standard = centred / spread
    rate = weighted_mean(outcomes, weights)

    def advance(search: _Search) -> _Search:
        candidate = search.parameters - search.step
        log_odds = candidate[0] + candidate[1] * standard
        loss = weighted_mean(jax.nn.softplus(jnp.where(outcomes, -log_odds, log_odds)), weights)
        probability = jax.nn.sigmoid(log_odds)
        errors = probability - outcomes
        variances = probability * (1 - probability)
        # About the centre of the curvature, the Hessian is diagonal.
        curvature = weighted_mean(variances, weights)
        centre = weighted_mean(variances * standard, weights) / curvature
        offsets = standard - centre
        of_slope = weighted_mean(errors * offsets, weights) / weighted_mean(variances * offsets**2, weights)
        step = jnp.stack([weighted_mean(errors, weights) / curvature - of_slope * centre, of_slope])
        is_better = (loss <= search.loss * (1 + _ROUNDING)) & jnp.isfinite(step).all()
        forward = _Search(candidate, step, loss, search.steps + 1)
        halved = search._replace(step=search.step / 2, steps=search.steps + 1)
        return jax.tree.map(lambda better, worse: jnp.where(is_better, better, worse), forward, halved)

    def goes_on(search: _Search) -> Array:
        is_moving = (search.steps == 0) | (jnp.abs(search.step).max() > _TOLERANCE)
        return exists & (search.steps < _MAX_STEPS) & is_moving

    start = jnp.stack([jnp.log(rate / (1 - rate)), 0 * rate]).astype(standard.dtype)
    first = _Search(parameters=start, step=0 * start, loss=start[1] + jnp.inf, steps=jnp.array(0))
    found = jax.lax.while_loop(goes_on, advance, first)
    return jnp.where(exists, (found.parameters - found.step)[1] / spread, jnp.nan)


class PositiveRows(NamedTuple):
    """The rows of a binary task, as its scores read them. A score is NaN if the rows leave it undefined."""

    probability: PerRow
    log_odds: PerRow  # Unlike the probability, they keep rows near 1 apart.
    is_positive: Flags

    @classmethod
    def of(cls, probabilities: BinaryProbabilities, labels: Labels) -> "PositiveRows":
        values = at_least_float32(probabilities).reshape(len(labels), -1)
        if values.shape[1] > 2:
            raise ValueError(f"this score is for two classes, and the probabilities have {values.shape[1]} columns")
        yes = values[:, -1]
        no = values[:, 0] if values.shape[1] == 2 else 1 - values[:, 0]
        return cls(yes, jnp.log(yes) - jnp.log(no), jnp.asarray(labels) == 1)

    def _if_both_classes(self, score: Scalar, weights: Weights) -> Scalar:
        counts = weights > 0
        return jnp.where((counts & self.is_positive).any() & (counts & ~self.is_positive).any(), score, jnp.nan)

    def observed_to_expected(self, weights: Weights) -> Scalar:
        expected = weighted_mean(self.probability, weights)
        return jnp.where(expected > 0, weighted_mean(self.is_positive, weights) / expected, jnp.nan)

    def calibration_slope(self, weights: Weights) -> Scalar:
        is_finite = jnp.isfinite(self.log_odds)
        return logistic_slope(jnp.where(is_finite, self.log_odds, 0), self.is_positive, weights * is_finite)

    def positive_ece(self, weights: Weights, bins: int) -> Scalar:
        return equal_count_bins(self.probability, self.is_positive, weights, bins).expected_error()

    def auroc(self, weights: Weights) -> Scalar:
        return self._if_both_classes(ranking.auroc(self.log_odds, self.is_positive, weights), weights)

    def average_precision(self, weights: Weights) -> Scalar:
        return self._if_both_classes(ranking.average_precision(self.log_odds, self.is_positive, weights), weights)


@on_any_mesh
def observed_to_expected(
    probabilities: BinaryProbabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """The observed rate of class 1, divided by its mean predicted probability.

    Args:
        probabilities: `(rows, 2)`, or `(rows,)` for class 1.
        labels: `(rows,)` of 0 and 1.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; 1 is best, and below it the probabilities are too high. NaN if they are all 0.

    Examples:
        >>> float(observed_to_expected(jnp.full(4, 0.5), jnp.array([0, 0, 0, 1])))
        0.5
    """
    return PositiveRows.of(probabilities, labels).observed_to_expected(row_weights(labels, mask, weights))


@on_any_mesh
def calibration_slope(
    probabilities: BinaryProbabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """The slope b of a logistic regression of the label on the predicted log-odds: sigmoid(a + b log(p / (1 - p))).

    Rows with a probability of exactly 0 or 1 are left out.

    Args:
        probabilities: `(rows, 2)`, or `(rows,)` for class 1.
        labels: `(rows,)` of 0 and 1.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; 1 is best, and below it the probabilities are too extreme. NaN if a threshold parts the classes.

    References:
        Cox (1958), Two Further Applications of a Model for Binary Regression.

    Examples:
        >>> forecasts, labels = jnp.repeat(jnp.array([0.1, 0.9]), 4), jnp.array([0, 0, 0, 1, 0, 1, 1, 1])
        >>> round(float(calibration_slope(forecasts, labels)), 3)
        0.5
    """
    return PositiveRows.of(probabilities, labels).calibration_slope(row_weights(labels, mask, weights))


@on_any_mesh
def positive_ece(
    probabilities: BinaryProbabilities,
    labels: Labels,
    mask: Flags | None = None,
    bins: int = DEFAULT_BINS,
    *,
    weights: Weights | None = None,
) -> Scalar:
    """The calibration error of class 1's probability: sum_b (rows_b / rows) |probability_b - rate_b|.

    The bins b hold equal numbers of rows, except that tied rows share a bin.

    Args:
        probabilities: `(rows, 2)`, or `(rows,)` for class 1.
        labels: `(rows,)` of 0 and 1.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; lower is better.

    Examples:
        >>> round(float(positive_ece(jnp.array([0.25, 0.75]), jnp.array([0, 0]))), 3)
        0.5
    """
    return PositiveRows.of(probabilities, labels).positive_ece(row_weights(labels, mask, weights), bins)


@on_any_mesh
def auroc(
    probabilities: BinaryProbabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """The area under the ROC curve: the chance that a row of class 1 gets a higher probability than one of class 0.

    Args:
        probabilities: `(rows, 2)`, or `(rows,)` for class 1. A tie counts as half.
        labels: `(rows,)` of 0 and 1.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; higher is better, and 0.5 is chance. NaN unless both classes have rows.

    Examples:
        >>> float(auroc(jnp.array([0.1, 0.4, 0.35, 0.8]), jnp.array([0, 0, 1, 1])))
        0.75
    """
    return PositiveRows.of(probabilities, labels).auroc(row_weights(labels, mask, weights))


@on_any_mesh
def average_precision(
    probabilities: BinaryProbabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """The precision of a threshold at each row of class 1, averaged over those rows.

    Args:
        probabilities: `(rows, 2)`, or `(rows,)` for class 1.
        labels: `(rows,)` of 0 and 1.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; higher is better, and chance is the rate of class 1. NaN unless both classes have rows.

    Examples:
        >>> round(float(average_precision(jnp.array([0.1, 0.4, 0.35, 0.8]), jnp.array([0, 0, 1, 1]))), 3)
        0.833
    """
    return PositiveRows.of(probabilities, labels).average_precision(row_weights(labels, mask, weights))
