"""Ensemble temperature scaling (Zhang, Kailkhura and Han): a mix of the tempered, the original and the uniform."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.cross_validation.cross_fitting import cross_fitted
from adats_jax.calibrators.methods.baselines.solving import Rows, calibration_rows, minimise
from adats_jax.calibrators.scaling import Features, LogitMap, Logits, weights_record
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.numerics.softmax import MASKED, at_labels, centre, softmax, tempered_softmax
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, namespace

_START = (0.0, -3.0, -5.0)  # The logits of the shares: nearly the one temperature.


def _members(logits: Logits, temperature: NumpyOrJax) -> list[NumpyOrJax]:
    """The three distributions that are mixed."""
    is_possible = (centre(logits) > MASKED).astype("float32")
    tempered = tempered_softmax(temperature, logits)
    original = softmax(centre(logits))
    uniform = is_possible / is_possible.sum(axis=1, keepdims=True)
    return [tempered, original, uniform]


@weights_record
class EnsembleTemperature(LogitMap, kind="ensemble-temperature", takes_numpy=True):
    shares: Float[Stored, "3"]

    @property
    def keeps_class(self) -> bool:
        return True

    def mapped(self, logits: Logits, features: Features | None) -> Logits:
        members = _members(logits, self.temperature)
        return namespace(logits).log(sum(self.shares[index] * one for index, one in enumerate(members)))


def _loss(share_logits: jax.Array, rows: Rows) -> jax.Array:
    return -rows.weights @ jnp.log(rows.inputs @ jax.nn.softmax(share_logits) + 1e-30)


def _fit(task: Task) -> Fitted:
    outputs = calibration_rows(task)
    at_label = [at_labels(one, outputs.labels) for one in _members(outputs.logits, task.temperature)]
    rows = Rows.of(outputs, np.stack(at_label, axis=1))._replace(is_masked=None)

    def fit(subset: Rows) -> EnsembleTemperature:
        return EnsembleTemperature(task.temperature, softmax(minimise(_loss, float32(_START), subset)))

    scaler = fit(rows)
    tempered, original, uniform = scaler.shares
    note = (
        f"It mixes three sets of probabilities: {tempered:.1%} temperature-scaled, {original:.1%} original and "
        f"{uniform:.1%} uniform."
    )
    return cross_fitted(task, task.fitted(scaler, note), lambda chosen: fit(rows.take(chosen)))


def fit_ensemble(tasks: list[Task]) -> list[Fitted]:
    return list(map(_fit, tasks))
