"""Accuracy and the proper scoring rules."""

import jax
import jax.numpy as jnp

from adats_jax.metrics.sums import Flags, Labels, PerRow, Probabilities, Scalar, at_least_float32, masked_mean

PROBABILITY_FLOOR = 1e-30
"""NLL counts a smaller probability as this one, so one row costs at most 69.1."""


def top_label(probabilities: Probabilities, labels: Labels) -> tuple[PerRow, Flags]:
    """Each row's confidence, and whether its most probable class is the label."""
    probabilities = at_least_float32(probabilities)
    return probabilities.max(axis=-1), probabilities.argmax(axis=-1) == labels


def row_nll(probabilities: Probabilities, labels: Labels) -> PerRow:
    chosen = jnp.take_along_axis(at_least_float32(probabilities), labels[:, None], axis=-1, mode="clip")[:, 0]
    return -jnp.log(jnp.maximum(chosen, PROBABILITY_FLOOR))


def row_brier(probabilities: Probabilities, labels: Labels) -> PerRow:
    return jnp.square(at_least_float32(probabilities) - jax.nn.one_hot(labels, probabilities.shape[-1])).sum(axis=-1)


def accuracy(probabilities: Probabilities, labels: Labels, mask: Flags | None = None) -> Scalar:
    """The share of rows whose most probable class is the label."""
    return masked_mean(top_label(probabilities, labels)[1], mask)


def nll(probabilities: Probabilities, labels: Labels, mask: Flags | None = None) -> Scalar:
    """The mean of -log p[label], with p no smaller than `PROBABILITY_FLOOR`."""
    return masked_mean(row_nll(probabilities, labels), mask)


def brier(probabilities: Probabilities, labels: Labels, mask: Flags | None = None) -> Scalar:
    """The squared error, summed over classes and averaged over rows."""
    return masked_mean(row_brier(probabilities, labels), mask)
