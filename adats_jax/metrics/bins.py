"""The binning behind the calibration errors. A bin is (low, high], and the first also holds 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real, Shaped

from adats_jax.metrics.sums import (
    Flags,
    Labels,
    PerRow,
    Probabilities,
    Scalar,
    Weights,
    at_least_float32,
    bin_maxima,
    bin_sums,
    ratio,
    weighted,
)

_SMOOTHING_CELLS = 2000  # Smooth ECE's grid. The narrowest kernel, 0.001, is two cells wide.
_BISECTIONS = 20  # They find the kernel's width to 1e-6.


class ReliabilityBins(NamedTuple):
    """The number of rows (or their weight), mean confidence and accuracy in each bin. An empty bin has zeros.

    Examples:
        >>> bins = ReliabilityBins(jnp.array([3, 1]), jnp.array([0.5, 1.0]), jnp.array([0.5, 0.0]))
        >>> float(bins.expected_error()), float(bins.max_error())
        (0.25, 1.0)
    """

    count: Real[Array, " bins"]  # type: ignore[assignment]
    confidence: Float[Array, " bins"]
    accuracy: Float[Array, " bins"]

    def expected_error(self) -> Scalar:
        """The gaps between confidence and accuracy, averaged with the counts as weights."""
        return (ratio(self.count, self.count.sum()) * jnp.abs(self.confidence - self.accuracy)).sum()

    def max_error(self) -> Scalar:
        """The largest gap between confidence and accuracy."""
        return jnp.abs(self.confidence - self.accuracy).max()


def equal_width_index(confidence: PerRow, bins: int) -> Labels:
    """Each row's bin, of `bins` that divide 0 to 1 evenly."""
    # Edges are rounded as the confidences are, so a confidence of 0.6 is on the edge 9/15 and not above it.
    confidence = confidence.astype(jnp.float32)
    edges = jnp.asarray(np.arange(bins + 1) / bins, jnp.float32)
    nearest_edge = jnp.round(confidence * bins).astype(jnp.int32).clip(0, bins)
    return (nearest_edge - (confidence <= edges[nearest_edge])).clip(0, bins - 1)


def equal_count_index(confidence: PerRow, weights: Weights, bins: int) -> Labels:
    """Each row's bin, of `bins` that hold equal shares of the weight. Tied rows share a bin."""
    ordered, ordered_weights = jax.lax.sort((jnp.where(weights > 0, confidence, jnp.inf), weights), num_keys=1)
    reached = jnp.cumsum(ordered_weights)
    steps = jnp.arange(1, bins + 1)
    if jnp.issubdtype(weights.dtype, jnp.integer):
        whole, rest = jnp.divmod(reached[-1], bins)
        wanted = steps * whole - (-steps * rest) // bins  # ceil(step * rows / bins), in a form that cannot overflow.
    else:
        wanted = reached[-1] * (steps / bins - 4 * jnp.finfo(reached.dtype).eps)  # Rounding must not add a row.
    upper_edges = ordered[jnp.searchsorted(reached, wanted)]
    return jnp.searchsorted(upper_edges, confidence).clip(max=bins - 1)


def fill_bins(confidence: PerRow, correct: Array, weights: Weights, index: Labels, bins: int) -> ReliabilityBins:
    """The count, mean confidence and accuracy of each bin, given each row's bin as `index`."""
    count = bin_sums(weights, index, bins)
    # Summing offsets from a value inside the bin keeps the rounding error far below the bin's width.
    anchor = bin_maxima(jnp.nan_to_num(confidence).clip(0, 1), index, bins)
    hits = bin_sums(weighted(correct, weights), index, bins)
    offset = bin_sums(weighted(confidence - anchor[index], weights), index, bins)
    mean_confidence = jnp.where(count > 0, anchor + ratio(offset, count), 0)
    return ReliabilityBins(count, mean_confidence, ratio(hits, count))


def equal_width_bins(confidence: PerRow, correct: Array, weights: Weights, bins: int) -> ReliabilityBins:
    return fill_bins(confidence, correct, weights, equal_width_index(confidence, bins), bins)


def equal_count_bins(confidence: PerRow, correct: Flags, weights: Weights, bins: int) -> ReliabilityBins:
    return fill_bins(confidence, correct, weights, equal_count_index(confidence, weights, bins), bins)


def confidence_gaps(confidence: PerRow, filled: ReliabilityBins) -> PerRow:
    """Each row's confidence less the accuracy of its equal-width bin."""
    return confidence - filled.accuracy[equal_width_index(confidence, len(filled.accuracy))]


def smoothed_error(confidence: PerRow, correct: Flags, weights: Weights) -> Scalar:
    """Smooth ECE. It smooths the errors on a grid, and bisects for the kernel width that equals the result."""
    errors = weighted(confidence - correct, weights)
    cells = ratio(bin_sums(errors, equal_width_index(confidence, _SMOOTHING_CELLS), _SMOOTHING_CELLS), weights.sum())
    spectrum = jnp.fft.rfft(jnp.concatenate([cells, cells[::-1]]))  # The mirror image reflects the kernel at 0 and 1.

    def error_at(width: Scalar) -> Scalar:
        gaussian = jnp.exp(-0.5 * (jnp.pi * width * jnp.arange(len(spectrum))) ** 2)
        return jnp.abs(jnp.fft.irfft(spectrum * gaussian)).sum() / 2

    def bisect(_: int, search: Array) -> Array:
        low = search[0]
        high = search[1]
        width = search[:2].mean()
        error = error_at(width)
        return jnp.where(error > width, jnp.stack([width, high, error]), jnp.stack([low, width, error]))

    return jax.lax.fori_loop(0, _BISECTIONS, bisect, jnp.array([2 / _SMOOTHING_CELLS, 1, 0], cells.dtype))[2]


def class_gap_sums(
    probabilities: Probabilities, is_class: Shaped[Array, "rows classes"], weights: Weights, bins: int
) -> Float[Array, "classes bins"]:
    """For each class and bin, the weighted sum of the probability less the outcome. Chunks of rows add up."""

    def one_class(probability: PerRow, outcome: Flags) -> Array:
        return bin_sums(weighted(probability - outcome, weights), equal_width_index(probability, bins), bins)

    return jax.vmap(one_class, in_axes=1)(at_least_float32(probabilities), is_class)


def mean_class_error(gap_sums: Float[Array, "classes bins"], total_weight: Array) -> Scalar:
    """Classwise ECE, from the result of `class_gap_sums`.

    `total_weight` is one number for all classes, or one for each. A class with no weight is left out of the mean.
    """
    totals = jnp.broadcast_to(total_weight, len(gap_sums))
    class_errors = ratio(jnp.abs(gap_sums).sum(axis=1), totals)
    return ratio(class_errors.sum(), (totals > 0).sum())
