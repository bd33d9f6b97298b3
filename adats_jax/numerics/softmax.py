"""Arithmetic on logits along their last axis, for NumPy and JAX arrays alike. A masked class is -inf throughout."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from adats_jax.limits import MASKED_GAP
from adats_jax.runtime.records import AnyArray, namespace

Logits = Float[AnyArray, "*rows classes"]
Probabilities = Float[AnyArray, "*rows classes"]
PerRow = Float[AnyArray, "*rows"]

MASKED = float("-inf")
FAR = 80.0  # Below -80 an exponential is of no account, and near -87 it becomes a slow denormal number.
_MATCHING_STEPS = 8  # Enough for three digits; a test compares them with SciPy's minimiser.
_MATCHING_RANGE = (0.02, 20.0)  # Keeps T finite where the target is flat, or favours another class.
_TINY = 1e-15  # Its square must be a float32 too, for the gradient.


@jax.custom_jvp
def _traced_largest(values: Any) -> Any:
    return values.max(axis=-1, keepdims=True)


@_traced_largest.defjvp
def _largest_and_its_slope(primals: tuple, tangents: tuple) -> tuple:
    """JAX's own rule looks for values equal to the largest. XLA may round the two apart, and then it gives 0 / 0."""
    (values,), (tangent,) = primals, tangents
    return _traced_largest(values), at_labels(tangent, values.argmax(axis=-1))[..., None]


def largest(values: Any) -> Any:
    return values.max(axis=-1, keepdims=True) if isinstance(values, np.ndarray) else _traced_largest(values)


def centre(logits: Logits) -> Logits:
    """Logits whose largest is 0, and whose masked classes are -inf."""
    centred = logits - largest(logits)
    return namespace(logits).where(centred < -MASKED_GAP, MASKED, centred)


def unmasked(logits: Logits) -> Logits:
    return namespace(logits).where(logits == MASKED, 0.0, logits)


def scale(logits: Logits, temperature: Any, correction: Logits | None = None) -> Logits:
    """logits / temperature + correction. Masked classes keep NaN out of the gradient."""
    scaled = unmasked(logits) / temperature[..., None]
    return namespace(logits).where(logits == MASKED, MASKED, scaled if correction is None else scaled + correction)


def flushed_exp(centred: Logits) -> Probabilities:
    """exp, with 0 for whatever is far below the largest."""
    xp = namespace(centred)
    return xp.exp(xp.maximum(centred, -FAR)) * (centred > -FAR)


def softmax(logits: Logits) -> Probabilities:
    weights = flushed_exp(logits - largest(logits))
    return weights / weights.sum(axis=-1, keepdims=True)


def tempered_softmax(temperature: AnyArray, logits: Logits) -> Probabilities:
    return softmax(scale(centre(logits), temperature))


def log_softmax(logits: Logits) -> Logits:
    centred = logits - largest(logits)
    return centred - namespace(logits).log(flushed_exp(centred).sum(axis=-1, keepdims=True))


def at_labels(values: Logits, labels: Any) -> PerRow:
    return namespace(values).take_along_axis(values, labels[..., None], axis=-1)[..., 0]


def moments(centred: Logits, finite: Logits, inverse_temperature: Any) -> tuple[PerRow, PerRow, PerRow]:
    """Under softmax(logits / T): the confidence, and the mean and variance of the logit.

    `finite` is `unmasked(centred)`, which callers that iterate work out once.
    """
    weights = flushed_exp(centred * inverse_temperature[..., None])
    total, weighted = weights.sum(axis=-1), weights * finite
    mean = weighted.sum(axis=-1) / total
    return 1 / total, mean, (weighted * finite).sum(axis=-1) / total - mean * mean


def matching_factor(logits: Logits, target: Probabilities) -> PerRow:
    """The b for which softmax(b * logits) is nearest to `target` in KL: the one with the same expected logit.

    It takes a fixed number of Newton steps within a shrinking bracket, so that ONNX can hold it.
    """
    xp, centred = namespace(logits), centre(logits)
    finite = unmasked(centred)
    wanted = xp.log(_TINY - (target * finite).sum(axis=-1))
    factor = xp.ones_like(wanted)
    low, high = (bound * factor for bound in _MATCHING_RANGE)
    clipped = xp.maximum(centred, -MASKED_GAP)  # A gradient through -inf would be NaN.
    for _ in range(_MATCHING_STEPS):
        _, mean, variance = moments(clipped, finite, factor)
        excess = xp.log(_TINY - mean) - wanted  # In logarithms the equation is nearly linear in b.
        low, high = xp.where(excess > 0, factor, low), xp.where(excess < 0, factor, high)
        newton = xp.clip(factor + excess / (xp.maximum(variance, 0) / (_TINY - mean) + 1e-3), *_MATCHING_RANGE)
        factor = xp.where((newton >= low) & (newton <= high), newton, xp.sqrt(low * high))
    return factor
