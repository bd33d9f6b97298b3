"""All that the tracker learns from a period's labels: its experts, their weights, and the offset of its sets."""

import dataclasses
from typing import NamedTuple

import numpy as np

from adats_jax.monitoring.mixture import Mixture
from adats_jax.numerics.projection import Projection
from adats_jax.numerics.softmax import log_softmax, softmax
from adats_jax.runtime.records import float32
from adats_jax.tracking.experts import Belief, Examples, Family

# These four were set on the development streams of docs/results.md.
_FROZEN_WEIGHT = 0.5  # To start with. The experts share the rest.
_RETURNED_WEIGHT = 0.04  # The share that goes back to the starting weights each period (Herbster and Warmuth).
_LABELS_A_PERIOD = 15  # A period's labels count as this many at most, since its rows share one state of the drift.
_COVERAGE_STEP = 0.3  # The share of a period's missing coverage that is added to the offset (Gibbs and Candès).


class Learnt(NamedTuple):
    """What is known as of one period."""

    beliefs: tuple[Belief, ...]
    weights: np.ndarray  # The frozen calibrator's, and then each expert's.
    offset: np.ndarray  # Sets hold this much more probability than the target coverage.


class Feedback(NamedTuple):
    """How the predictions for a period's `Examples` did, as they were served."""

    log_likelihoods: np.ndarray  # (rows, members)
    staleness: np.ndarray  # For each row, how many periods old the newest labels were when it was served.
    offsets: np.ndarray  # For each row, that of its set.
    missing_coverage: float
    labels: int  # How many there were.


def served_log_likelihoods(mixture: Mixture, frozen_logs: np.ndarray, rows: Examples) -> np.ndarray:
    """`frozen_logs` are those of `rows`, without the floor."""
    experts = log_softmax(mixture.expert_logits(frozen_logs, rows.covariates))
    return np.einsum("rmc,rc->rm", np.concatenate([frozen_logs[:, None], experts], axis=1), rows.targets)


class Learner:
    def __init__(self, class_shares: np.ndarray, projection: Projection | None, coverage: float) -> None:
        self._projection, self._coverage = projection, coverage
        self._width = 1 if projection is None else 1 + projection.basis.shape[1]
        self._families = [Family(class_shares, width) for width in sorted({1, self._width})]
        experts = sum(len(family.prior.means) for family in self._families)
        weights = np.r_[_FROZEN_WEIGHT, np.full(experts, (1 - _FROZEN_WEIGHT) / experts)]
        self.prior = Learnt(tuple(family.prior for family in self._families), weights, np.zeros(()))

    def forecast(self, learnt: Learnt, periods: int) -> Learnt:
        beliefs = (family.forecast(one, periods) for family, one in zip(self._families, learnt.beliefs, strict=True))
        weights = self.prior.weights + (1 - _RETURNED_WEIGHT) ** periods * (learnt.weights - self.prior.weights)
        return Learnt(tuple(beliefs), weights, learnt.offset)

    def update(self, learnt: Learnt, rows: Examples, feedback: Feedback) -> Learnt:
        """`learnt` is the forecast for the period of these rows."""
        beliefs = (family.update(one, rows) for family, one in zip(self._families, learnt.beliefs, strict=True))
        # With labels d periods late, d periods in a row report on much the same mistake, so each counts for 1 / d.
        count, staleness = feedback.labels, np.average(feedback.staleness, weights=rows.weights)
        evidence = rows.weights @ feedback.log_likelihoods * min(1, _LABELS_A_PERIOD / staleness / count)
        # The step is towards the offset that these rows needed. With late labels, some of their shortfall has been
        # made up already, and adding all of it would make the sets swing.
        needed = np.average(feedback.offsets, weights=rows.weights) + feedback.missing_coverage
        offset = learnt.offset + _COVERAGE_STEP * min(1, count / _LABELS_A_PERIOD) * (needed - learnt.offset)
        # While single classes cover more than is asked, the offset would fall for ever. It stops at twice the misses.
        offset = np.maximum(offset, self._coverage - 1)
        return Learnt(tuple(beliefs), np.asarray(softmax(np.log(learnt.weights) + evidence)), offset)

    def mixture(self, learnt: Learnt, like: Mixture | None = None) -> Mixture:
        """Before any label, all the weight is the frozen calibrator's."""
        means = [belief.means for belief in learnt.beliefs]
        coefficients = [
            family.coefficients(one, self._width) for family, one in zip(self._families, means, strict=True)
        ]
        weights = np.arange(len(learnt.weights)) == 0 if learnt is self.prior else learnt.weights
        slopes = np.concatenate([one[:, 0] for one in means])
        mixture = Mixture(float32(weights), float32(slopes), np.concatenate(coefficients), self._projection)
        return mixture if like is None else dataclasses.replace(mixture, keeps_class=like.keeps_class)
