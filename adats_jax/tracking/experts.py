"""The experts: softmax regressions on top of the frozen log-probabilities, whose parameters drift.

Each period the parameters decay towards 0 and gain noise, as in an Ornstein-Uhlenbeck process. The belief about
them is a Gaussian, which a period's labels update by Newton's method (a Laplace filter). The likelihood is
conditional on scores and features, so choosing rows by those does not bias it.
"""

import itertools
from typing import NamedTuple

import numpy as np

from adats_jax.numerics.softmax import log_softmax
from adats_jax.runtime.records import float32

# These four were set on the development streams of docs/results.md. Halving or doubling one moves NLL by under 1%.
_MEMORIES = (0.7, 0.95, 0.995)  # The share of a parameter that lasts from one period to the next.
_DEVIATIONS = (0.4, 2.5)  # Of a class's bias, in the long run.
_SLOPE_DEVIATION, _COMPONENT_DEVIATION = 0.3, 0.3  # As a share of that.
_MAX_COMPONENTS = 16
_MAX_COEFFICIENTS = 160  # For one expert. An update takes time as the square of this.
_MAX_STEPS, _MAX_HALVINGS = 15, 12  # Newton's method needs more than four steps only after a sudden change.
_TOLERANCE = 0.25  # On the Newton decrement, in nats: under the half nat that one parameter overfits.
_RIDGE = 1e-5  # On the Hessian's diagonal blocks, relatively. It outweighs the rounding of float32.


class Belief(NamedTuple):
    """For each expert of a family: the slope, and then the coefficients of each class in turn."""

    means: np.ndarray
    covariances: np.ndarray


class Examples(NamedTuple):
    """Rows of one period to learn from."""

    logs: np.ndarray  # The frozen calibrator's floored log-probabilities.
    covariates: np.ndarray
    targets: np.ndarray  # One-hot labels, or for an anchor the frozen probabilities.
    weights: np.ndarray


def component_count(classes: int) -> int:
    return min(_MAX_COMPONENTS, _MAX_COEFFICIENTS // classes - 1)


class Family:
    """Experts that read the first `width` covariates: one for each memory and deviation.

    Only the commonest classes have coefficients of their own. The rest are pooled, at 0.
    """

    def __init__(self, class_shares: np.ndarray, width: int) -> None:
        self._width, self._classes = width, len(class_shares)
        self._own = np.sort(np.argsort(-class_shares, kind="stable")[: _MAX_COEFFICIENTS // width])
        self._memories, deviations = np.array(list(itertools.product(_MEMORIES, _DEVIATIONS))).T
        of_a_class = np.r_[1, np.full(width - 1, _COMPONENT_DEVIATION)]
        deviations = np.outer(deviations, np.r_[_SLOPE_DEVIATION, np.tile(of_a_class, len(self._own))])
        self.prior = Belief(np.zeros_like(deviations), deviations[:, None] ** 2 * np.eye(deviations.shape[1]))

    def forecast(self, belief: Belief, periods: int) -> Belief:
        kept = self._memories[:, None] ** periods
        added = (1 - kept[..., None] ** 2) * self.prior.covariances
        return Belief(kept * belief.means, kept[..., None] ** 2 * belief.covariances + added)

    def coefficients(self, parameters: np.ndarray, width: int) -> np.ndarray:
        """As a `Mixture` of `width` covariates holds them."""
        dense = np.zeros((len(parameters), width, self._classes), np.float32)
        dense[:, : self._width, self._own] = parameters[:, 1:].reshape(len(dense), -1, self._width).transpose(0, 2, 1)
        return dense

    def _nll(self, parameters: np.ndarray, rows: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Also gives the log-probabilities, as (experts, rows, classes)."""
        shifts = rows.covariates @ self.coefficients(parameters, self._width)
        logs = np.asarray(log_softmax(float32(1 + parameters[:, :1, None]) * rows.logs + shifts))
        return -np.einsum("erc,rc->er", logs, rows.targets).astype(np.float64) @ rows.weights, logs

    def _derivatives(self, logs: np.ndarray, rows: Examples) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Hessian of each expert's NLL."""
        (experts, size), width, weights = self.prior.means.shape, self._width, float32(rows.weights)[:, None]
        probabilities = np.exp(np.maximum(logs, -30))  # Products of smaller ones would be slow denormal numbers.
        centred = rows.logs - np.einsum("erc,rc->er", probabilities, rows.logs)[..., None]

        def along_parameters(by_class: np.ndarray) -> np.ndarray:
            of_coefficients = (by_class.transpose(0, 2, 1) @ rows.covariates)[:, self._own].reshape(experts, -1)
            return np.column_stack([np.einsum("erc,erc->e", by_class, centred), of_coefficients])

        gradient = along_parameters((probabilities - rows.targets) * weights)
        hessian, scaled = np.zeros((experts, size, size)), np.sqrt(weights) * rows.covariates
        hessian[:, 0] = hessian[:, :, 0] = along_parameters(probabilities * centred * weights)
        spread = (probabilities[..., self._own, None] * scaled[:, None]).reshape(experts, len(scaled), -1)
        hessian[:, 1:, 1:] = -spread.transpose(0, 2, 1) @ spread
        block = 1 + np.arange(size - 1).reshape(-1, width)
        within = (spread.transpose(0, 2, 1) @ scaled).reshape(experts, -1, width, width)
        hessian[:, block[:, :, None], block[:, None, :]] += (1 + _RIDGE) * within
        return gradient, hessian

    def update(self, belief: Belief, rows: Examples) -> Belief:
        """The mode of the posterior, and the inverse of its curvature there."""
        rows, precision = rows._replace(covariates=rows.covariates[:, : self._width]), np.linalg.inv(belief.covariances)

        def objective(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            (nll, logs), moved = self._nll(parameters, rows), parameters - belief.means
            pull = (precision @ moved[..., None])[..., 0]
            return nll + 0.5 * (moved * pull).sum(axis=1), logs, pull

        parameters, (loss, logs, pull) = belief.means, objective(belief.means)
        for _ in range(_MAX_STEPS):
            gradient, hessian = self._derivatives(logs, rows)
            step = np.linalg.solve(precision + hessian, (gradient + pull)[..., None])[..., 0]
            is_close = ((gradient + pull) * step).sum(axis=1) < _TOLERANCE
            if is_close.all():
                parameters = parameters - step
                break
            for _ in range(_MAX_HALVINGS):
                new_loss, logs, pull = objective(candidate := parameters - step)
                if not (is_worse := (new_loss > loss) & ~is_close).any():
                    break
                step[is_worse] /= 2
            parameters, loss = candidate, new_loss
        covariances = np.linalg.inv(precision + hessian)
        return Belief(parameters, (covariances + covariances.transpose(0, 2, 1)) / 2)
