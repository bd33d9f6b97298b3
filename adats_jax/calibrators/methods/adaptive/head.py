"""The head of `adats`: a bounded residual on log T that starts at zero, trained on cross-entropy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from adats_jax.calibrators.methods.adaptive.layers import Hidden, draw_batches, minimise, new_hidden, zeros
from adats_jax.calibrators.methods.adaptive.readings import Readings
from adats_jax.calibrators.scaling import Logits, centre, cross_entropy, matmul, scale, weights_record

_HIDDEN = 32
_DETECTOR_HIDDEN = 64
_STEPS = 200
_BATCH = 256
_RATE = 0.015
_MAX_LOG_RESIDUAL = 1.5
_MAX_DEVIATIONS = 3.0  # Readings are clipped here, so that the head never extrapolates.
_SCORE_GAIN = 2.0  # Lets a fusion weight reach its size within the steps that Adam has.
# Penalties are divided by the rows, as a prior would be: the fewer the rows, the nearer to one temperature.
_PENALTY = 15.0
_DETECTOR_PENALTY = 3.0
_BIAS_PENALTY = 10.0
_FUSION_PENALTY = 1.0


@weights_record
class Standardiser:
    mean: Array | np.ndarray
    inverse_scale: Array | np.ndarray

    def __call__(self, values: Array) -> Array:
        return jnp.clip((values - self.mean) * self.inverse_scale, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)


def _standardiser(values: np.ndarray) -> Standardiser:
    spread = values.std(axis=0, dtype=np.float64)
    inverse_scale = np.where(spread > 1e-4, 1 / np.maximum(spread, 1e-4), 0)
    return Standardiser(values.mean(axis=0, dtype=np.float64).astype(np.float32), inverse_scale.astype(np.float32))


@weights_record
class Scales:
    """The units of the readings, shared by every fold's head."""

    summaries: Standardiser
    components: Standardiser | None = None
    class_scores: Float[Array, "2 1"] | None = None

    def __call__(self, readings: Readings) -> Readings:
        summaries, components, scores = readings
        return Readings(
            self.summaries(summaries),
            None if self.components is None or components is None else self.components(components),
            None if self.class_scores is None or scores is None else scores * self.class_scores,
        )


def fit_scales(readings: Readings) -> Scales:
    summaries, components, scores = jax.device_get(readings)
    if scores is not None:
        size = np.sqrt(np.square(scores[:: max(1, len(scores) // 2048)]).mean(axis=(0, 2)))
        scores = (_SCORE_GAIN / np.maximum(size, 1e-4))[:, None].astype(np.float32)
    return Scales(_standardiser(summaries), None if components is None else _standardiser(components), scores)


@weights_record
class Regressor:
    """A linear map and a hidden layer, side by side."""

    linear: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]
    hidden: Hidden

    def __call__(self, values: Array, activation: object = jnp.tanh) -> Array:
        return matmul(values, self.linear) + self.bias + self.hidden(values, activation)  # type: ignore[arg-type]

    def squared_size(self, inner_weight: float) -> Array:
        return jnp.square(self.linear).sum() + self.hidden.squared_size(inner_weight)


def _new_regressor(inputs: int, hidden: int, outputs: int, rng: np.random.Generator) -> Regressor:
    return Regressor(zeros(inputs, outputs), zeros(outputs), new_hidden(inputs, hidden, outputs, rng))


@weights_record
class Head:
    """With a detector, `residual` has a second output, which counts as far as the row looks perturbed."""

    residual: Regressor
    detector: Regressor | None = None
    fusion: Float[Array, "2 1"] | None = None
    class_bias: Float[Array, " classes"] | None = None

    def perturbed_log_odds(self, readings: Readings) -> Array:
        assert self.detector is not None
        seen = [part for part in (readings.summaries, readings.components) if part is not None]
        return self.detector(jnp.concatenate(seen, axis=-1), lambda values: jnp.maximum(values, 0))

    def log_residual(self, readings: Readings) -> Float[Array, " rows"]:
        outputs = self.residual(readings.summaries)
        if self.detector is not None:
            perturbed = jax.nn.sigmoid(jax.lax.stop_gradient(self.perturbed_log_odds(readings)))
            outputs = outputs[:, :1] + perturbed * outputs[:, 1:]
        return _MAX_LOG_RESIDUAL * jnp.tanh(outputs.sum(axis=-1) / _MAX_LOG_RESIDUAL)

    def correction(self, readings: Readings) -> Logits | None:
        if self.fusion is None or self.class_bias is None or readings.class_scores is None:
            return self.class_bias
        return (readings.class_scores * self.fusion).sum(axis=1) + self.class_bias

    def penalty(self) -> Array:
        total = _PENALTY * self.residual.squared_size(0.1)
        if self.detector is not None:
            total += _DETECTOR_PENALTY * self.detector.squared_size(1.0)
        if self.fusion is not None:
            total += _FUSION_PENALTY * jnp.square(self.fusion).sum()
        if self.class_bias is not None:
            total += _BIAS_PENALTY * jnp.square(self.class_bias).sum()
        return total


@jax.jit
def _fit_folds(
    start: Head, scales: Scales, rows: tuple[Logits, Array, Readings], batches: Array, count: Array, temperature: Array
) -> Head:
    def loss(head: Head, indices: Array) -> Array:
        logits, labels, readings = jax.tree.map(lambda column: column[indices], rows)
        readings = scales(readings)
        row_temperature = temperature * jnp.exp(head.log_residual(readings))
        total = cross_entropy(scale(centre(logits), row_temperature, head.correction(readings)), labels).mean()
        if head.detector is not None:
            total += optax.sigmoid_binary_cross_entropy(
                head.perturbed_log_odds(readings)[:, 0], indices >= count
            ).mean()
        return total + head.penalty() / count

    return jax.vmap(lambda fold_batches: minimise(loss, start, fold_batches, _RATE))(batches)


def fit_heads(
    scales: Scales,
    rows: tuple[Logits, Array, Readings],
    pools: list[np.ndarray],
    count: int,
    copies: int,
    perturbed_share: float,
    temperature: float,
    fused: bool,
    rng: np.random.Generator,
) -> Head:
    """One head for each pool of row indices. `rows` holds `count` clean rows, then each perturbed copy of them."""
    logits, _, readings = rows
    width = readings.summaries.shape[1]
    seen = width + (0 if readings.components is None else readings.components.shape[1])
    start = Head(
        _new_regressor(width, _HIDDEN, 2 if copies else 1, rng),
        _new_regressor(seen, _DETECTOR_HIDDEN, 1, rng) if copies else None,
        None if readings.class_scores is None else zeros(2, 1),
        zeros(logits.shape[1]) if fused else None,
    )
    steps, perturbed = (2 * _STEPS, int(_BATCH * perturbed_share)) if copies else (_STEPS, 0)
    batches = []
    for clean in pools:
        parts = [draw_batches(clean, steps, _BATCH - perturbed, rng)]
        if copies:
            pool = (clean + count * np.arange(1, copies + 1)[:, None]).ravel()
            parts.append(draw_batches(pool, steps, perturbed, rng))
        batches.append(np.concatenate(parts, axis=1))
    return jax.device_get(_fit_folds(start, scales, rows, np.stack(batches), np.int32(count), np.float32(temperature)))
