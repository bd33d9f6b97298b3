"""The stack: log p + a weighted sum of readings + a bias for each class, fitted by penalised NLL, which is convex.

Arrays here are (rows, tasks, classes). A multi-label problem has a task for each label; any other has one.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from adats_jax.outputs.softmax import Logits, at_labels, exp_of, log_softmax
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.records import Numbers, namespace, single, weights_record

LOWEST_LOG = -30.0
_WEIGHT_PENALTY = 1.0  # On a weight in units of its reading's spread.
_BIAS_PENALTIES = (0.3, 100.0)
_MAX_STEPS = 30
_ENOUGH_NATS = 0.02


def logit_readings(logs: Logits) -> dict[str, Any]:
    """log p, and two bends of it: p^(1/2) and p^(1/8)."""
    xp = namespace(logs)
    clipped = xp.maximum(logs, LOWEST_LOG)
    return {"log_probability": clipped, "sharp_bend": xp.exp(clipped / 2), "gentle_bend": xp.exp(clipped / 8)}


@weights_record
class Stack:
    weights: dict[str, Numbers]
    bias: Float[Numbers, "_ _"]

    def correction(self, readings: dict[str, Any]) -> Logits:
        return sum((weight * readings[name] for name, weight in sorted(self.weights.items())), self.bias)


class _Problem(NamedTuple):
    logs: np.ndarray
    readings: np.ndarray  # Stacked on a first axis, in units of their spread.
    labels: np.ndarray
    penalties: np.ndarray
    is_bounded: np.ndarray

    def correction(self, parameters: np.ndarray) -> np.ndarray:
        weights, bias = np.split(single(parameters), [len(self.readings)])
        return np.tensordot(weights, self.readings, 1) + bias.reshape(self.logs.shape[1:])

    def loss(self, parameters: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(self.logs + self.correction(parameters))
        nll = -weights.astype(np.float64) @ at_labels(logs, self.labels).sum(axis=1)
        return nll + 0.5 * self.penalties @ parameters**2, exp_of(np.maximum(logs, LOWEST_LOG))

    def gradient(self, parameters: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
        errors = (probabilities - (self.labels[..., None] == np.arange(self.logs.shape[-1]))) * weights[:, None, None]
        of_weights = self.readings.reshape(len(self.readings), -1) @ errors.ravel()
        return np.concatenate([of_weights, errors.sum(axis=0).ravel()]) + self.penalties * parameters

    def hessian(self, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Of the NLL: the covariance, under the probabilities, of the readings and the one-hot class."""
        weighted, count = probabilities * weights[:, None, None], len(self.readings)
        centred = self.readings - np.einsum("prtc,rtc->prt", self.readings, probabilities)[..., None]
        spread = centred * weighted
        among = spread.reshape(count, -1) @ centred.reshape(count, -1).T
        across = spread.sum(axis=1).reshape(count, -1)
        overlaps = weighted.transpose(1, 2, 0) @ probabilities.transpose(1, 0, 2)
        classes = linalg.block_diag(*(np.diag(overlap.sum(axis=1, dtype="f8")) - overlap for overlap in overlaps))
        return np.block([[among, across], [across.T, classes]])

    def solve(self, start: np.ndarray, weights: np.ndarray, fixed: np.ndarray | None = None) -> tuple[np.ndarray, Any]:
        """Newton's method, keeping bounded weights at 0 or more. A `fixed` Hessian serves while it serves well."""
        parameters, hessian, (loss, probabilities) = start, fixed, self.loss(start, weights)
        for step in with_progress(range(_MAX_STEPS), "Weighing the evidence"):
            if fixed is None or step % 6 == 5:
                hessian = self.hessian(probabilities, weights)
            gradient = self.gradient(parameters, probabilities, weights)
            direction, free = np.zeros_like(start), ~(self.is_bounded & (parameters <= 0) & (gradient > 0))
            direction[free] = np.linalg.solve((hessian + np.diag(self.penalties))[np.ix_(free, free)], gradient[free])
            if gradient @ direction < _ENOUGH_NATS:
                break
            for size in 0.5 ** np.arange(12):
                trial = parameters - size * direction
                trial[self.is_bounded & (trial < 0)] = 0
                if (result := self.loss(trial, weights))[0] < loss:
                    parameters, (loss, probabilities) = trial, result
                    break
            else:
                break
        return parameters, hessian


def _bias_penalty(probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Empirical Bayes: one over the variance of the biases that the class counts suggest, beyond chance."""
    surplus = np.tensordot(weights, (labels[..., None] == np.arange(probabilities.shape[-1])) - probabilities, 1)
    chance = np.tensordot(weights, probabilities * (1 - probabilities), 1)
    variance = (surplus**2 - chance).sum() / (np.square(chance).sum() + 1e-9)
    return float(np.clip(1 / max(variance, 1e-9), *_BIAS_PENALTIES))


def fit_stack(
    logs: np.ndarray,
    readings: dict[str, Any],
    evidence: Collection[str],
    labels: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    bias_penalty: float | None = None,
) -> tuple[Stack, list[Stack]]:
    """The stack of all rows, and for each fold that of the other folds.

    The weight of `evidence` cannot be negative. Leaving a row out tilts its evidence against its own label,
    and a negative weight could read the label from that.
    """
    probabilities, values = exp_of(logs), np.stack(list(readings.values()))
    values -= np.einsum("prtc,rtc->prt", values, probabilities)[..., None]
    spreads = np.sqrt(np.einsum("prtc,prtc,rtc->p", values, values, probabilities) / labels.size + 1e-8)
    values /= spreads[:, None, None, None]
    penalties = np.repeat(
        [_WEIGHT_PENALTY, bias_penalty or _bias_penalty(probabilities, labels, weights)], [len(values), logs[0].size]
    )
    is_bounded = np.concatenate([[name in evidence for name in readings], np.zeros(logs[0].size, bool)])
    problem = _Problem(logs, values, labels, penalties, is_bounded)
    best, hessian = problem.solve(np.zeros(len(penalties)), weights)
    solutions = [best]
    for fold in with_progress(range(folds.max() + 1), "Cross-validating"):
        others = weights * (folds != fold)
        solutions.append(problem.solve(best, others, hessian * (others.sum() / weights.sum()))[0])
    whole, *by_fold = (
        Stack(
            dict(zip(readings, map(single, solution[: len(values)] / spreads), strict=True)),
            single(solution[len(values) :]).reshape(logs.shape[1:]),
        )
        for solution in solutions
    )
    return whole, by_fold


def out_of_fold(stacks: list[Stack], readings: dict[str, Any], folds: np.ndarray) -> np.ndarray:
    """Each row's correction, from the stack that left out its fold."""
    correction = np.empty((len(folds), *stacks[0].bias.shape), np.float32)
    for fold, stack in enumerate(stacks):
        correction[folds == fold] = stack.correction({name: one[folds == fold] for name, one in readings.items()})
    return correction
