"""The part of a calibrator that a tracker keeps up to date. Its shapes never change, so it is compiled once."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from adats_jax.calibrators.thresholds import ROUNDING, Thresholds, certified_accuracy
from adats_jax.monitoring.mixture import Mixture
from adats_jax.runtime.records import AnyArray, float32, weights_record

_NEVER = 2.0  # A threshold that no probability reaches. Files hold finite numbers only.


@weights_record
class Tracked:
    """For each of the rising `targets`: the set threshold for that coverage, and `accept`'s for that accuracy."""

    mixture: Mixture
    coverage: Float[AnyArray, ""]  # The target that feedback holds.
    targets: Float[AnyArray, " targets"]
    set_thresholds: Float[AnyArray, " targets"]
    accept_thresholds: Float[AnyArray, " targets"]

    @property
    def highest_accuracy(self) -> float:
        return float(np.asarray(self.targets)[np.asarray(self.accept_thresholds) < _NEVER].max(initial=0))

    @jax.jit
    def for_coverage(self, coverage: float) -> Array:
        return jnp.where(self.targets >= coverage - 1e-7, self.set_thresholds, 0).max()

    @jax.jit
    def for_accuracy(self, accuracy: float) -> Array:
        is_certified = (self.targets >= accuracy - 1e-7) & (self.accept_thresholds < _NEVER)
        return jnp.where(is_certified, self.accept_thresholds, jnp.inf).min()


def _highest_reaching(targets: np.ndarray, promised: AnyArray, candidates: AnyArray, otherwise: float) -> np.ndarray:
    """For each target, the highest of the candidates that promise at least that."""
    order = np.argsort(-promised, kind="stable")
    highest = np.append(otherwise, np.maximum.accumulate(candidates[order]))
    return float32(highest[np.searchsorted(-promised[order], 1e-7 - targets, side="right")])


def _set_thresholds(targets: np.ndarray, coverage: AnyArray, score: AnyArray) -> np.ndarray:
    return _highest_reaching(targets, coverage, score * (1 - 10 * ROUNDING), 0)


def _accept_thresholds(targets: np.ndarray, accuracy: AnyArray, confidence: AnyArray) -> np.ndarray:
    return -_highest_reaching(targets, accuracy, ROUNDING - confidence, -_NEVER)


def as_fitted(mixture: Mixture, thresholds: Thresholds, coverage: float) -> Tracked:
    """With the thresholds of the fit, which are on the host."""
    targets = float32(np.sort([*np.arange(1, 1000) / 1000, *(1 - np.arange(1, 10) / 10_000), coverage]))
    return Tracked(
        mixture,
        float32(coverage),
        targets,
        _set_thresholds(targets, thresholds.coverage, thresholds.score),
        _accept_thresholds(targets, thresholds.accuracy, thresholds.confidence),
    )


def set_thresholds_promised_by(probabilities: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The thresholds at which the sets of these rows hold, on average, each of the `levels` of probability."""
    ordered = np.sort(probabilities, axis=1)
    score = np.append(_NEVER, np.sort(ordered[:, :-1], axis=None)[::-1])  # The predicted class is always in.
    mass = np.append(ordered[:, -1].sum(dtype=np.float64), score[1:])
    return np.where(levels < 1, _set_thresholds(levels, np.cumsum(mass) / mass.sum(), score), np.float32(0))


def accept_thresholds_certified_by(
    confidence: np.ndarray, correct: np.ndarray, weights: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Learn then Test, as in the fit, on independent rows."""
    order = np.argsort(-confidence)
    accuracy = certified_accuracy(confidence[order], correct[order], weights[order], np.arange(len(order)))
    return _accept_thresholds(targets, accuracy, confidence[order])
