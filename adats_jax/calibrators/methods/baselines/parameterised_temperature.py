"""Parameterised temperature scaling (Tomani, Cremers and Buettner): a small network reads T from the top logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.cross_validation.cross_fitting import cross_fitted
from adats_jax.calibrators.methods.baselines.solving import Rows, calibration_rows, minimise
from adats_jax.calibrators.scaling import Features, Logits, Scaler, Scaling, weights_record
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.numerics.softmax import FAR, PerRow, centre
from adats_jax.runtime.records import Stored, float32, is_jax, namespace

_TOP_LOGITS = 10  # As published.
_HIDDEN = 5  # As published, in each of two layers.
_INPUT_SCALE = 5.0  # Tempered logits span about this.
_MAX_LOG_FACTOR = 3.0  # T stays within a factor of 20.
# The precision of the prior on the weights. Out of fold, on the calibration rows of the sets in docs/results.md, 0.1
# cost 17% of NLL, and 3 was as good but left nearly one temperature.
_PENALTY = 1.0
_STEPS = 100  # It bounds the time of a fit, and was not tuned.
_Layers = dict[str, Any]


def _top_logits(tempered: Logits, count: int) -> Logits:
    """Each row's largest logits, in falling order."""
    # ONNX has `top_k` and no sort, and NumPy the reverse.
    top = jax.lax.top_k(tempered, count)[0] if is_jax(tempered) else np.sort(tempered)[:, ::-1][:, :count]
    return namespace(top).maximum(top, -FAR)


def _factor(layers: _Layers, top: Logits) -> PerRow:
    """The network: from each row's largest logits to a factor on the one temperature."""
    xp = namespace(top)
    hidden = top / _INPUT_SCALE
    for name in ("first", "second"):
        hidden = xp.maximum(hidden @ layers[f"{name}_kernel"] + layers[f"{name}_bias"], 0)
    log_factor = hidden @ layers["last_kernel"] + layers["last_bias"]
    return xp.exp(xp.clip(log_factor[:, 0], -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))


@weights_record
class ParameterisedTemperature(Scaler, kind="parameterised-temperature", takes_numpy=True):
    temperature: Float[Stored, ""]
    layers: dict[str, Stored]

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        top = _top_logits(logits / self.temperature, len(self.layers["first_kernel"]))
        return Scaling(self.temperature * _factor(self.layers, top))


def _loss(layers: _Layers, rows: Rows) -> jax.Array:
    """The squared error of the probabilities, as published."""
    tempered, top = rows.inputs
    weights = jnp.where(rows.is_masked, 0, jnp.exp(jnp.maximum(tempered / _factor(layers, top)[:, None], -FAR / 2)))
    errors = weights / weights.sum(axis=1, keepdims=True) - jax.nn.one_hot(rows.labels, tempered.shape[1])
    prior = sum(jnp.square(values).sum() for name, values in layers.items() if "kernel" in name)
    return rows.weights @ jnp.square(errors).sum(axis=1) + _PENALTY * prior / 2


def _starting_layers(inputs: int, rng: np.random.Generator) -> _Layers:
    """He's initialisation, except that the last layer is 0, so that the network starts as the one temperature."""
    layers = {}
    for name, rows, columns in (("first", inputs, _HIDDEN), ("second", _HIDDEN, _HIDDEN), ("last", _HIDDEN, 1)):
        size = 0.0 if name == "last" else 1.0
        layers[f"{name}_kernel"] = float32(rng.normal(size=(rows, columns)) * np.sqrt(2 / rows) * size)
        layers[f"{name}_bias"] = np.full(columns, 0.5 * size, np.float32)
    return layers


def _fit(task: Task) -> Fitted:
    outputs = calibration_rows(task)
    tempered = np.maximum(centre(outputs.logits) / task.temperature, -1e4)
    top = _top_logits(tempered, _TOP_LOGITS)
    rows = Rows.of(outputs, (tempered, top))
    start = _starting_layers(top.shape[1], np.random.default_rng(task.seed))

    def fit(subset: Rows) -> ParameterisedTemperature:
        return ParameterisedTemperature(task.temperature, minimise(_loss, start, subset, steps=_STEPS))

    return cross_fitted(task, task.fitted(fit(rows)), lambda chosen: fit(rows.take(chosen)))


def fit_parameterised(tasks: list[Task]) -> list[Fitted]:
    return list(map(_fit, tasks))
