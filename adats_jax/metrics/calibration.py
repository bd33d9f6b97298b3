"""Binned calibration errors. A bin is (low, high], and the first also holds 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from adats_jax.limits import DEFAULT_BINS
from adats_jax.metrics.scores import top_label
from adats_jax.metrics.sums import (
    Flags,
    Labels,
    PerRow,
    Probabilities,
    Scalar,
    at_least_float32,
    bin_sums,
    real_rows,
)
from adats_jax.runtime.records import Numbers


class ReliabilityBins(NamedTuple):
    """Rows, mean confidence and accuracy in each bin. An empty bin has zeros.

    Examples:
        >>> bins = ReliabilityBins(jnp.array([3, 1]), jnp.array([0.5, 1.0]), jnp.array([0.5, 0.0]))
        >>> float(bins.expected_error()), float(bins.max_error())
        (0.25, 1.0)
    """

    count: Int[Array, " bins"]  # type: ignore[assignment]
    confidence: Float[Array, " bins"]
    accuracy: Float[Array, " bins"]

    def expected_error(self) -> Scalar:
        """The gaps between confidence and accuracy, averaged with the counts as weights."""
        return (self.count / jnp.maximum(self.count.sum(), 1) * jnp.abs(self.confidence - self.accuracy)).sum()

    def max_error(self) -> Scalar:
        """The largest gap between confidence and accuracy."""
        return jnp.abs(self.confidence - self.accuracy).max()


def _bin_index(edges: Array | np.ndarray, confidence: PerRow) -> Labels:
    if isinstance(confidence, np.ndarray) and isinstance(edges, np.ndarray):
        return np.searchsorted(edges, confidence)  # type: ignore[return-value]
    return jnp.searchsorted(edges, confidence, method="compare_all" if len(edges) < 32 else "scan")


def equal_width_index(confidence: Numbers, bins: int) -> Numbers:
    # Edges are rounded as the confidences were, so a confidence of 0.6 is on the edge 9/15 and not above it.
    return _bin_index((np.arange(1, bins + 1) / bins).astype(confidence.dtype), confidence).clip(max=bins - 1)


def equal_count_index(confidence: PerRow, mask: Flags, bins: int) -> Labels:
    ordered = jnp.sort(jnp.where(mask, confidence, jnp.inf))
    # ceil(bin * rows / bins), split up so that it cannot overflow.
    whole, rest = jnp.divmod(mask.sum(), bins)
    steps = jnp.arange(1, bins + 1)
    ends = steps * whole - (-steps * rest) // bins
    return _bin_index(ordered[ends - 1], confidence).clip(max=bins - 1)


def fill_bins(confidence: PerRow, correct: Flags, index: Labels, mask: Flags, bins: int) -> ReliabilityBins:
    count = bin_sums(jnp.ones(len(mask), jnp.int32), index, mask, bins)
    hits = bin_sums(correct.astype(jnp.int32), index, mask, bins)
    # Summing offsets from a value inside the bin keeps the rounding error far below the bin's width.
    anchor = jax.ops.segment_max(jnp.where(mask, confidence, 0), index, bins).clip(min=0)
    offset = bin_sums(confidence - anchor[index], index, mask, bins)
    rows = jnp.maximum(count, 1)
    return ReliabilityBins(count, anchor + offset / rows, hits / rows)


def confidence_bins(
    confidence: PerRow, correct: Flags, mask: Flags | None = None, bins: int = DEFAULT_BINS, adaptive: bool = False
) -> ReliabilityBins:
    mask = real_rows(confidence, mask)
    index = equal_count_index(confidence, mask, bins) if adaptive else equal_width_index(confidence, bins)
    return fill_bins(confidence, correct, index, mask, bins)


def reliability_bins(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS
) -> ReliabilityBins:
    """The points of a top-label reliability diagram, in equal-width bins of confidence.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.

    Returns:
        The count, mean confidence and accuracy of each bin.

    Examples:
        >>> reliability_bins(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]), bins=4).count.tolist()
        [0, 0, 1, 1]
    """
    return confidence_bins(*top_label(probabilities, labels), mask, bins)


def ece(probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS) -> Scalar:
    """Expected calibration error: sum_b (rows_b / rows) |confidence_b - accuracy_b|, over equal-width bins b.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.

    Returns:
        A scalar; lower is better.

    References:
        Naeini et al. (2015), Obtaining Well Calibrated Probabilities Using Bayesian Binning.

    Examples:
        >>> round(float(ece(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.4
    """
    return reliability_bins(probabilities, labels, mask, bins).expected_error()


def ada_ece(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS
) -> Scalar:
    """As `ece`, over bins of equal count. Rows of equal confidence share a bin.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.

    Returns:
        A scalar; lower is better.

    References:
        Mukhoti et al. (2020), Calibrating Deep Neural Networks using Focal Loss.

    Examples:
        >>> round(float(ada_ece(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]), bins=1)), 3)
        0.3
    """
    return confidence_bins(*top_label(probabilities, labels), mask, bins, adaptive=True).expected_error()


def max_calibration_error(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS
) -> Scalar:
    """max_b |confidence_b - accuracy_b|, over equal-width bins b.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.

    Returns:
        A scalar; lower is better.

    References:
        Naeini et al. (2015), Obtaining Well Calibrated Probabilities Using Bayesian Binning.

    Examples:
        >>> round(float(max_calibration_error(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.7
    """
    return reliability_bins(probabilities, labels, mask, bins).max_error()


def classwise_ece(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS
) -> Scalar:
    """The `ece` of each class's probability against being that class, averaged over classes.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.

    Returns:
        A scalar; lower is better.

    References:
        Kull et al. (2019), Beyond Temperature Scaling.

    Examples:
        >>> round(float(classwise_ece(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.4
    """
    probabilities, labels = at_least_float32(probabilities), jnp.asarray(labels)

    def one_class(label: Array) -> Scalar:
        return confidence_bins(probabilities[:, label], labels == label, mask, bins).expected_error()

    return jax.lax.map(one_class, jnp.arange(probabilities.shape[-1])).mean()


def contributions(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS
) -> PerRow:
    """Each row's confidence less the accuracy of its bin.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        bins: the number of bins; static under `jit`.

    Returns:
        `(rows,)`. Positive is overconfident, and padding gets 0.

    References:
        Joy et al., Sample-dependent Adaptive Temperature Scaling for Improved Calibration.

    Examples:
        >>> print(contributions(jnp.array([[0.75, 0.25], [0.5, 0.5]]), jnp.array([0, 1])))
        [-0.25  0.5 ]
    """
    confidence, correct = top_label(probabilities, labels)
    mask, index = real_rows(confidence, mask), equal_width_index(confidence, bins)
    return jnp.where(mask, confidence - fill_bins(confidence, correct, index, mask, bins).accuracy[index], 0)
