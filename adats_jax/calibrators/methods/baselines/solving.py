"""What the baselines share: their rows, their limit, and L-BFGS on a jitted loss."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from adats_jax.calibrators.task import Task
from adats_jax.errors import InputError, warn
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import FAR, MASKED, Logits, centre, log_softmax
from adats_jax.runtime.chunks import pad_rows, round_up
from adats_jax.runtime.forking import refuse_if_forked
from adats_jax.runtime.records import NumpyOrJax, float32, namespace
from adats_jax.statistics.effective_size import effective_weights

MAX_CLASSES = 1024  # A fit holds all its rows at once, and Dirichlet calibration a weight for each pair of classes.
_MAX_STEPS = 300
_TOLERANCE = 1e-6  # On the fall of the loss in a step, as a share of it: near the rounding of float32.
_ROW_BLOCK = 512  # Rows are padded to a multiple of this, so that folds share one compiled program.


def calibration_rows(task: Task) -> ClassifierOutputs:
    """The task's sample without its features, which no baseline reads."""
    clean = task.sample.clean
    if clean.num_classes > MAX_CLASSES:
        raise InputError(
            f"{task.summary.method} takes up to {MAX_CLASSES:,} classes, and there are {clean.num_classes:,}"
        )
    return ClassifierOutputs(clean.logits, clean.labels, groups=clean.groups, weights=clean.weights)


def warn_of_absent_classes(task: Task) -> list[str]:
    """Warn of classes with no rows, for a method that has weights for each. Returns the warning as summary notes."""
    clean = task.sample.clean
    absent = np.flatnonzero(np.bincount(clean.labels, clean.row_weights, clean.num_classes) == 0)
    if not len(absent):
        return []
    first = absent[0] if clean.class_names is None else clean.class_names[absent[0]]
    which = f"class {first}" if len(absent) == 1 else f"{len(absent):,} classes, such as {first}"
    note = f"There are no calibration rows of {which}. {task.summary.method} will hardly ever predict such a class."
    warn(note)
    return [note]


def finite_logs(logits: Logits, temperature: NumpyOrJax) -> Logits:
    """The classifier's log-probabilities over the one temperature, which gives them a known scale."""
    return namespace(logits).maximum(log_softmax(centre(logits)) / temperature, -FAR)


class Rows(NamedTuple):
    """What a baseline's loss reads. `inputs` is any pytree of arrays with an entry for each row."""

    inputs: Any
    is_masked: Any
    labels: Any
    weights: Any  # They add up to the effective size, so that a loss can be set against a prior.

    @classmethod
    def of(cls, outputs: ClassifierOutputs, inputs: Any) -> "Rows":
        return cls(inputs, centre(outputs.logits) == MASKED, outputs.labels, effective_weights(outputs.row_weights))

    def take(self, rows: np.ndarray) -> "Rows":
        return jax.tree.map(lambda values: values[rows], self)

    def logs(self, logits: Logits) -> Logits:
        return log_softmax(jnp.where(self.is_masked, -1e4, logits))

    def nll(self, logits: Logits) -> jax.Array:
        """The weighted total of the rows' NLL."""
        is_label = self.labels[:, None] == jnp.arange(logits.shape[1])
        return -self.weights @ jnp.where(is_label, self.logs(logits), 0).sum(axis=1)


@functools.partial(jax.jit, static_argnames=("loss", "unravel"))
def _value_and_gradient(loss: Callable[..., Any], unravel: Any, flat: jax.Array, *arguments: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        value, gradient = jax.value_and_grad(lambda flat: loss(unravel(flat), *arguments))(flat)
    return jnp.append(gradient, value)


def minimise(loss: Callable[..., Any], start: Any, rows: Rows, *arguments: Any, steps: int = _MAX_STEPS) -> Any:
    """The pytree, shaped like `start`, with the lowest `loss(parameters, rows, *arguments)`."""
    from scipy.optimize import minimize

    flat, unravel = ravel_pytree(start)
    length = round_up(len(rows.labels), _ROW_BLOCK)
    refuse_if_forked()
    padded_rows = jax.tree.map(functools.partial(pad_rows, length=length), rows)
    on_device = jax.device_put((padded_rows, *arguments))

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        result = np.asarray(_value_and_gradient(loss, unravel, float32(point), *on_device), np.float64)
        return result[-1], result[:-1]

    options = {"maxiter": steps, "ftol": _TOLERANCE}
    best = minimize(evaluate, np.asarray(flat, np.float64), jac=True, method="L-BFGS-B", options=options).x
    return jax.device_get(unravel(jax.device_put(float32(best))))
