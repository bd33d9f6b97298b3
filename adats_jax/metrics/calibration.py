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


class ReliabilityBins(NamedTuple):
    """Rows, mean confidence and accuracy in each bin. An empty bin has zeros."""

    count: Int[Array, " bins"]  # type: ignore[assignment]
    confidence: Float[Array, " bins"]
    accuracy: Float[Array, " bins"]

    def expected_error(self) -> Scalar:
        return (self.count / jnp.maximum(self.count.sum(), 1) * jnp.abs(self.confidence - self.accuracy)).sum()

    def max_error(self) -> Scalar:
        return jnp.abs(self.confidence - self.accuracy).max()


def _bin_index(edges: Array, confidence: PerRow) -> Labels:
    return jnp.searchsorted(edges, confidence, method="compare_all" if len(edges) < 32 else "scan")


def equal_width_index(confidence: PerRow, bins: int) -> Labels:
    # Edges are rounded as the confidences were, so a confidence of 0.6 is on the edge 9/15 and not above it.
    return _bin_index(jnp.asarray(np.arange(1, bins + 1) / bins, confidence.dtype), confidence).clip(max=bins - 1)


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
    """The points of a top-label reliability diagram, in equal-width bins."""
    return confidence_bins(*top_label(probabilities, labels), mask, bins)


def ece(probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS) -> Scalar:
    """Expected calibration error: |confidence - accuracy| of equal-width bins, weighted by their rows."""
    return reliability_bins(probabilities, labels, mask, bins).expected_error()


def ada_ece(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS
) -> Scalar:
    """ECE over bins of equal count. Rows of equal confidence share a bin."""
    return confidence_bins(*top_label(probabilities, labels), mask, bins, adaptive=True).expected_error()


def max_calibration_error(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS
) -> Scalar:
    """The largest |confidence - accuracy| of any equal-width bin."""
    return reliability_bins(probabilities, labels, mask, bins).max_error()


def classwise_ece(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS
) -> Scalar:
    """The ECE of each class's probability against being that class, averaged over classes."""
    probabilities, labels = at_least_float32(probabilities), jnp.asarray(labels)

    def one_class(label: Array) -> Scalar:
        return confidence_bins(probabilities[:, label], labels == label, mask, bins).expected_error()

    return jax.lax.map(one_class, jnp.arange(probabilities.shape[-1])).mean()


def contributions(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, bins: int = DEFAULT_BINS
) -> PerRow:
    """Each row's confidence less its bin's accuracy: positive is overconfident. Padded rows get 0."""
    confidence, correct = top_label(probabilities, labels)
    mask, index = real_rows(confidence, mask), equal_width_index(confidence, bins)
    return jnp.where(mask, confidence - fill_bins(confidence, correct, index, mask, bins).accuracy[index], 0)
