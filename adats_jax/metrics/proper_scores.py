"""Accuracy and the proper scoring rules."""

import jax
import jax.numpy as jnp

from adats_jax.metrics.sums import (
    Flags,
    Labels,
    PerRow,
    Probabilities,
    Scalar,
    Weights,
    at_least_float32,
    on_any_mesh,
    row_weights,
    weighted_mean,
)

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


@on_any_mesh
def accuracy(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """The share of rows whose most probable class is the label.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar from 0 to 1; higher is better.

    Examples:
        >>> round(float(accuracy(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.5
    """
    return weighted_mean(top_label(probabilities, labels)[1], row_weights(labels, mask, weights))


@on_any_mesh
def nll(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """Negative log-likelihood: mean(-log p[label]), with p no smaller than `PROBABILITY_FLOOR`.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; lower is better.

    Examples:
        >>> round(float(nll(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.655
    """
    return weighted_mean(row_nll(probabilities, labels), row_weights(labels, mask, weights))


@on_any_mesh
def brier(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """The Brier score: the mean over rows of sum_k (p_k - [k = label])^2.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar; lower is better.

    References:
        Brier (1950), Verification of Forecasts Expressed in Terms of Probability.

    Examples:
        >>> round(float(brier(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.5
    """
    return weighted_mean(row_brier(probabilities, labels), row_weights(labels, mask, weights))
