"""All that the tracker learns from a period's labels: its experts, their weights, and the offsets of its decisions.

Each period an expert's parameters decay towards 0 and gain noise, as in an Ornstein-Uhlenbeck process.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.monitoring.experts import Belief, Examples, ExpertFamily, Mixture
from adats_jax.numerics.projection import Projection
from adats_jax.numerics.softmax import log_softmax, softmax
from adats_jax.runtime.records import float32

# These were set on the development streams of docs/results.md.
_LASTING = 0.995  # The share of a parameter that is left after a period.
_FLEETING = 0.7  # Only biases may be so.
# Long-run deviations of the slope, a class's bias, and its coefficient for a component: without features, and with.
_NARROW = (0.12, 0.4, 0), (0.12, 0.4, 0.12)
_MIDDLING = (0.3, 1.0, 0), (0.3, 1.0, 0.3)
_WIDE = (0.75, 2.5, 0), (0.15, 1.0, 1.5)
# Stores hold the experts in this order.
_EXPERTS = (
    (_FLEETING, _NARROW),
    (_FLEETING, _WIDE),
    (_FLEETING, _MIDDLING),
    (_LASTING, _MIDDLING),
    (_LASTING, _NARROW),
    (_LASTING, _WIDE),
)
_CAUTION = 0.15  # Experts with lasting biases shrink their logits by their uncertainty times this (MacKay has 0.39).
_FROZEN_WEIGHT = 0.4  # To start with. The experts share the rest.
_RETURNED_WEIGHT = 0.04  # The share that goes back to the starting weights each period (Herbster and Warmuth).
_LABELS_A_PERIOD = 15  # A period's labels count as this many at most, since its rows share one state of the drift.
_OFFSET_STEP = 0.3  # The share of a period's missing coverage that is added to the offset (Gibbs and Candès).


class Learnt(NamedTuple):
    """What is known as of one period."""

    beliefs: tuple[Belief, ...]
    weights: np.ndarray  # The frozen calibrator's, and then each expert's.
    offsets: np.ndarray  # How much more probability than their target the sets hold, and then each class's flags.


class Feedback(NamedTuple):
    """How the answers for a period did, as they were served."""

    log_likelihoods: np.ndarray  # (examples, members)
    staleness: np.ndarray  # For each example, how many periods old the newest labels were when it was served.
    needed_offsets: np.ndarray  # Those that would have met the targets.
    counts: np.ndarray  # For each of those, how many independent labels say so.


def served_log_likelihoods(mixture: Mixture, frozen_logs: np.ndarray, rows: Examples) -> np.ndarray:
    """`frozen_logs` are those of `rows`, without the floor."""
    experts = log_softmax(mixture.expert_logits(frozen_logs, rows.covariates))
    return np.einsum("rmc,rc->rm", np.concatenate([frozen_logs[:, None], experts], axis=1), rows.targets)


class Learner:
    """`targets` are the coverage, and then the recall for each class."""

    def __init__(
        self, class_shares: np.ndarray, projection: Projection | None, keeps_class: bool, targets: np.ndarray
    ) -> None:
        self._projection = projection
        self._keeps_class = keeps_class
        self._targets = targets
        self._width = 1 if projection is None else 1 + projection.basis.shape[1]
        self._memories, deviations = (np.array(column) for column in zip(*_EXPERTS, strict=True))
        widths = sorted({1, self._width})
        self._families = [ExpertFamily(class_shares, width, deviations[:, kind]) for kind, width in enumerate(widths)]
        experts = len(widths) * len(_EXPERTS)
        weights = np.r_[_FROZEN_WEIGHT, np.full(experts, (1 - _FROZEN_WEIGHT) / experts)]
        self.prior = Learnt(tuple(family.prior for family in self._families), weights, 0 * targets)

    def forecast(self, learnt: Learnt, periods: int) -> Learnt:
        beliefs = []
        for family, belief in zip(self._families, learnt.beliefs, strict=True):
            kept = np.where(family.is_bias, self._memories[:, None], _LASTING) ** periods
            both = kept[:, None] * kept[..., None]
            beliefs.append(
                Belief(kept * belief.means, both * belief.covariances + (1 - both) * family.prior.covariances)
            )
        weights = self.prior.weights + (1 - _RETURNED_WEIGHT) ** periods * (learnt.weights - self.prior.weights)
        return Learnt(tuple(beliefs), weights, learnt.offsets)

    def update(self, learnt: Learnt, rows: Examples, feedback: Feedback) -> Learnt:
        """`learnt` is the forecast for the period of these rows."""
        beliefs = (family.update(one, rows)[0] for family, one in zip(self._families, learnt.beliefs, strict=True))
        # With labels d periods late, d periods in a row report on much the same mistake, so each counts for 1 / d.
        staleness = np.average(feedback.staleness, weights=rows.weights)
        evidence = rows.weights @ feedback.log_likelihoods * min(1, _LABELS_A_PERIOD / staleness / feedback.counts[0])
        # The step is towards the offset that these rows needed. With late labels, some of their shortfall has been
        # made up already, and adding all of it would make the sets swing.
        steps = _OFFSET_STEP * np.minimum(1, feedback.counts / _LABELS_A_PERIOD)
        offsets = learnt.offsets + steps * (feedback.needed_offsets - learnt.offsets)
        # While single classes cover more than is asked, an offset would fall for ever. It stops at twice the misses.
        offsets = np.maximum(offsets, np.log(2) * (self._targets - 1))
        return Learnt(tuple(beliefs), np.asarray(softmax(np.log(learnt.weights) + evidence)), offsets)

    def mixture(self, learnt: Learnt) -> Mixture:
        """Before any label, all the weight is the frozen calibrator's."""
        slopes = []
        coefficients = []
        for family, belief in zip(self._families, learnt.beliefs, strict=True):
            factors = (1 + _CAUTION * (self._memories == _LASTING) * family.uncertainty(belief)) ** -0.5
            slopes.append(factors * (1 + belief.means[:, 0]) - 1)
            coefficients.append(family.coefficients(factors[:, None] * belief.means, self._width))
        weights = np.arange(len(learnt.weights)) == 0 if learnt is self.prior else learnt.weights
        keeps_class = float32(1) if self._keeps_class else None
        return Mixture(
            float32(weights),
            float32(np.concatenate(slopes)),
            np.concatenate(coefficients),
            self._projection,
            keeps_class,
        )
