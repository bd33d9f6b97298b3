"""Logistic regressions on the log-probabilities: vector scaling, Platt scaling and Dirichlet calibration."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.cross_validation.cross_fitting import cross_fitted, deal_folds
from adats_jax.calibrators.methods.baselines.solving import (
    Rows,
    calibration_rows,
    finite_logs,
    minimise,
    warn_of_absent_classes,
)
from adats_jax.calibrators.scaling import Features, LogitMap, Logits, weights_record
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.numerics.softmax import log_softmax, softmax
from adats_jax.runtime.records import NumpyOrJax, Stored, float32

# The precision of the prior on slopes and biases, about the one temperature. It keeps those of a class without
# mistakes finite. Out of fold, on CLINC's calibration rows, 0.1 cost 13% of NLL.
_WEAK_PENALTY = 1.0
_OFF_DIAGONAL_PENALTIES = (1e4, 1e3, 1e2, 1e1, 1.0)  # From nearly none of those weights to nearly free ones.


@weights_record
class Linear(LogitMap, kind="linear", takes_numpy=True):
    slopes: Float[Stored, " classes"]
    bias: Float[Stored, " classes"]
    off_diagonal: Float[Stored, "classes classes"] | None = None

    def mapped(self, logits: Logits, features: Features | None) -> Logits:
        return _logits(finite_logs(logits, self.temperature), self.slopes, self.bias, self.off_diagonal)


class _Scales(NamedTuple):
    """A preconditioner. L-BFGS sees each parameter in units of about its standard error, so it needs few steps."""

    centres: NumpyOrJax  # Each class's mean log-probability, weighted by curvature. Its slope turns about this point.
    means: NumpyOrJax  # Each class's mean log-probability over all rows. The off-diagonal weights turn about these.
    units: Any  # The standard errors of the slopes, the bias and any off-diagonal weights.
    penalty: NumpyOrJax  # The precision of the prior on the off-diagonal weights.

    @classmethod
    def of(cls, rows: Rows, penalty: float | None) -> "_Scales":
        logs = rows.inputs
        probabilities = softmax(rows.inputs)
        curvature = rows.weights[:, None] * (probabilities * (1 - probabilities) + 1e-6)
        totals = curvature.sum(axis=0)
        centres = (curvature * logs).sum(axis=0) / totals
        means = np.average(logs, axis=0, weights=rows.weights)
        precisions = [(curvature * np.square(logs - centres)).sum(axis=0) + 1, totals + 1]
        if penalty is not None:
            precisions.append(np.square(logs - means).T @ curvature + penalty)
        return cls(float32(centres), float32(means), [float32(one**-0.5) for one in precisions], float32(penalty or 0))

    def changes(self, parameters: list[Any]) -> list[Any]:
        """How far the weights are from one temperature's: slopes of 1, and a bias and off-diagonal weights of 0."""
        slopes, bias, *matrix = (one * unit for one, unit in zip(parameters, self.units, strict=True))
        return [slopes, bias, *(one * (1 - np.eye(len(slopes), dtype=np.float32)) for one in matrix)]

    def weights(self, parameters: list[Any]) -> list[Any]:
        """The slopes, the bias and any off-diagonal weights, as `Linear` holds them."""
        slopes, bias, *matrix = self.changes(parameters)
        return [1 + slopes, bias - slopes * self.centres - sum(self.means @ one for one in matrix), *matrix]


def _logits(logs: Logits, slopes: NumpyOrJax, bias: NumpyOrJax, off_diagonal: NumpyOrJax | None = None) -> Logits:
    return logs * slopes + bias + (0 if off_diagonal is None else logs @ off_diagonal)


def _loss(parameters: list[Any], rows: Rows, scales: _Scales) -> jax.Array:
    slopes, bias, *matrix = (jnp.square(one).sum() / 2 for one in scales.changes(parameters))
    prior = _WEAK_PENALTY * (slopes + bias) + scales.penalty * sum(matrix)
    return rows.nll(_logits(rows.inputs, *scales.weights(parameters))) + prior


def _solve(rows: Rows, penalty: float | None) -> list[np.ndarray]:
    """The best weights: of vector scaling if `penalty` is None, and otherwise of Dirichlet calibration."""
    scales = _Scales.of(rows, penalty)
    return scales.weights(minimise(_loss, jax.tree.map(np.zeros_like, scales.units), rows, scales))


def _platt_loss(parameters: jax.Array, rows: Rows) -> jax.Array:
    log_odds, targets = rows.inputs
    scaled = parameters[0] * log_odds + parameters[1]
    return rows.weights @ (jax.nn.softplus(scaled) - targets * scaled)


def _solve_platt(rows: Rows) -> list[np.ndarray]:
    """Platt scaling for two classes, with Platt's targets, which count one more row of each outcome in each class."""
    negatives, positives = np.bincount(rows.labels, rows.weights, 2)
    targets = float32([1 / (negatives + 2), (positives + 1) / (positives + 2)])[rows.labels]
    weights = rows.weights * ~rows.is_masked.any(axis=1)
    log_odds = rows.inputs[:, 1] - rows.inputs[:, 0]
    slope, bias = minimise(_platt_loss, float32([1, 0]), rows._replace(inputs=(log_odds, targets), weights=weights))
    return [float32([slope, slope]), float32([0, bias])]


def _rows(task: Task) -> Rows:
    outputs = calibration_rows(task)
    return Rows.of(outputs, finite_logs(outputs.logits, task.temperature))


def _fit_vector(task: Task) -> Fitted:
    rows = _rows(task)

    def fit(subset: Rows) -> Linear:
        is_binary = subset.inputs.shape[1] == 2
        weights = _solve_platt(subset) if is_binary else _solve(subset, penalty=None)
        return Linear(task.temperature, *weights)

    fitted = task.fitted(fit(rows), *warn_of_absent_classes(task))
    return cross_fitted(task, fitted, lambda chosen: fit(rows.take(chosen)))


def _choose_penalty(task: Task, rows: Rows) -> float:
    """The off-diagonal penalty. It is weakened for as long as a fit on three folds does better on the other two."""
    folds = deal_folds(task)
    if folds is None:
        return _OFF_DIAGONAL_PENALTIES[0]
    fitted_on = rows.take(folds >= 2)
    held_out = rows.take(folds < 2)
    best_nll = np.inf
    best_penalty = 0.0
    for penalty in _OFF_DIAGONAL_PENALTIES:
        logits = _logits(held_out.inputs, *_solve(fitted_on, penalty))
        logs = log_softmax(np.where(held_out.is_masked, -1e4, logits))
        nll = -held_out.weights @ logs[np.arange(len(logs)), held_out.labels]
        if nll >= best_nll:
            break
        best_nll = nll
        best_penalty = penalty
    return best_penalty


def _fit_dirichlet(task: Task) -> Fitted:
    rows = _rows(task)
    penalty = _choose_penalty(task, rows)

    def fit(subset: Rows) -> Linear:
        return Linear(task.temperature, *_solve(subset, penalty))

    note = f"The L2 penalty on its off-diagonal weights, which link one class to another, is {penalty:g}."
    fitted = task.fitted(fit(rows), note, *warn_of_absent_classes(task))
    return cross_fitted(task, fitted, lambda chosen: fit(rows.take(chosen)))


def fit_vector(tasks: list[Task]) -> list[Fitted]:
    return list(map(_fit_vector, tasks))


def fit_dirichlet(tasks: list[Task]) -> list[Fitted]:
    return list(map(_fit_dirichlet, tasks))
