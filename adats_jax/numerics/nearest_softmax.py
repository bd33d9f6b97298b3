"""The factor on a row's logits that brings their softmax nearest to a target distribution."""

from typing import NamedTuple

import jax

from adats_jax.limits import MASKED_GAP
from adats_jax.numerics.softmax import Logits, PerRow, Probabilities, centre, flushed_exp, moments, unmasked
from adats_jax.runtime.records import namespace

_STEPS = 8  # Enough for three digits; a test compares them with SciPy's minimiser.
_RANGE = (0.02, 20.0)  # Keeps the temperature finite where the target is flat, or favours another class.
_TOLERANCE = 1e-3  # On a Newton step's relative size. The error that it leaves is about its square.
_TINY = 1e-15  # Its square must be a float32 too, for the gradient.
_KL_WEIGHT = 0.1  # Beside squared error. It keeps the NLL under one temperature's.
_REFINING_STEPS = 3
_LARGEST_STEP = 1.5  # As a ratio. The squared error is not convex, so a step is trusted only so far.
_LEAST_CURVATURE = 1e-6  # Where one class has nearly all the probability, the factor stays as it is.


class _Search(NamedTuple):
    """The state of the root search for each row: its estimate, the one before, and a bracket around the root."""

    factor: PerRow
    previous: PerRow
    low: PerRow
    high: PerRow
    steps: int


def matching_factor(logits: Logits, target: Probabilities, stop_early: bool = False) -> PerRow:
    """The a for which softmax(a * logits) is nearest to `target` in KL: the one with the same expected logit.

    It takes Newton steps within a shrinking bracket. Their number is fixed, so that ONNX and gradients can follow
    them, unless it may `stop_early` once every row has converged.
    """
    xp = namespace(logits)
    centred = centre(logits)
    finite = unmasked(centred)  # A gradient through -inf would be NaN.
    clipped = xp.maximum(centred, -MASKED_GAP)
    wanted = xp.log(_TINY - (target * finite).sum(axis=-1))

    def step(search: _Search) -> _Search:
        factor, _, low, high, steps = search
        _, mean, variance = moments(clipped, finite, factor)
        excess = xp.log(_TINY - mean) - wanted  # In logarithms the equation is nearly linear in a.
        low = xp.where(excess > 0, factor, low)
        high = xp.where(excess < 0, factor, high)
        steepness = xp.maximum(variance, 0) / (_TINY - mean) + 1e-3  # Minus the derivative of `excess`.
        newton = xp.clip(factor + excess / steepness, *_RANGE)
        inside = xp.where((newton >= low) & (newton <= high), newton, xp.sqrt(low * high))
        return _Search(inside, factor, low, high, steps + 1)

    def goes_on(search: _Search) -> bool:
        has_steps_left = search.steps < _STEPS
        if not stop_early:
            return has_steps_left
        has_moved = xp.abs(search.factor - search.previous) > _TOLERANCE * search.factor
        return has_steps_left & has_moved.any()

    ones = xp.ones_like(wanted)
    search = _Search(factor=ones, previous=0 * ones, low=_RANGE[0] * ones, high=_RANGE[1] * ones, steps=0)
    if not isinstance(logits, jax.Array):
        while goes_on(search):
            search = step(search)
        return search.factor
    if stop_early:
        return jax.lax.while_loop(goes_on, step, search).factor
    return jax.lax.fori_loop(0, _STEPS, lambda _, search: step(search), search).factor


def refined_factor(logits: Logits, target: Probabilities, start: PerRow) -> PerRow:
    """From the `start` that is nearest in KL, the factor that is nearest in squared error plus a little KL.

    KL alone spends the factor on the tail of unlikely classes. Squared error spends it on the confidence, which is what
    the ECE measures. The steps are Gauss and Newton's, and their number is fixed, as in `matching_factor`.
    """
    xp = namespace(logits)
    centred = centre(logits)
    finite = unmasked(centred)
    clipped = xp.maximum(centred, -MASKED_GAP)
    wanted_mean = (target * finite).sum(axis=-1)

    def step(factor: PerRow) -> PerRow:
        weights = flushed_exp(clipped * factor[..., None])
        probabilities = weights / weights.sum(axis=-1, keepdims=True)
        mean = (probabilities * finite).sum(axis=-1)
        deviations = finite - mean[..., None]
        slopes = probabilities * deviations  # The derivative of each probability by the factor.
        gradient = 2 * ((probabilities - target) * slopes).sum(axis=-1) + _KL_WEIGHT * (mean - wanted_mean)
        curvature = (slopes * (2 * slopes + _KL_WEIGHT * deviations)).sum(axis=-1)
        moved = factor - gradient / (curvature + _LEAST_CURVATURE)
        return xp.clip(xp.clip(moved, factor / _LARGEST_STEP, factor * _LARGEST_STEP), *_RANGE)

    if isinstance(logits, jax.Array):
        return jax.lax.fori_loop(0, _REFINING_STEPS, lambda _, factor: step(factor), start)
    factor = start
    for _ in range(_REFINING_STEPS):
        factor = step(factor)
    return factor
