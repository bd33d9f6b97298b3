"""The gains that a summary states: over one temperature, the uncalibrated classifier, and Platt or vector scaling.

Whatever was fitted is scored out of fold, on the same folds, so that no side is flattered.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators.methods.adaptive.stacking_set import StackingSet
from adats_jax.calibrators.task import Task
from adats_jax.limits import LOWEST_SCORED_LOG
from adats_jax.numerics.softmax import Logits, PerRow, at_labels, centre, log_softmax, moments, unmasked
from adats_jax.numerics.vector_scaling import vector_scaled_out_of_fold
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import NumpyOrJax, float32, namespace
from adats_jax.statistics.effective_size import errors_for_95_percent

# The rows' spread shows the luck of the rows that were scored, and not that of the rows that were fitted on. Here they
# are the same rows. Nadeau and Bengio's correction for five folds is sqrt(1 + 5 / 4).
_FOR_OVERLAPPING_FITS = 1.5
_MAX_VECTOR_CLASSES = 256  # Its solves take the cube of twice this.


class Gain(NamedTuple):
    """The share of another method's NLL that is saved, with a 95% interval."""

    value: float
    interval: tuple[float, float]


def gain(stacking: StackingSet, baseline_nll: np.ndarray, nll: np.ndarray) -> Gain:
    """From each row's NLL under both."""
    weights = stacking.weights
    baseline = max(np.average(baseline_nll, weights=weights), 1e-12)
    value = np.average(baseline_nll - nll, weights=weights) / baseline
    influences = ((1 - value) * baseline_nll - nll) / baseline  # Of each row on the ratio, by the delta method.
    error = stacking.standard_error(influences)
    half_width = _FOR_OVERLAPPING_FITS * error * errors_for_95_percent(weights, stacking.units)
    # Rounded to float32, so that the summary is the same after the calibrator has passed through `jit`.
    value, low, high = float32([value, value - half_width, min(1, value + half_width)]).tolist()
    return Gain(value, (low, high))


def _uncalibrated_nll(logits: Logits, labels: NumpyOrJax) -> PerRow:
    return -namespace(logits).maximum(at_labels(log_softmax(centre(logits)), labels), LOWEST_SCORED_LOG)


def _slope_and_curvature(temperature: NumpyOrJax, logits: Logits, labels: NumpyOrJax) -> tuple[PerRow, PerRow]:
    """The derivatives of each row's NLL at the `temperature`, by a factor on its logits."""
    xp = namespace(logits)
    centred = centre(logits)
    finite = unmasked(centred)
    of_label = at_labels(finite, labels)
    _, mean, variance = moments(centred, finite, xp.ones_like(of_label) / temperature)
    return (mean - of_label) / temperature, xp.maximum(variance, 0) / temperature**2


def _per_row(values: np.ndarray) -> np.ndarray:
    """The mean over a multi-label row's labels."""
    return values.reshape(len(values), -1).mean(axis=1, dtype=np.float64)


def _cost_of_leaving_out(stacking: StackingSet, slopes: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    """How much each row's NLL changes if one temperature is fitted without its fold.

    That temperature is one Newton step from the one of all rows, at which the `slopes` add up to 0.
    """
    changes = np.zeros(slopes.shape)
    for fold in range(stacking.folds.max() + 1):
        is_own = stacking.folds == fold
        pull = stacking.weights[is_own] @ slopes[is_own]
        step = pull / (stacking.weights[~is_own] @ curvatures[~is_own] + 1e-12)
        changes[is_own] = step * slopes[is_own] + step**2 * curvatures[is_own] / 2
    return _per_row(changes)


def _vector_nll(stacking: StackingSet, labels: np.ndarray) -> np.ndarray:
    # As the method `vector` does, it reads the classifier's own log-probabilities, over the temperature.
    temperature = stacking.temperature[..., None]
    scores = np.asarray(log_softmax(stacking.inputs[0].logs * temperature)) / temperature
    logs = vector_scaled_out_of_fold(scores, stacking.prior.bias, stacking.targets, stacking.weights, stacking.folds)
    return -_per_row(np.asarray(at_labels(logs, labels.reshape(len(labels), -1))))


class BaselineLosses(NamedTuple):
    """The NLL of each row of a stacking set under the simpler choices."""

    uncalibrated: np.ndarray
    temperature: np.ndarray
    vector: np.ndarray | None  # None if the classes are too many.

    @classmethod
    def of(cls, task: Task, stacking: StackingSet) -> "BaselineLosses":
        clean = task.sample.clean
        rows = stacking.rows
        labels = clean.labels[rows]
        uncalibrated = map_rows(_uncalibrated_nll, task.uncalibrated.logits, labels, rows=rows)
        slopes, curvatures = map_rows(
            functools.partial(_slope_and_curvature, task.temperature), clean.logits, labels, rows=rows
        )
        temperature = task.baseline.take(rows).nll + _cost_of_leaving_out(stacking, slopes, curvatures)
        has_vector = stacking.pooling is None and clean.logits.shape[-1] <= _MAX_VECTOR_CLASSES
        vector = _vector_nll(stacking, labels) if has_vector else None
        return cls(_per_row(uncalibrated), temperature, vector)

    def findings(self, stacking: StackingSet, nll: np.ndarray, is_memorised: np.ndarray) -> dict[str, Any]:
        """The fields of a `Summary`, for a method with this NLL. Remembering an input is claimed as no gain."""
        claimed = np.where(is_memorised, self.temperature, nll)
        gains = {
            "gain": gain(stacking, self.temperature, claimed),
            "gain_over_uncalibrated": gain(stacking, self.uncalibrated, claimed),
        }
        if self.vector is not None:
            gains["gain_over_vector"] = gain(stacking, self.vector, np.where(is_memorised, self.vector, nll))
        values = {name: one.value for name, one in gains.items()}
        return values | {f"{name}_interval": one.interval for name, one in gains.items()}
