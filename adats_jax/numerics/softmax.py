"""Arithmetic on logits along their last axis, for NumPy and JAX arrays alike. A masked class is -inf throughout."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from adats_jax.limits import MASKED_GAP
from adats_jax.runtime.records import NumpyOrJax, namespace

Logits = Float[NumpyOrJax, "*rows classes"]
Probabilities = Float[NumpyOrJax, "*rows classes"]
PerRow = Float[NumpyOrJax, "*rows"]

MASKED = float("-inf")
FAR = 80.0  # Below -80 an exponential is of no account, and near -87 it becomes a slow denormal number.


@jax.custom_jvp
def _traced_largest(values: Any) -> Any:
    return values.max(axis=-1, keepdims=True)


@_traced_largest.defjvp
def _largest_and_its_slope(primals: tuple, tangents: tuple) -> tuple:
    """The derivative of a maximum, taken at the argmax.

    JAX's own rule looks for values equal to the largest. XLA may round the two apart, and the rule then gives 0 / 0.
    """
    (values,) = primals
    (tangent,) = tangents
    return _traced_largest(values), at_labels(tangent, values.argmax(axis=-1))[..., None]


def largest(values: Any) -> Any:
    """Each row's maximum, as a column."""
    return values.max(axis=-1, keepdims=True) if isinstance(values, np.ndarray) else _traced_largest(values)


def centre(logits: Logits) -> Logits:
    """Logits whose largest is 0, and whose masked classes are -inf."""
    centred = logits - largest(logits)
    return namespace(logits).where(centred < -MASKED_GAP, MASKED, centred)


def unmasked(logits: Logits) -> Logits:
    """The logits with 0 in place of -inf, so that a product with them cannot be NaN."""
    return namespace(logits).where(logits == MASKED, 0.0, logits)


def scale(logits: Logits, temperature: Any, correction: Logits | None = None) -> Logits:
    """logits / temperature + correction. Without a correction the class stays (the paper's equations 8 and 9).

    Masked classes are set aside during the division, to keep NaN out of the gradient.
    """
    scaled = unmasked(logits) / temperature[..., None]
    if correction is not None:
        scaled = scaled + correction
    return namespace(logits).where(logits == MASKED, MASKED, scaled)


def flushed_exp(centred: Logits) -> Probabilities:
    """exp, with 0 for whatever is far below the largest."""
    xp = namespace(centred)
    return xp.exp(xp.maximum(centred, -FAR)) * (centred > -FAR)


def softmax(logits: Logits) -> Probabilities:
    weights = flushed_exp(logits - largest(logits))
    return weights / weights.sum(axis=-1, keepdims=True)


def tempered_softmax(temperature: NumpyOrJax, logits: Logits) -> Probabilities:
    return softmax(scale(centre(logits), temperature))


def log_softmax(logits: Logits) -> Logits:
    centred = logits - largest(logits)
    return centred - namespace(logits).log(flushed_exp(centred).sum(axis=-1, keepdims=True))


def confidence_log_odds(temperature: Any, logits: Logits) -> PerRow:
    """log(c / (1 - c)), for the confidence c under softmax(logits / T).

    The other classes are summed apart from the top one, so that 1 - c keeps its precision when c is near 1.
    """
    xp = namespace(logits)
    weights = flushed_exp((logits - logits.max(axis=-1, keepdims=True)) / temperature[..., None])
    small = xp.where(weights < 1, weights, 0)
    below_the_top = small.sum(axis=-1)
    tied_with_the_top = (weights - small).sum(axis=-1) - 1
    return -xp.log(below_the_top + tied_with_the_top + 1e-20)


def is_tied_last(logits: Logits) -> Any:
    """Whether a class shares its row's lowest logit with another, as the classes that no tree voted for do."""
    is_last = logits == logits.min(axis=-1, keepdims=True)
    return is_last & (is_last.astype("float32").sum(axis=-1, keepdims=True) > 1)


def at_labels(values: Logits, labels: Any) -> PerRow:
    """Each row's entry in the column of its label."""
    return namespace(values).take_along_axis(values, labels[..., None], axis=-1)[..., 0]


def one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    """One-hot labels, with a new last axis for the classes. A label of -1 gives all zeros."""
    return (labels[..., None] == np.arange(classes)).astype(np.float32)


def moments(centred: Logits, finite: Logits, inverse_temperature: Any) -> tuple[PerRow, PerRow, PerRow]:
    """Under softmax(logits / T): the confidence, and the mean and variance of the logit.

    `finite` is `unmasked(centred)`, which callers that iterate work out once.
    """
    weights = flushed_exp(centred * inverse_temperature[..., None])
    total = weights.sum(axis=-1)
    weighted = weights * finite
    mean = weighted.sum(axis=-1) / total
    confidence = 1 / total
    variance = (weighted * finite).sum(axis=-1) / total - mean * mean
    return confidence, mean, variance


def of_yes(values: np.ndarray) -> np.ndarray:
    """Rows with a column for each class; or in a multi-label task, for the yes of each label."""
    return values[..., 1] if values.ndim == 3 else values
