"""A stack is blended with simpler ones, by the evidence that it does better than they do out of fold.

Trees may gain nothing that smoother predictors do not, and they fare worse under drift. And a classifier may be
calibrated already, so that any fit on few rows only adds noise.
"""

import numpy as np
import scipy  # It loads a submodule on first use, which spares programs that only predict.

from adats_jax.calibrators.methods.adaptive.stack import CrossFittedStack, Stack
from adats_jax.calibrators.methods.adaptive.stacking_set import StackingSet
from adats_jax.numerics.softmax import log_softmax, unmasked
from adats_jax.runtime.records import float32

_Z_SCORE_OF_FULL_TRUST = 1.0  # Trees that gain this many standard errors are trusted fully.
# A cross-validated likelihood ratio is noisy, so it counts for this share of a Bayes factor. Ten nats of it, which
# is 1% of the NLL of 2,000 typical rows, already give the stack 99% of the blend.
_WORTH_OF_EVIDENCE = 0.5


def _blended(stack: CrossFittedStack, simpler: CrossFittedStack, trust: float) -> CrossFittedStack:
    """The stack whose correction is trust * that of `stack` + (1 - trust) * that of the `simpler` one."""

    def blend(own: Stack, other: Stack) -> Stack:
        weights = {name: trust * one + (1 - trust) * other.weights.get(name, 0) for name, one in own.weights.items()}
        bias = trust * own.bias + (1 - trust) * other.bias
        return Stack({name: float32(weight) for name, weight in weights.items()}, float32(bias))

    return CrossFittedStack(blend(stack.whole, simpler.whole), list(map(blend, stack.by_fold, simpler.by_fold)))


def _saved(stack: CrossFittedStack, simpler: CrossFittedStack, stacking: StackingSet) -> np.ndarray:
    """By how much each row's out-of-fold NLL is lower under the `stack`."""
    logs, predictors, _ = stacking.inputs[0]
    own, other = (log_softmax(logs + one.out_of_fold(predictors, stacking.folds)) for one in (stack, simpler))
    return np.einsum("rtc,rtc->r", stacking.targets, unmasked(own) - unmasked(other))


def blend_by_gain_of_trees(
    stack: CrossFittedStack, without_trees: CrossFittedStack, stacking: StackingSet
) -> CrossFittedStack:
    """The trust is the trees' gain in standard errors, clipped to [0, 1]."""
    saved = _saved(stack, without_trees, stacking)
    error = stacking.standard_error(saved)
    standard_errors = np.average(saved, weights=stacking.weights) / (error + 1e-12)
    return _blended(stack, without_trees, trust=float(np.clip(standard_errors / _Z_SCORE_OF_FULL_TRUST, 0, 1)))


def blend_with_uncalibrated(stack: CrossFittedStack, stacking: StackingSet) -> CrossFittedStack:
    """The trust is the sigmoid of half the total NLL that the stack saves."""
    if stacking.pooling is not None:  # A pooled column does not hold the classifier's own logits.
        return stack
    # This weight on log p undoes the temperature. A multi-label task has one for each label.
    temperature = stacking.temperature
    undoing = (temperature[:, None] if temperature.ndim else temperature) - 1
    as_it_came = Stack({"log_probability": undoing}, np.zeros_like(stack.whole.bias))
    uncalibrated = CrossFittedStack(as_it_came, [as_it_came] * len(stack.by_fold))
    evidence = stacking.weights @ _saved(stack, uncalibrated, stacking)
    return _blended(stack, uncalibrated, trust=float(scipy.special.expit(_WORTH_OF_EVIDENCE * evidence)))
