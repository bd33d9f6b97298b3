"""One temperature for all rows: by NLL, and by the paper's grid search on ECE."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from adats_jax.calibrators.scaling import Logits, OneTemperature
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.metrics.calibration import equal_width_index
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.outputs.softmax import centre
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.sharding import map_arrays, row_slices

_ECE_GRID = np.arange(1, 101, dtype=np.float32) / 10
_ROWS_AT_ONCE = 2**14


def fit_by_nll(tasks: list[Task]) -> list[Fitted]:
    return [task.fitted(OneTemperature(task.temperature)) for task in tasks]


@jax.jit
def _confidence_on_grid(logits: Logits) -> Array:
    centred = centre(logits)
    return jax.lax.map(lambda temperature: 1 / jnp.exp(centred / temperature).sum(axis=1), _ECE_GRID).T


def _ece_on_grid(outputs: ClassifierOutputs, bins: int) -> np.ndarray:
    gaps, weights = np.zeros((len(_ECE_GRID), bins)), outputs.row_weights
    for part in with_progress(list(row_slices(len(outputs), _ROWS_AT_ONCE)), "Searching the grid"):
        confidence = map_arrays(_confidence_on_grid, (outputs.logits[part],))
        correct = outputs.logits[part].argmax(axis=1) == outputs.labels[part]
        cells = equal_width_index(confidence, bins) + bins * np.arange(len(_ECE_GRID))
        weighted = weights[part, None] * (confidence - correct[:, None])
        gaps += np.bincount(cells.ravel(), weighted.ravel(), gaps.size).reshape(gaps.shape)
    return np.abs(gaps).sum(axis=1)


def fit_by_ece(tasks: list[Task], bins: int) -> list[Fitted]:
    fitted = []
    for task in tasks:
        best = int(np.argmin(_ece_on_grid(task.rows.clean, bins)))
        notes = ["The best temperature is at the end of the grid, 0.1 to 10."] * (best in (0, len(_ECE_GRID) - 1))
        fitted.append(task.fitted(OneTemperature(np.asarray(_ECE_GRID[best])), *notes, temperature=(best + 1) / 10))
    return fitted
