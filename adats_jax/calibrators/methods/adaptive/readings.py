"""What the head reads: a few numbers for each row, however many classes there are."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from adats_jax.calibrators.methods.adaptive.vae import Evidence
from adats_jax.calibrators.scaling import Logits

_FAR = 80.0  # A logit this far below the top has no probability left in float32.
_DETECTOR_COMPONENTS = 128


class Readings(NamedTuple):
    summaries: Float[Array, "rows summaries"]
    components: Float[Array, "rows components"] | None  # for telling perturbed rows from clean ones
    class_scores: Float[Array, "rows 2 classes"] | None  # for correcting the logits


def _total(values: Array) -> Array:
    return values.sum(axis=-1, keepdims=True)


def _largest(values: Array) -> Array:
    return values.max(axis=-1, keepdims=True)


def read(
    logits: Logits, evidence: Evidence | None, projected: tuple[Array, Array] | None, for_shift: bool, fused: bool
) -> Readings:
    """Summarise centred logits, already divided by the best single temperature, and the VAE's evidence."""
    possible = logits > -jnp.inf
    logits = jnp.maximum(logits, -_FAR)
    is_top = jnp.arange(logits.shape[-1]) == logits.argmax(axis=-1)[:, None]
    is_rival = possible & ~is_top
    runner_up = _largest(jnp.where(is_top, -_FAR, logits))
    # The softmax of the rivals alone stays informative when the whole softmax has saturated.
    rival_weight = jnp.where(is_top, 0, jnp.exp(jnp.minimum(logits - runner_up, 0)))
    rival_total = _total(rival_weight)
    rivals = rival_weight / rival_total
    rival_logit = _total(rivals * logits)
    log_odds = -runner_up - jnp.log(rival_total)
    confidence = 1 / (1 + jnp.exp(-log_odds))
    doubt = confidence * jnp.exp(-log_odds)
    mean_logit = doubt * rival_logit
    summaries = [
        jnp.log1p(-runner_up),
        jnp.arcsinh(log_odds),
        confidence,
        -jnp.log(confidence) - mean_logit,  # entropy
        -log_odds - rival_logit,  # entropy among the rivals
    ]
    if evidence is None or projected is None:
        return Readings(jnp.concatenate(summaries, axis=-1), None, None)

    logit_variance = doubt * _total(rivals * logits**2) - mean_logit**2
    scores = []
    for score in (evidence.likelihood, evidence.alignment):
        lead = _total(jnp.where(is_top, score, 0)) - score
        mean_lead = _total(rivals * lead)
        covariance = doubt * (mean_logit * mean_lead - _total(rivals * lead * logits))
        summaries += [
            mean_lead,
            jnp.where(runner_up > -_FAR, -_largest(jnp.where(is_rival, -lead, -1e9)), mean_lead),
            # The change of 1 / T that best imitates adding this score to the logits.
            covariance / (logit_variance + 0.01),
        ]
        scores.append((score - score.mean(axis=-1, keepdims=True))[:, None])
    components, log_length = projected
    if for_shift:
        # How typical a row is misleads a head that has seen only clean rows, so only this one reads it.
        distance = evidence.squared_length - 2 * _total(jnp.where(is_top, evidence.likelihood, 0))
        top_alignment = _total(jnp.where(is_top, evidence.alignment, 0))
        summaries += [top_alignment, _largest(evidence.alignment), jnp.log(jnp.maximum(distance, 1e-3)), log_length]
    return Readings(
        jnp.concatenate(summaries, axis=-1),
        components[:, :_DETECTOR_COMPONENTS] if for_shift else None,
        jnp.concatenate(scores, axis=1) if fused else None,
    )
