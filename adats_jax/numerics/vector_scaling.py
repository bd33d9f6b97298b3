"""Vector scaling, cross-validated in a few passes over the rows. For two classes it is Platt scaling.

It is only a baseline for a summary, so it must be far quicker than the six fits of the method `vector`. It is solved
once, by Newton's method, and each fold's fit is one more step from there. Arrays are (rows, tasks, classes).
"""

from typing import NamedTuple

import numpy as np

from adats_jax.numerics.softmax import flushed_exp, log_softmax, softmax, unmasked
from adats_jax.numerics.softmax_regression import LOWEST_LOG
from adats_jax.runtime.records import float32

_PRECISION = 1.0  # Of the prior on each bias and each change of slope, as in the method `vector`.
_MAX_STEPS = 20
_TOLERANCE = 1e-4  # On the fall of the loss in a step, as a share of it.


class _Problem(NamedTuple):
    """softmax(logs + bias + slope * scores). Parameters are (tasks, 2 * classes): the biases, and then the slopes."""

    logs: np.ndarray
    scores: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> "_Problem":
        return _Problem(*(one[rows] for one in self))

    def calibrated_logs(self, parameters: np.ndarray) -> np.ndarray:
        bias, slopes = np.split(float32(parameters), 2, axis=-1)
        return np.asarray(log_softmax(self.logs + bias + slopes * self.scores))

    def loss(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted total NLL plus the prior's penalty, and the probabilities behind it."""
        logs = self.calibrated_logs(parameters)
        nll = -self.weights.astype(np.float64) @ np.einsum("rtc,rtc->r", unmasked(logs), self.targets)
        probabilities = np.asarray(flushed_exp(np.maximum(logs, LOWEST_LOG)))
        return float(nll + _PRECISION * np.square(parameters).sum() / 2), probabilities

    def gradient(self, probabilities: np.ndarray) -> np.ndarray:
        """That of the NLL alone."""
        errors = probabilities - self.targets
        return np.concatenate([np.tensordot(self.weights, one, 1) for one in (errors, errors * self.scores)], axis=-1)

    def hessian(self, probabilities: np.ndarray) -> np.ndarray:
        """That of the NLL alone, for each task."""
        spread = np.concatenate([probabilities, probabilities * self.scores], axis=-1)
        spread = (np.sqrt(self.weights)[:, None, None] * spread).transpose(1, 0, 2)
        hessian = -(spread.transpose(0, 2, 1) @ spread).astype(np.float64)
        # A class's own block is the sum of its overlaps with all classes, which keeps the whole positive when rounded.
        classes = self.logs.shape[-1]
        biases = np.arange(classes)
        slopes = biases + classes
        of_biases, across = np.split(-hessian[:, :, :classes].sum(axis=-1), 2, axis=-1)
        hessian[:, biases, biases] += of_biases
        hessian[:, biases, slopes] += across
        hessian[:, slopes, biases] += across
        hessian[:, slopes, slopes] += np.tensordot(self.weights, probabilities * np.square(self.scores), 1)
        return hessian


def _newton_direction(hessian: np.ndarray, gradient: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """From the NLL's derivatives, with the prior's added."""
    with_prior = hessian + _PRECISION * np.eye(hessian.shape[-1])
    return np.linalg.solve(with_prior, (gradient + _PRECISION * parameters)[..., None])[..., 0]


def _scores(logs: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What the slopes multiply. Each turns about its class's typical score, so that it says little of the bias."""
    scores = np.maximum(logs, LOWEST_LOG)
    if logs.shape[-1] == 2:  # Platt scaling reads the log-odds.
        scores = scores - scores.mean(axis=-1, keepdims=True)
    curvatures = weights[:, None, None] * (probabilities * (1 - probabilities) + 1e-6)
    return float32(scores - (curvatures * scores).sum(axis=0) / curvatures.sum(axis=0))


def vector_scaled_out_of_fold(
    logs: np.ndarray, bias: np.ndarray, targets: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Each row's log-probabilities from a fit without its fold. The search starts at softmax(logs + bias)."""
    weights = float32(weights)
    scores = _scores(logs, np.asarray(softmax(logs + bias)), weights)
    problem = _Problem(logs, scores, targets, weights)
    parameters = np.concatenate([bias, np.zeros_like(bias)], axis=-1, dtype=np.float64)
    loss, probabilities = problem.loss(parameters)
    step_size = 1.0
    for _ in range(_MAX_STEPS):
        hessian = problem.hessian(probabilities)
        gradient = problem.gradient(probabilities)
        direction = _newton_direction(hessian, gradient, parameters)
        expected_fall = (direction * (gradient + _PRECISION * parameters)).sum() / 2
        if expected_fall < _TOLERANCE * loss:
            break
        moved = parameters - step_size * direction
        new_loss, new_probabilities = problem.loss(moved)
        if new_loss < loss:
            parameters, loss, probabilities = moved, new_loss, new_probabilities
            step_size = 1.0
        else:
            step_size /= 4

    out_of_fold = np.empty_like(logs)
    gradient = problem.gradient(probabilities)
    for fold in range(folds.max() + 1):
        own = problem.take(folds == fold)
        share_of_others = 1 - own.weights.sum() / weights.sum()
        of_others = gradient - own.gradient(probabilities[folds == fold])
        direction = _newton_direction(share_of_others * hessian, of_others, parameters)
        out_of_fold[folds == fold] = own.calibrated_logs(parameters - direction)
    return out_of_fold
