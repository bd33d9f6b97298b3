"""One temperature for all rows: by NLL, and by the paper's grid search on ECE."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from adats_jax.calibrators.scaling import Logits, Scaler, Scaling, centre, scale, unmasked, weights_record
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.metrics import ece
from adats_jax.metrics.sums import masked_mean
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.runtime.sharding import place_rows

_SEARCH_FACTOR = 1e4  # The search reaches this far either side of the logits' own scale.
_ECE_GRID = np.arange(1, 101, dtype=np.float32) / 10


@weights_record
class OneTemperature(Scaler, kind="one-temperature"):
    temperature: Float[Array, ""]

    def __call__(self, logits: Logits, features: Any, key: Array | None = None) -> Scaling:
        return Scaling(jnp.broadcast_to(self.temperature, logits.shape[:1]))


def one_temperature(temperature: float) -> OneTemperature:
    return OneTemperature(jax.device_put(np.float32(temperature)))


@jax.jit
def _minimise_nll(logits: Logits, labels: Array, mask: Array, typical_margin: Array) -> Array:
    """Newton's method on 1 / T, in which NLL is convex; it bisects when a step leaves the bracket."""
    logits = centre(logits) / typical_margin
    finite = unmasked(logits)
    label_logit = jnp.take_along_axis(finite, labels[:, None], axis=1)[:, 0]

    def improve(state: tuple) -> tuple:
        inverse, low, high, _, steps = state
        weight = jnp.exp(logits * inverse)
        total = weight.sum(axis=1)
        mean = (weight * finite).sum(axis=1) / total
        slope = masked_mean(mean - label_logit, mask)
        curvature = masked_mean((weight * finite**2).sum(axis=1) / total - mean**2, mask)
        low, high = jnp.where(slope < 0, inverse, low), jnp.where(slope > 0, inverse, high)
        newton = jnp.where(slope == 0, inverse, inverse - slope / curvature)
        following = jnp.where((newton >= low) & (newton <= high), newton, jnp.sqrt(low * high))
        return following, low, high, jnp.abs(following / inverse - 1), steps + 1

    start = (*jnp.array([2, 1 / _SEARCH_FACTOR, _SEARCH_FACTOR, 1], jnp.float32), 0)
    inverse, *_ = jax.lax.while_loop(lambda state: (state[3] > 1e-5) & (state[4] < 60), improve, start)
    return typical_margin / inverse


def _typical_margin(logits: np.ndarray) -> np.float32:
    top_two = np.partition(logits[:: max(1, len(logits) // 256)], -2, axis=1)[:, -2:]
    margins = top_two[:, 1] - top_two[:, 0]
    margins = margins[(margins > 0) & (margins < 1e8)]
    return np.float32(np.median(margins) if len(margins) else 1)


def best_temperature(outputs: ClassifierOutputs) -> float:
    (logits, labels), mask = place_rows((outputs.logits, outputs.labels))
    return float(_minimise_nll(logits, labels, mask, _typical_margin(outputs.logits)))


def fit_by_nll(tasks: list[Task]) -> list[Fitted]:
    return [task.fitted(one_temperature(task.summary.temperature)) for task in tasks]


@functools.partial(jax.jit, static_argnames="bins")
def _ece_on_grid(logits: Logits, labels: Array, mask: Array, bins: int) -> Array:
    centred = centre(logits)
    return jax.lax.map(lambda value: ece(jax.nn.softmax(scale(centred, value)), labels, mask, bins), _ECE_GRID)


def fit_by_ece(tasks: list[Task], bins: int) -> list[Fitted]:
    fitted = []
    for task in tasks:
        (logits, labels), mask = place_rows((task.rows.clean.logits, task.rows.clean.labels))
        best = int(np.argmin(np.asarray(_ece_on_grid(logits, labels, mask, bins))))
        notes = ["The best temperature is at the end of the grid, 0.1 to 10."] * (best in (0, len(_ECE_GRID) - 1))
        fitted.append(task.fitted(one_temperature(_ECE_GRID[best]), *notes, temperature=(best + 1) / 10))
    return fitted
