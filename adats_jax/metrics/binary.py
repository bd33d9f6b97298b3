"""Scores of a binary task. They are about the probability of class 1, where the others are about the confidence."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from adats_jax.limits import DEFAULT_BINS
from adats_jax.metrics import ranking
from adats_jax.metrics.bins import equal_count_bins
from adats_jax.metrics.logistic import logistic_slope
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

BinaryProbabilities = Float[Array, "rows 2"] | PerRow


class PositiveRows(NamedTuple):
    """Each score is NaN if the rows leave it undefined."""

    probability: PerRow
    log_odds: PerRow  # Unlike the probability, they keep rows near 1 apart.
    is_positive: Flags

    @classmethod
    def of(cls, probabilities: BinaryProbabilities, labels: Labels) -> "PositiveRows":
        values = at_least_float32(probabilities).reshape(len(labels), -1)
        if values.shape[1] > 2:
            raise ValueError(f"this score is for two classes, and the probabilities have {values.shape[1]} columns")
        yes, no = values[:, -1], values[:, 0] if values.shape[1] == 2 else 1 - values[:, 0]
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
    """The rate of class 1 over its mean probability.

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
    """The b of the logistic regression sigmoid(a + b log(p / (1 - p))) of the label. Rows at 0 or 1 are left out.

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
        >>> said, labels = jnp.repeat(jnp.array([0.1, 0.9]), 4), jnp.array([0, 0, 0, 1, 0, 1, 1, 1])
        >>> round(float(calibration_slope(said, labels)), 3)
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
    """sum_b (rows_b / rows) |probability_b - rate_b| of class 1, over bins b of equal count. Ties share a bin.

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
