"""How well a score tells one kind of row from the other. A higher score should mean a positive row."""

from typing import NamedTuple

import jax.numpy as jnp

from adats_jax.metrics.sums import Flags, PerRow, Scalar, Weights, ratio, running_total, weighted_mean

_ROUNDING = 1e-6  # The error that float32 may leave in a recall.


class ThresholdCurve(NamedTuple):
    """The ROC and precision-recall curves. Entry i is for a threshold at the i-th highest score, ties included."""

    threshold: PerRow
    recall: PerRow
    precision: PerRow
    false_positive_rate: PerRow
    false_positive_rate_before: PerRow  # For a threshold just above this score.
    positive_weights: Weights  # The row's weight if it is positive, and otherwise 0.


def threshold_curve(scores: PerRow, is_positive: Flags, weights: Weights) -> ThresholdCurve:
    order = jnp.argsort(-scores)  # Sorted apart from the weights, so that a `vmap` over those sorts once.
    keys = -scores[order]
    is_positive = is_positive[order]
    weights = weights[order]
    hits = running_total(weights * is_positive)
    false_alarms = running_total(weights * ~is_positive)
    tie_start = jnp.searchsorted(keys, keys, side="left")
    tie_end = jnp.searchsorted(keys, keys, side="right")
    false_rates = ratio(false_alarms, false_alarms[-1])
    return ThresholdCurve(
        threshold=-keys,
        recall=ratio(hits, hits[-1])[tie_end],
        precision=ratio(hits, hits + false_alarms)[tie_end],
        false_positive_rate=false_rates[tie_end],
        false_positive_rate_before=false_rates[tie_start],
        positive_weights=weights * is_positive,
    )


def auroc(scores: PerRow, is_positive: Flags, weights: Weights) -> Scalar:
    """The chance that a positive row scores above a negative one. A tie counts as half."""
    curve = threshold_curve(scores, is_positive, weights)
    return weighted_mean(1 - (curve.false_positive_rate + curve.false_positive_rate_before) / 2, curve.positive_weights)


def average_precision(scores: PerRow, is_positive: Flags, weights: Weights) -> Scalar:
    curve = threshold_curve(scores, is_positive, weights)
    return weighted_mean(curve.precision, curve.positive_weights)


def false_positive_rate(scores: PerRow, is_positive: Flags, weights: Weights, recall: float) -> Scalar:
    """The share of negative rows that are flagged, at the highest threshold that reaches this `recall`."""
    curve = threshold_curve(scores, is_positive, weights)
    return jnp.where(curve.recall >= recall - _ROUNDING, curve.false_positive_rate, 1).min()
