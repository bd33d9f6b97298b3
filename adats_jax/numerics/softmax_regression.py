"""A penalised softmax regression with an offset, solved by Newton's method on the host. The problem is convex.

Arrays are (rows, tasks, classes). A multi-label problem has a task for each label; any other has one.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from adats_jax.numerics.softmax import flushed_exp, log_softmax, unmasked
from adats_jax.runtime.records import float32

LOWEST_LOG = -30.0  # Smaller probabilities are raised to this, so that their products are not slow denormal numbers.
_MAX_STEPS = 30  # Newton's method seldom needs ten.
_TOLERANCE = 0.02  # On the Newton decrement, in nats of total NLL: well under the half nat that one parameter overfits.
_STEPS_PER_HESSIAN = 6  # For a solve that was given a Hessian. Most end sooner, and never work one out.


class SoftmaxRegression(NamedTuple):
    """softmax(offset + sum_j w_j predictors_j + bias). The parameters are the w_j, and then the flattened bias."""

    offset: np.ndarray
    predictors: np.ndarray  # Stacked on a first axis.
    targets: np.ndarray  # One-hot labels, which may be smoothed.
    penalties: np.ndarray  # The precision of each parameter's Gaussian prior.
    is_nonnegative: np.ndarray

    def _loss(self, parameters: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Also gives the probabilities."""
        slopes, bias = np.split(float32(parameters), [len(self.predictors)])
        logs = log_softmax(self.offset + np.tensordot(slopes, self.predictors, 1) + bias.reshape(self.offset.shape[1:]))
        nll = -weights.astype(np.float64) @ np.einsum("rtc,rtc->r", unmasked(logs), self.targets)
        return float(nll + 0.5 * self.penalties @ parameters**2), np.asarray(flushed_exp(np.maximum(logs, LOWEST_LOG)))

    def _gradient(self, parameters: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
        errors = (probabilities - self.targets) * weights[:, None, None]
        of_slopes = self.predictors.reshape(len(self.predictors), -1) @ errors.ravel()
        return np.concatenate([of_slopes, errors.sum(axis=0).ravel()]) + self.penalties * parameters

    def _hessian(self, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Of the NLL: the covariance, under the probabilities, of the predictors and the one-hot class."""
        weighted, count = probabilities * weights[:, None, None], len(self.predictors)
        centred = self.predictors - np.einsum("prtc,rtc->prt", self.predictors, probabilities)[..., None]
        spread = centred * weighted
        among = spread.reshape(count, -1) @ centred.reshape(count, -1).T
        across = spread.sum(axis=1).reshape(count, -1)
        overlaps = weighted.transpose(1, 2, 0) @ probabilities.transpose(1, 0, 2)
        classes = linalg.block_diag(*(np.diag(overlap.sum(axis=1, dtype="f8")) - overlap for overlap in overlaps))
        return np.block([[among, across], [across.T, classes]])

    def solve(
        self, start: np.ndarray, weights: np.ndarray, nearby_hessian: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best parameters for rows with these weights, and the last Hessian. That of a like problem saves time."""
        parameters, (loss, probabilities) = start, self._loss(start, weights)
        hessian = self._hessian(probabilities, weights) if nearby_hessian is None else nearby_hessian
        for step in range(1, _MAX_STEPS + 1):
            gradient, direction = self._gradient(parameters, probabilities, weights), np.zeros_like(start)
            free = ~(self.is_nonnegative & (parameters <= 0) & (gradient > 0))
            direction[free] = np.linalg.solve((hessian + np.diag(self.penalties))[np.ix_(free, free)], gradient[free])
            if gradient @ direction < _TOLERANCE:
                break
            for size in 0.5 ** np.arange(12):
                candidate = parameters - size * direction
                candidate[self.is_nonnegative & (candidate < 0)] = 0
                if (result := self._loss(candidate, weights))[0] < loss:
                    parameters, (loss, probabilities) = candidate, result
                    break
            else:
                break
            if nearby_hessian is None or (step + 1) % _STEPS_PER_HESSIAN == 0:
                hessian = self._hessian(probabilities, weights)
        return parameters, hessian
