"""A penalised softmax regression with an offset, solved by Newton's method on the host. The problem is convex.

Arrays are (rows, tasks, classes). A multi-label problem has a task for each label; any other has one.
"""

from typing import NamedTuple

import numpy as np
import scipy  # It loads a submodule on first use, which spares programs that only predict.

from adats_jax.numerics.softmax import flushed_exp, log_softmax, unmasked
from adats_jax.runtime.records import float32

LOWEST_LOG = -30.0  # Smaller probabilities are raised to this, so that their products are not slow denormal numbers.
_MAX_STEPS = 30  # Newton's method seldom needs ten.
_TOLERANCE = 0.02  # On the Newton decrement, in nats of total NLL: well under the half nat that one parameter overfits.
_STEPS_PER_HESSIAN = 6  # For a solve that was given a Hessian. Most end sooner, and never work one out.


class SoftmaxRegression(NamedTuple):
    """softmax(offset + sum_j w_j predictors_j + covariates @ B), under a Gaussian prior.

    The parameters are the w_j, and then B, flattened from (tasks, classes, covariates).
    """

    offset: np.ndarray
    predictors: np.ndarray  # Stacked on a first axis.
    covariates: np.ndarray  # (rows, covariates). A column of ones gives each class a bias.
    targets: np.ndarray  # One-hot labels, which may be smoothed.
    precision: np.ndarray  # The prior's inverse covariance matrix.
    is_nonnegative: np.ndarray  # For each parameter, whether it must stay at 0 or above.
    prior_mean: np.ndarray | float = 0.0
    own_classes: np.ndarray | slice = slice(None)  # The classes that have coefficients in B. The rest get 0.

    def loss(self, parameters: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted total NLL plus the prior's penalty, and the probabilities behind it."""
        slopes, coefficients = np.split(float32(parameters), [len(self.predictors)])
        logits = self.offset + np.tensordot(slopes, self.predictors, 1)
        shifts = np.dot(self.covariates, coefficients.reshape(-1, self.covariates.shape[1]).T)
        logits[..., self.own_classes] += shifts.reshape(*logits.shape[:2], -1)
        logs = log_softmax(logits)
        moved = parameters - self.prior_mean
        nll = -weights.astype(np.float64) @ np.einsum("rtc,rtc->r", unmasked(logs), self.targets)
        penalty = moved @ self.precision @ moved / 2
        probabilities = np.asarray(flushed_exp(np.maximum(logs, LOWEST_LOG)))
        return float(nll + penalty), probabilities

    def _along_coefficients(self, by_class: np.ndarray) -> np.ndarray:
        """From a derivative by each logit, to the derivative by each entry of B."""
        return (by_class[..., self.own_classes].reshape(len(by_class), -1).T @ self.covariates).ravel()

    def _gradient(self, parameters: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
        errors = (probabilities - self.targets) * weights[:, None, None]
        of_slopes = self.predictors.reshape(len(self.predictors), -1) @ errors.ravel()
        return np.append(of_slopes, self._along_coefficients(errors)) + self.precision @ (parameters - self.prior_mean)

    def _coefficient_hessian(self, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The Hessian of one task's NLL with respect to its part of B.

        A class's diagonal block is summed from its blocks with the other classes, since p - p^2 could round to below 0.
        """
        own = probabilities[:, self.own_classes]
        width = self.covariates.shape[1]
        scaled = np.sqrt(weights)[:, None] * self.covariates
        spread = (own[..., None] * scaled[:, None]).reshape(len(own), -1)
        overlaps = (spread.T @ spread).astype(np.float64).reshape(own.shape[1], width, own.shape[1], width)
        pooled = np.delete(probabilities, self.own_classes, axis=1).sum(axis=1, keepdims=True)
        within = overlaps.sum(axis=2) + (spread.T @ (pooled * scaled)).reshape(-1, width, width)
        diagonal = np.arange(own.shape[1])
        overlaps[diagonal, :, diagonal] -= within
        return -overlaps.reshape(spread.shape[1], -1)

    def _hessian(self, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The NLL's Hessian: the covariance, under the probabilities, of the predictors and the covariates."""
        count = len(self.predictors)
        centred = self.predictors - np.einsum("prtc,rtc->prt", self.predictors, probabilities)[..., None]
        spread = centred * (probabilities * weights[:, None, None])
        among = spread.reshape(count, -1) @ centred.reshape(count, -1).T
        across = np.stack([self._along_coefficients(one) for one in spread])
        hessian = scipy.linalg.block_diag(
            among, *(self._coefficient_hessian(task, weights) for task in probabilities.transpose(1, 0, 2))
        )
        hessian[:count, count:] = across
        hessian[count:, :count] = across.T
        return hessian

    def solve(
        self,
        start: np.ndarray,
        weights: np.ndarray,
        nearby_hessian: np.ndarray | None = None,
        tolerance: float = _TOLERANCE,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best parameters for rows with these weights, and the last Hessian that was used.

        `nearby_hessian` is the Hessian of a similar problem. Starting from it saves working out a new one at each step.
        """
        parameters = start
        loss, probabilities = self.loss(start, weights)
        hessian = self._hessian(probabilities, weights) if nearby_hessian is None else nearby_hessian
        for step in range(1, _MAX_STEPS + 1):
            gradient = self._gradient(parameters, probabilities, weights)
            direction = np.zeros_like(start)
            free = ~(self.is_nonnegative & (parameters <= 0) & (gradient > 0))
            direction[free] = np.linalg.solve((hessian + self.precision)[np.ix_(free, free)], gradient[free])
            if gradient @ direction < tolerance:
                break
            for size in 0.5 ** np.arange(12):  # Halve the step until the loss falls.
                candidate = parameters - size * direction
                candidate[self.is_nonnegative & (candidate < 0)] = 0
                candidate_loss, candidate_probabilities = self.loss(candidate, weights)
                if candidate_loss < loss:
                    parameters = candidate
                    loss = candidate_loss
                    probabilities = candidate_probabilities
                    break
            else:
                break
            if nearby_hessian is None or (step + 1) % _STEPS_PER_HESSIAN == 0:
                hessian = self._hessian(probabilities, weights)
        return parameters, hessian
