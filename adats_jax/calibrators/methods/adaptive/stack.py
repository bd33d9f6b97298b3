"""Stacking (Wolpert): a correction to log p that is a weighted sum of predictors, plus a bias for each class.

A predictor gives a number for each row and class. Arrays here are (rows, tasks, classes), as in `SoftmaxRegression`.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adats_jax.numerics.softmax import Logits, flushed_exp, largest
from adats_jax.numerics.softmax_regression import LOWEST_LOG, SoftmaxRegression
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.records import AnyArray, float32, namespace, weights_record

Predictors = dict[str, AnyArray]
# Predictors that were fitted on other rows' labels. Leaving a row out tilts them against its own label, and a
# negative weight could read the label back from that. So their weights are kept at 0 or more.
FITTED_PREDICTORS = ("likelihood", "alignment", "votes", "residual_ridge")
_WEIGHT_PENALTY = 1.0  # A standard normal prior on each weight, with its predictor standardised.
_BIAS_PENALTIES = (0.3, 100.0)  # The prior deviation of a bias is kept between 0.1 and 1.8.


def logit_predictors(logs: Logits) -> Predictors:
    """log p; two roots of p, which let the correction curve; and log p times the row's confidence."""
    xp = namespace(logs)
    clipped = xp.maximum(logs, LOWEST_LOG)
    return {
        "log_probability": clipped,
        "square_root": xp.exp(clipped / 2),
        "eighth_root": xp.exp(clipped / 8),
        "times_confidence": xp.exp(largest(clipped)) * clipped,
    }


@weights_record
class Stack:
    weights: dict[str, AnyArray]
    bias: Float[AnyArray, "_ _"]

    def correction(self, predictors: Predictors) -> Logits:
        return sum((weight * predictors[name] for name, weight in sorted(self.weights.items())), self.bias)


class CrossFittedStack(NamedTuple):
    whole: Stack  # Fitted on all rows.
    by_fold: list[Stack]  # Each fitted without that fold.

    def out_of_fold(self, predictors: Predictors, folds: np.ndarray) -> np.ndarray:
        """Each row's correction, from the stack that left out its fold."""
        correction = np.empty((len(folds), *self.whole.bias.shape), np.float32)
        for fold, stack in enumerate(self.by_fold):
            correction[folds == fold] = stack.correction({name: one[folds == fold] for name, one in predictors.items()})
        return correction


def _bias_penalty(probabilities: AnyArray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Empirical Bayes: one over the variance of the biases that the class counts suggest, beyond chance."""
    surplus = np.tensordot(weights, (labels[..., None] == np.arange(probabilities.shape[-1])) - probabilities, 1)
    chance = np.tensordot(weights, probabilities * (1 - probabilities), 1)
    variance = (surplus**2 - chance).sum() / (np.square(chance).sum() + 1e-9)
    return float(np.clip(1 / max(variance, 1e-9), *_BIAS_PENALTIES))


def fit_stack(
    logs: np.ndarray,
    predictors: Predictors,
    labels: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    nonnegative: Collection[str] = FITTED_PREDICTORS,
    bias_penalty: float | None = None,
) -> CrossFittedStack:
    probabilities, values = flushed_exp(logs), np.stack(list(predictors.values()))
    values -= np.einsum("prtc,rtc->prt", values, probabilities)[..., None]
    spreads = np.sqrt(np.einsum("prtc,prtc,rtc->p", values, values, probabilities) / labels.size + 1e-8)
    values /= spreads[:, None, None, None]
    bias_penalty = bias_penalty or _bias_penalty(probabilities, labels, weights)
    penalties = np.repeat([_WEIGHT_PENALTY, bias_penalty], [len(values), logs[0].size])
    is_nonnegative = np.concatenate([[name in nonnegative for name in predictors], np.zeros(logs[0].size, bool)])
    problem = SoftmaxRegression(logs, values, labels, penalties, is_nonnegative)

    def as_stack(parameters: np.ndarray) -> Stack:
        slopes, bias = np.split(parameters, [len(values)])
        named: Predictors = dict(zip(predictors, map(float32, slopes / spreads), strict=True))
        return Stack(named, float32(bias).reshape(logs.shape[1:]))

    best, hessian = problem.solve(np.zeros(len(penalties)), weights)
    by_fold = []
    for fold in with_progress(range(folds.max() + 1), "Cross-validating"):
        others = weights * (folds != fold)
        by_fold.append(as_stack(problem.solve(best, others, hessian * (others.sum() / weights.sum()))[0]))
    return CrossFittedStack(as_stack(best), by_fold)
