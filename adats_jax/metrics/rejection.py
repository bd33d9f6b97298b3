"""AURRA: how much accuracy is gained by rejecting the least certain rows."""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from adats_jax.metrics.proper_scores import top_label
from adats_jax.metrics.sums import (
    Flags,
    Labels,
    PerRow,
    Probabilities,
    Scalar,
    Weights,
    at_least_float32,
    on_any_mesh,
    ratio,
    row_weights,
    running_total,
    weighted_mean,
)


def rejection_curve(certainty: PerRow, correct: Flags, weights: Weights) -> tuple[Weights, PerRow]:
    """From the most certain row down: each row's weight, and the accuracy so far. Tied rows count at their mean."""
    uncertainty = jnp.nan_to_num(-certainty)
    order = jnp.argsort(uncertainty)  # Sorted apart from the weights, so that a `vmap` over those sorts once.
    uncertainty = uncertainty[order]
    weights = weights[order]
    correct = correct[order]
    kept = running_total(weights)
    hits = running_total(weights * correct)
    tie_start = jnp.searchsorted(uncertainty, uncertainty, side="left")
    tie_end = jnp.searchsorted(uncertainty, uncertainty, side="right")
    share_of_tie = ratio(kept[1:] - kept[tie_start], kept[tie_end] - kept[tie_start])
    hits_so_far = hits[tie_start] + share_of_tie * (hits[tie_end] - hits[tie_start])
    return weights, ratio(hits_so_far, kept[1:])


def aurra(certainty: PerRow, correct: Flags, weights: Weights) -> Scalar:
    """The area under the rejection curve."""
    weights, accuracy = rejection_curve(certainty, correct, weights)
    return weighted_mean(accuracy, weights)


def negative_entropy(probabilities: Probabilities) -> PerRow:
    probabilities = at_least_float32(probabilities)
    return xlogy(probabilities, probabilities).sum(axis=-1)


def log_evidence(logits: Float[Array, "rows classes"]) -> PerRow:
    """log(sum(exp(logits))), which rises as the Dempster-Shafer score K / (K + sum(exp(logits))) falls.

    So it ranks rows by that score, and cannot overflow.
    """
    return jax.nn.logsumexp(at_least_float32(logits), axis=-1)


@on_any_mesh
def aurra_confidence(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """The accuracy of the n most confident rows, averaged over all n. Tied rows count at their mean.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar from 0 to 1; higher is better.

    References:
        Joy et al., Sample-dependent Adaptive Temperature Scaling for Improved Calibration.

    Examples:
        >>> round(float(aurra_confidence(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.75
    """
    return aurra(*top_label(probabilities, labels), row_weights(labels, mask, weights))


@on_any_mesh
def aurra_entropy(
    probabilities: Probabilities, labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """As `aurra_confidence`, with rows in order of their entropy, -sum_k p_k log p_k.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar from 0 to 1; higher is better.

    References:
        Joy et al., Sample-dependent Adaptive Temperature Scaling for Improved Calibration.

    Examples:
        >>> round(float(aurra_entropy(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.75
    """
    _, correct = top_label(probabilities, labels)
    return aurra(negative_entropy(probabilities), correct, row_weights(labels, mask, weights))


@on_any_mesh
def aurra_dempster_shafer(
    logits: Float[Array, "rows classes"], labels: Labels, mask: Flags | None = None, *, weights: Weights | None = None
) -> Scalar:
    """As `aurra_confidence`, with rows in order of the Dempster-Shafer score K / (K + sum_k exp(logit_k)).

    Args:
        logits: `(rows, classes)`, already divided by their temperature.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.
        weights: `(rows,)`; how much each row counts.

    Returns:
        A scalar from 0 to 1; higher is better.

    References:
        Joy et al., Sample-dependent Adaptive Temperature Scaling for Improved Calibration.

    Examples:
        >>> float(aurra_dempster_shafer(jnp.array([[5.0, 0.0], [1.0, 0.0]]), jnp.array([0, 1])))
        0.75
    """
    return aurra(log_evidence(logits), jnp.argmax(logits, axis=-1) == labels, row_weights(labels, mask, weights))
