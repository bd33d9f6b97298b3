"""How well a score tells one kind of row from the other. A higher score should mean a positive row."""

import jax
import jax.numpy as jnp

from adats_jax.metrics.sums import Flags, PerRow, Scalar, Weights, ratio, weighted_mean

_ROUNDING = 1e-6  # Of a share in float32.


def _shares_by_score(scores: PerRow, is_positive: Flags, weights: Weights) -> tuple[PerRow, PerRow, PerRow, Weights]:
    """For each row, from the highest score down: the true and false positive rates if it and its ties are flagged,
    the false positive rate just before its ties, and its weight if it is positive."""
    keys, is_positive, weights = jax.lax.sort((-scores, is_positive, weights), num_keys=1)
    hits, false_alarms = (jnp.pad(jnp.cumsum(weights * kind), (1, 0)) for kind in (is_positive, ~is_positive))
    tie_start, tie_end = (jnp.searchsorted(keys, keys, side=side) for side in ("left", "right"))
    false_rates = ratio(false_alarms, false_alarms[-1])
    return ratio(hits, hits[-1])[tie_end], false_rates[tie_end], false_rates[tie_start], weights * is_positive


def auroc(scores: PerRow, is_positive: Flags, weights: Weights) -> Scalar:
    """The chance that a positive row scores above a negative one. A tie counts as half."""
    _, after, before, positive_weights = _shares_by_score(scores, is_positive, weights)
    return weighted_mean(1 - (after + before) / 2, positive_weights)


def false_positive_rate(scores: PerRow, is_positive: Flags, weights: Weights, recall: float) -> Scalar:
    """At the highest threshold that flags at least this share of the positive rows."""
    true_rates, false_rates, _, _ = _shares_by_score(scores, is_positive, weights)
    return jnp.where(true_rates >= recall - _ROUNDING, false_rates, 1).min()
