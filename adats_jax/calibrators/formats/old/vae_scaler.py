"""Prediction for the `adats` and `adats-fused` calibrators of format 1: a small VAE, and a head for each fold."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from adats_jax.calibrators.scaling import Features, Logits, Scaler, Scaling, weights_record
from adats_jax.numerics.projection import Projection, length
from adats_jax.numerics.softmax import FAR

# The stored weights were fitted with these values, so they must never change.
_MAX_LOG_RESIDUAL = 1.5
_MAX_DEVIATIONS = 3.0
_DETECTOR_COMPONENTS = 128


@weights_record
class _Hidden:
    inner: Array
    bias: Array
    outer: Array

    def __call__(self, values: Array, activation: Callable[[Array], Array] = jnp.tanh) -> Array:
        return activation(values @ self.inner + self.bias) @ self.outer


@weights_record
class _Regressor:
    linear: Array
    bias: Array
    hidden: _Hidden

    def __call__(self, values: Array, activation: Callable[[Array], Array] = jnp.tanh) -> Array:
        return values @ self.linear + self.bias + self.hidden(values, activation)


@weights_record
class _Standardiser:
    mean: Array
    inverse_scale: Array

    def __call__(self, values: Array) -> Array:
        return jnp.clip((values - self.mean) * self.inverse_scale, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)


@weights_record
class _Scales:
    summaries: _Standardiser
    components: _Standardiser | None = None
    class_scores: Float[Array, "2 1"] | None = None


@weights_record
class _Encoder:
    whitening: Float[Array, "components components"]
    residual: _Hidden
    inverse_scale: Float[Array, " components"]
    class_means: Float[Array, "components classes"]

    def latents(self, components: Array) -> Array:
        whitened = components @ self.whitening
        return (whitened + self.residual(whitened)) * self.inverse_scale


@weights_record
class _Head:
    residual: _Regressor
    detector: _Regressor | None = None
    fusion: Float[Array, "folds 2 1"] | None = None
    class_bias: Float[Array, "folds classes"] | None = None

    def log_residual(self, summaries: Array, seen: Array) -> Array:
        outputs = self.residual(summaries)
        if self.detector is not None:
            perturbed = jax.nn.sigmoid(self.detector(seen, lambda values: jnp.maximum(values, 0)))
            outputs = outputs[:, :1] + perturbed * outputs[:, 1:]
        return _MAX_LOG_RESIDUAL * jnp.tanh(outputs.sum(axis=-1) / _MAX_LOG_RESIDUAL)


def _total(values: Any) -> Array:
    return values.sum(axis=-1, keepdims=True)


def _largest(values: Any) -> Array:
    return values.max(axis=-1, keepdims=True)


def _summaries(logits: Any, scores: list[Array]) -> tuple[list[Array], Array]:
    """Five numbers about the logits and three about each class score; and which class is on top."""
    possible = logits > -jnp.inf
    logits = jnp.maximum(logits, -FAR)
    is_top = jnp.arange(logits.shape[-1]) == logits.argmax(axis=-1)[:, None]
    runner_up = _largest(jnp.where(is_top, -FAR, logits))
    rival_weight = jnp.where(is_top, 0, jnp.exp(jnp.minimum(logits - runner_up, 0)))
    rivals = rival_weight / _total(rival_weight)
    rival_logit = _total(rivals * logits)
    log_odds = -runner_up - jnp.log(_total(rival_weight))
    confidence = 1 / (1 + jnp.exp(-log_odds))
    rest = confidence * jnp.exp(-log_odds)
    mean_logit = rest * rival_logit
    entropy = -jnp.log(confidence) - mean_logit
    rival_entropy = -log_odds - rival_logit
    summaries = [jnp.log1p(-runner_up), jnp.arcsinh(log_odds), confidence, entropy, rival_entropy]
    logit_variance = rest * _total(rivals * logits**2) - mean_logit**2
    for score in scores:
        lead = _total(jnp.where(is_top, score, 0)) - score
        mean_lead = _total(rivals * lead)
        least_lead = -_largest(jnp.where(possible & ~is_top, -lead, -1e9))
        covariance = rest * (mean_logit * mean_lead - _total(rivals * lead * logits))
        summaries += [
            mean_lead,
            jnp.where(runner_up > -FAR, least_lead, mean_lead),
            covariance / (logit_variance + 0.01),
        ]
    return summaries, is_top


@weights_record
class CrossFitted(Scaler, kind="cross-fitted"):
    temperature: Float[Array, ""]
    scales: _Scales
    heads: _Head
    projection: Projection | None = None
    encoder: _Encoder | None = None

    @property
    def uses_features(self) -> bool:
        return self.encoder is not None

    @property
    def keeps_class(self) -> bool:
        return self.heads.class_bias is None

    def __call__(self, logits: Logits, features: Features, key: Array | None = None) -> Scaling:
        scores: list[Any] = []
        if self.projection is not None and self.encoder is not None:
            components, log_length = map(jnp.asarray, self.projection(features))
            latents = self.encoder.latents(components)
            overlap = latents @ self.encoder.class_means
            mean_size = jnp.square(self.encoder.class_means).sum(axis=0)
            scores = [overlap - 0.5 * mean_size, overlap / (length(latents) * jnp.sqrt(mean_size + 1e-6))]
        parts, is_top = _summaries(logits / self.temperature, scores)
        if scores and self.heads.detector is not None:
            likelihood, alignment = (_total(jnp.where(is_top, score, 0)) for score in scores)
            distance = jnp.maximum(length(latents) ** 2 - 2 * likelihood, 1e-3)
            parts += [alignment, _largest(scores[1]), jnp.log(distance), log_length]
        summaries = seen = self.scales.summaries(jnp.concatenate(parts, axis=-1))
        if self.scales.components is not None:
            seen = jnp.concatenate([summaries, self.scales.components(components[:, :_DETECTOR_COMPONENTS])], axis=-1)
        log_residual = jax.vmap(lambda head: head.log_residual(summaries, seen))(self.heads).mean(axis=0)
        correction = None if self.heads.class_bias is None else self.heads.class_bias.mean(axis=0)
        if self.heads.fusion is not None and self.scales.class_scores is not None:
            weights = self.heads.fusion.mean(axis=0) * self.scales.class_scores
            for index, score in enumerate(scores):
                correction += weights[index] * (score - score.mean(axis=-1, keepdims=True))
        return Scaling(self.temperature * jnp.exp(log_residual), correction)
