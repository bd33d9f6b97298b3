"""Calibration errors of probabilities against labels."""

import jax
import jax.numpy as jnp

from adats_jax.limits import DEFAULT_BINS
from adats_jax.metrics.bins import (
    ReliabilityBins,
    class_gap_sums,
    confidence_gaps,
    equal_count_bins,
    equal_width_bins,
    mean_class_error,
    smoothed_error,
)
from adats_jax.metrics.proper_scores import top_label
from adats_jax.metrics.sums import (
    Flags,
    Labels,
    PerRow,
    Probabilities,
    Scalar,
    Weights,
    on_any_mesh,
    row_weights,
)


@on_any_mesh
def reliability_bins(
    probabilities: Probabilities,
    labels: Labels,
    mask: Flags | None = None,
    bins: int = DEFAULT_BINS,
    *,
    weights: Weights | None = None,
) -> ReliabilityBins:
    """The points of a top-label reliability diagram, in equal-width bins of confidence.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.
        weights: `(rows,)`; how much each row counts.

    Returns:
        The count, mean confidence and accuracy of each bin.

    Examples:
        >>> reliability_bins(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]), bins=4).count.tolist()
        [0, 0, 1, 1]
    """
    return equal_width_bins(*top_label(probabilities, labels), row_weights(labels, mask, weights), bins)


@on_any_mesh
def ece(
    probabilities: Probabilities,
    labels: Labels,
    mask: Flags | None = None,
    bins: int = DEFAULT_BINS,
    *,
    weights: Weights | None = None,
) -> Scalar:
    """Expected calibration error: sum_b (rows_b / rows) |confidence_b - accuracy_b|, over equal-width bins b.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; lower is better.

    References:
        Naeini et al. (2015), Obtaining Well Calibrated Probabilities Using Bayesian Binning.

    Examples:
        >>> round(float(ece(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.4
    """
    return reliability_bins(probabilities, labels, mask, bins, weights=weights).expected_error()


@on_any_mesh
def ada_ece(
    probabilities: Probabilities,
    labels: Labels,
    mask: Flags | None = None,
    bins: int = DEFAULT_BINS,
    *,
    weights: Weights | None = None,
) -> Scalar:
    """Adaptive ECE: as `ece`, over bins of equal count. Rows of equal confidence share a bin.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; lower is better.

    References:
        Mukhoti et al. (2020), Calibrating Deep Neural Networks using Focal Loss.

    Examples:
        >>> round(float(ada_ece(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]), bins=1)), 3)
        0.3
    """
    weights = row_weights(labels, mask, weights)
    return equal_count_bins(*top_label(probabilities, labels), weights, bins).expected_error()


@on_any_mesh
def max_calibration_error(
    probabilities: Probabilities,
    labels: Labels,
    mask: Flags | None = None,
    bins: int = DEFAULT_BINS,
    *,
    weights: Weights | None = None,
) -> Scalar:
    """The largest gap in any bin: max_b |confidence_b - accuracy_b|, over equal-width bins b.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; lower is better.

    References:
        Naeini et al. (2015), Obtaining Well Calibrated Probabilities Using Bayesian Binning.

    Examples:
        >>> round(float(max_calibration_error(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.7
    """
    return reliability_bins(probabilities, labels, mask, bins, weights=weights).max_error()


@on_any_mesh
def classwise_ece(
    probabilities: Probabilities,
    labels: Labels,
    mask: Flags | None = None,
    bins: int = DEFAULT_BINS,
    *,
    weights: Weights | None = None,
) -> Scalar:
    """The `ece` of each class's probability against being that class, averaged over classes.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; lower is better.

    References:
        Kull et al. (2019), Beyond Temperature Scaling.

    Examples:
        >>> round(float(classwise_ece(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.4
    """
    weights = row_weights(labels, mask, weights)
    is_class = jax.nn.one_hot(labels, probabilities.shape[-1], dtype=bool)
    return mean_class_error(class_gap_sums(probabilities, is_class, weights, bins), weights.sum())


@on_any_mesh
def smooth_ece(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """A calibration error without bins: confidence minus outcome, smoothed by a Gaussian as wide as the error itself.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; lower is better.

    References:
        Blasiok and Nakkiran, Smooth ECE: Principled Reliability Diagrams via Kernel Smoothing.

    Examples:
        >>> round(float(smooth_ece(jnp.array([[0.9, 0.1], [0.9, 0.1]]), jnp.array([0, 1]))), 3)
        0.4
    """
    return smoothed_error(*top_label(probabilities, labels), row_weights(labels, mask, weights))


@on_any_mesh
def contributions(
    probabilities: Probabilities,
    labels: Labels,
    mask: Flags | None = None,
    bins: int = DEFAULT_BINS,
    *,
    weights: Weights | None = None,
) -> PerRow:
    """Each row's contribution to the calibration error: its confidence minus the accuracy of its bin.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.
        weights: `(rows,)`; how much each row counts.

    Returns:
        `(rows,)`. Positive is overconfident, and padding gets 0.

    References:
        Joy et al., Sample-dependent Adaptive Temperature Scaling for Improved Calibration.

    Examples:
        >>> print(contributions(jnp.array([[0.75, 0.25], [0.5, 0.5]]), jnp.array([0, 1])))
        [-0.25  0.5 ]
    """
    confidence, correct = top_label(probabilities, labels)
    weights = row_weights(labels, mask, weights)
    filled = equal_width_bins(confidence, correct, weights, bins)
    return jnp.where(weights > 0, confidence_gaps(confidence, filled), 0)
