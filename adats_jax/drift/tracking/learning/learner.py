"""All that the tracker learns from a period's labels: its experts, their weights, and the offsets of its decisions.

Each period an expert's parameters decay towards 0 and gain noise, as in an Ornstein-Uhlenbeck process.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators.serving.corrections import Mixture
from adats_jax.drift.experts import Belief, Examples, ExpertFamily
from adats_jax.drift.tracking.storage.store import Arrays
from adats_jax.numerics.projection import Projection
from adats_jax.numerics.softmax import softmax
from adats_jax.runtime.records import float32

SERVED_FIELDS = ("weights", "slopes", "coefficients")  # The fields of a `Mixture` that learning changes.

# These were set on the development streams of docs/results.md.
# An expert's memory is the share of a parameter that is left after one period.
_LASTING = 0.995
_FLEETING = 0.7  # Only biases may have this short memory.
# Priors: the long-run standard deviations of the slope, of a class's bias, and of its coefficient for a component of
# the features. The first triple is for experts that read no features, and the second for those that do.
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
_FROZEN_WEIGHT = 0.25  # The frozen calibrator's starting weight in the mixture. The experts share the rest.
_RETURNED_WEIGHT = 0.04  # The share that goes back to the starting weights each period (Herbster and Warmuth).
_LABELS_A_PERIOD = 15  # A period's labels count as this many at most, since its rows share one state of the drift.
_OFFSET_STEP = 0.3  # The share of a period's missing coverage that is added to the offset (Gibbs and Candès).


class Learnt(NamedTuple):
    """What is known as of one period."""

    beliefs: tuple[Belief, ...]
    weights: np.ndarray  # The frozen calibrator's, and then each expert's.
    # How much more probability than their target the prediction sets are made to hold, and then each class's flags.
    offsets: np.ndarray

    def as_arrays(self) -> Arrays:
        """As the store keeps a checkpoint."""
        arrays = {"weights": self.weights, "offsets": self.offsets}
        for family, belief in enumerate(self.beliefs):
            arrays[f"means/{family}"] = belief.means
            arrays[f"covariances/{family}"] = belief.covariances
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Learnt":
        families = range(sum(name.startswith("means/") for name in arrays))
        beliefs = tuple(Belief(arrays[f"means/{family}"], arrays[f"covariances/{family}"]) for family in families)
        return cls(beliefs, arrays["weights"], arrays["offsets"])


class Feedback(NamedTuple):
    """How the answers for a period did, as they were served."""

    log_likelihoods: np.ndarray  # (examples, members)
    staleness: np.ndarray  # For each example, how many periods old the newest labels were when it was served.
    needed_offsets: np.ndarray  # The offsets that would have met the targets.
    counts: np.ndarray  # For each offset, the number of independent labels that it rests on.


class Learner:
    """A filter over periods: `forecast` carries what is known forward in time, and `update` adds a period's labels.

    `targets` are the coverage, and then the recall for each class.
    """

    def __init__(
        self, class_shares: np.ndarray, projection: Projection | None, keeps_class: bool, targets: np.ndarray
    ) -> None:
        self._projection = projection
        self._keeps_class = keeps_class
        self.targets = targets
        self._width = 1 if projection is None else 1 + projection.basis.shape[1]
        self._memories = np.array([memory for memory, _ in _EXPERTS])
        deviations = np.array([priors for _, priors in _EXPERTS])
        widths = sorted({1, self._width})
        self._families = [ExpertFamily(class_shares, width, deviations[:, kind]) for kind, width in enumerate(widths)]
        experts = len(widths) * len(_EXPERTS)
        weights = np.r_[_FROZEN_WEIGHT, np.full(experts, (1 - _FROZEN_WEIGHT) / experts)]
        beliefs = tuple(family.prior for family in self._families)
        self.prior = Learnt(beliefs, weights, offsets=np.zeros_like(targets))
        self._prior_mixture = self.mixture(self.prior)

    def forecast(self, learnt: Learnt, periods: int) -> Learnt:
        """Let this many periods pass with no labels: the beliefs and the weights decay towards their priors."""
        beliefs = []
        for family, belief in zip(self._families, learnt.beliefs, strict=True):
            kept = np.where(family.is_bias, self._memories[:, None], _LASTING) ** periods
            kept_covariance = kept[:, None] * kept[..., None]
            covariances = kept_covariance * belief.covariances + (1 - kept_covariance) * family.prior.covariances
            beliefs.append(Belief(kept * belief.means, covariances))
        weights = self.prior.weights + (1 - _RETURNED_WEIGHT) ** periods * (learnt.weights - self.prior.weights)
        return Learnt(tuple(beliefs), weights, learnt.offsets)

    def update(self, learnt: Learnt, rows: Examples, feedback: Feedback) -> Learnt:
        """Learn from one period's labels. `learnt` is the forecast for that period."""
        beliefs = (family.update(one, rows)[0] for family, one in zip(self._families, learnt.beliefs, strict=True))
        # With labels d periods late, d periods in a row report on much the same mistake, so each counts for 1 / d.
        staleness = np.average(feedback.staleness, weights=rows.weights)
        discount = min(1, _LABELS_A_PERIOD / staleness / feedback.counts[0])
        evidence = rows.weights @ feedback.log_likelihoods * discount
        weights = np.asarray(softmax(np.log(learnt.weights) + evidence))
        # The step is towards the offset that these rows needed. With late labels, some of their shortfall has been
        # made up already, and adding all of it would make the sets swing.
        steps = _OFFSET_STEP * np.minimum(1, feedback.counts / _LABELS_A_PERIOD)
        offsets = learnt.offsets + steps * (feedback.needed_offsets - learnt.offsets)
        # If sets of one class already cover more than is asked, an offset would fall for ever. So it has a floor,
        # which allows about twice the target's misses.
        offsets = np.maximum(offsets, np.log(2) * (self.targets - 1))
        return Learnt(tuple(beliefs), weights, offsets)

    def mixture(self, learnt: Learnt) -> Mixture:
        """The mixture to serve, given what has been learnt."""
        slopes = []
        coefficients = []
        for family, belief in zip(self._families, learnt.beliefs, strict=True):
            caution = np.where(self._memories == _LASTING, _CAUTION, 0)
            factors = (1 + caution * family.uncertainty(belief)) ** -0.5
            slopes.append(factors * (1 + belief.means[:, 0]) - 1)
            coefficients.append(family.coefficients(factors[:, None] * belief.means, self._width))
        weights = learnt.weights
        if learnt is self.prior:  # Before any label, all the weight is the frozen calibrator's.
            weights = np.arange(len(weights)) == 0
        return Mixture(
            weights=float32(weights),
            slopes=float32(np.concatenate(slopes)),
            coefficients=np.concatenate(coefficients),
            projection=self._projection,
            keeps_class=float32(1) if self._keeps_class else None,
        )

    def served_mixture(self, serving: Arrays) -> Mixture:
        """The mixture whose `SERVED_FIELDS` the store kept."""
        fields: dict[str, Any] = {name: serving[name] for name in SERVED_FIELDS}
        return dataclasses.replace(self._prior_mixture, **fields)
