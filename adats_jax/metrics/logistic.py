"""The logistic regression of an outcome on one variable, by Newton's method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from adats_jax.metrics.sums import Flags, PerRow, Scalar, Weights, weighted_mean

_MAX_STEPS = 60  # Halved steps count too. Rows that overlap need about ten.
_TOLERANCE = 1e-4  # On a step, for a variable of unit variance. The error that it leaves is about its square.
_ROUNDING = 1e-5  # Of the loss in float32, relatively.


class _Search(NamedTuple):
    parameters: Array  # The intercept and the slope.
    step: Array
    loss: Scalar
    steps: Array


def _overlap(values: PerRow, outcomes: Flags, weights: Weights) -> Array:
    """Whether no threshold parts the two outcomes. If one does, the likeliest slope is infinite."""
    ranges = [
        (values.min(where=kind, initial=jnp.inf), values.max(where=kind, initial=-jnp.inf))
        for kind in (outcomes & (weights > 0), ~outcomes & (weights > 0))
    ]
    return (ranges[0][0] < ranges[1][1]) & (ranges[1][0] < ranges[0][1])


def logistic_slope(values: PerRow, outcomes: Flags, weights: Weights) -> Scalar:
    """The b for which sigmoid(a + b * values) is likeliest; NaN if there is none."""
    centred = values - weighted_mean(values, weights)
    spread, exists = jnp.sqrt(weighted_mean(centred**2, weights)), _overlap(values, outcomes, weights)
    standard, rate = centred / spread, weighted_mean(outcomes, weights)

    def advance(search: _Search) -> _Search:
        candidate = search.parameters - search.step
        log_odds = candidate[0] + candidate[1] * standard
        loss = weighted_mean(jax.nn.softplus(jnp.where(outcomes, -log_odds, log_odds)), weights)
        probability = jax.nn.sigmoid(log_odds)
        errors, variances = probability - outcomes, probability * (1 - probability)
        # About the centre of the curvature, the Hessian is diagonal.
        curvature = weighted_mean(variances, weights)
        centre = weighted_mean(variances * standard, weights) / curvature
        offsets = standard - centre
        of_slope = weighted_mean(errors * offsets, weights) / weighted_mean(variances * offsets**2, weights)
        step = jnp.stack([weighted_mean(errors, weights) / curvature - of_slope * centre, of_slope])
        is_better = (loss <= search.loss * (1 + _ROUNDING)) & jnp.isfinite(step).all()
        forward = _Search(candidate, step, loss, search.steps + 1)
        halved = search._replace(step=search.step / 2, steps=search.steps + 1)
        return jax.tree.map(lambda better, worse: jnp.where(is_better, better, worse), forward, halved)

    def goes_on(search: _Search) -> Array:
        return exists & (search.steps < _MAX_STEPS) & ((search.steps == 0) | (jnp.abs(search.step).max() > _TOLERANCE))

    start = jnp.stack([jnp.log(rate / (1 - rate)), 0 * rate]).astype(standard.dtype)
    found = jax.lax.while_loop(goes_on, advance, _Search(start, 0 * start, start[1] + jnp.inf, jnp.array(0)))
    return jnp.where(exists, (found.parameters - found.step)[1] / spread, jnp.nan)
