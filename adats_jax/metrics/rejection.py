"""AURRA: how much accuracy is gained by rejecting the least certain rows."""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from adats_jax.metrics.scores import top_label
from adats_jax.metrics.sums import (
    Flags,
    Labels,
    PerRow,
    Probabilities,
    Scalar,
    at_least_float32,
    masked_mean,
    real_rows,
)


def kept_accuracy(certainty: PerRow, correct: Flags, mask: Flags | None = None) -> PerRow:
    """The accuracy of the n most certain rows, for n = 1, 2, ... Tied rows count at their mean."""
    mask = real_rows(certainty, mask)
    doubt = jnp.where(mask, jnp.nan_to_num(-certainty), jnp.inf)
    doubt, hit = jax.lax.sort((doubt, (correct & mask).astype(jnp.int32)), num_keys=1, is_stable=False)
    hits_before = jnp.pad(jnp.cumsum(hit), (1, 0))
    first, after = jnp.searchsorted(doubt, doubt, side="left"), jnp.searchsorted(doubt, doubt, side="right")
    tie_accuracy = (hits_before[after] - hits_before[first]) / (after - first)
    kept = jnp.arange(1, len(doubt) + 1)
    return (hits_before[first] + (kept - first) * tie_accuracy) / kept


def aurra(certainty: PerRow, correct: Flags, mask: Flags | None = None) -> Scalar:
    mask = real_rows(certainty, mask)
    return masked_mean(kept_accuracy(certainty, correct, mask), jnp.arange(len(mask)) < mask.sum())


def negative_entropy(probabilities: Probabilities) -> PerRow:
    probabilities = at_least_float32(probabilities)
    return xlogy(probabilities, probabilities).sum(axis=-1)


def log_evidence(logits: Float[Array, "rows classes"]) -> PerRow:
    """Orders rows as the Dempster-Shafer score K / (K + sum(exp(logits))) does, reversed, without overflow."""
    return jax.nn.logsumexp(at_least_float32(logits), axis=-1)


def aurra_confidence(probabilities: Probabilities, labels: Labels, mask: Flags | None = None) -> Scalar:
    """The accuracy of the n most confident rows, averaged over all n. Tied rows count at their mean.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.

    Returns:
        A scalar from 0 to 1; higher is better.

    References:
        Joy et al., Sample-dependent Adaptive Temperature Scaling for Improved Calibration.

    Examples:
        >>> round(float(aurra_confidence(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.75
    """
    return aurra(*top_label(probabilities, labels), mask)


def aurra_entropy(probabilities: Probabilities, labels: Labels, mask: Flags | None = None) -> Scalar:
    """As `aurra_confidence`, with rows in order of their entropy, -sum_k p_k log p_k.

    Args:
        probabilities: `(rows, classes)`.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.

    Returns:
        A scalar from 0 to 1; higher is better.

    References:
        Joy et al., Sample-dependent Adaptive Temperature Scaling for Improved Calibration.

    Examples:
        >>> round(float(aurra_entropy(jnp.array([[0.9, 0.1], [0.7, 0.3]]), jnp.array([0, 1]))), 3)
        0.75
    """
    return aurra(negative_entropy(probabilities), top_label(probabilities, labels)[1], mask)


def aurra_dempster_shafer(logits: Float[Array, "rows classes"], labels: Labels, mask: Flags | None = None) -> Scalar:
    """As `aurra_confidence`, with rows in order of the Dempster-Shafer score K / (K + sum_k exp(logit_k)).

    Args:
        logits: `(rows, classes)`, already divided by their temperature.
        labels: `(rows,)` class indices.
        mask: False for rows that are only padding.

    Returns:
        A scalar from 0 to 1; higher is better.

    References:
        Joy et al., Sample-dependent Adaptive Temperature Scaling for Improved Calibration.

    Examples:
        >>> float(aurra_dempster_shafer(jnp.array([[5.0, 0.0], [1.0, 0.0]]), jnp.array([0, 1])))
        0.75
    """
    return aurra(log_evidence(logits), jnp.argmax(logits, axis=-1) == labels, mask)
