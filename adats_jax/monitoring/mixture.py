"""What a tracker adds to a calibrator: a weighted mean of its probabilities and those of a few experts.

With l the frozen log-probabilities and x the row's covariates, expert e predicts
softmax((1 + slope_e) l + x @ coefficients_e).
"""

import math

import numpy as np
from jaxtyping import Bool, Float

from adats_jax.numerics.matching import matching_factor
from adats_jax.numerics.projection import Features, Projection
from adats_jax.numerics.softmax import MASKED, Logits, Probabilities, softmax
from adats_jax.runtime.records import AnyArray, namespace, weights_record

Covariates = Float[AnyArray, "rows covariates"]

# These two keep one far-off row from swaying an expert. They were set on the development streams of docs/results.md.
_LOG_OF_RAISED_MASS = -9.0  # The smallest probabilities are raised, by this much in all at most.
_COMPONENT_LIMIT = 5.0  # In standard deviations.


def floored(logs: Logits) -> Logits:
    return namespace(logs).maximum(logs, _LOG_OF_RAISED_MASS - math.log(logs.shape[-1]))


@weights_record
class Mixture:
    weights: Float[AnyArray, " members"]  # The frozen calibrator's, and then each expert's.
    slopes: Float[AnyArray, " experts"]
    coefficients: Float[AnyArray, "experts covariates classes"]
    projection: Projection | None = None  # To components of unit variance.
    keeps_class: Float[AnyArray, ""] | None = None  # 1 or absent, so that it is known when `jit` traces.

    def covariates(self, logits: Logits, features: Features | None) -> Covariates:
        """A 1 for the bias, and then the components of the features."""
        xp = namespace(logits)
        ones = xp.ones((len(logits), 1), "float32")
        if self.projection is None:
            return ones
        assert features is not None
        return xp.concatenate(
            [ones, xp.clip(self.projection(features)[0], -_COMPONENT_LIMIT, _COMPONENT_LIMIT)], axis=1
        )

    def expert_logits(self, logs: Logits, covariates: Covariates) -> Float[AnyArray, "rows experts classes"]:
        experts, width, classes = self.coefficients.shape
        shifts = covariates @ self.coefficients.transpose(1, 0, 2).reshape(width, experts * classes)
        return (1 + self.slopes)[None, :, None] * floored(logs)[:, None, :] + shifts.reshape(-1, experts, classes)

    def __call__(
        self, frozen: Probabilities, covariates: Covariates, is_masked: Bool[AnyArray, "rows classes"]
    ) -> Probabilities:
        xp = namespace(frozen)
        logits = self.expert_logits(xp.log(frozen + 1e-30), covariates)
        experts = softmax(xp.where(is_masked[:, None, :], MASKED, logits))
        return self.weights[0] * frozen + (self.weights[None, 1:, None] * experts).sum(axis=1)

    def on_host(self, frozen_logs: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        """The probabilities that would be served, from the frozen log-probabilities that a tracker stored."""
        mixed = self(softmax(frozen_logs), covariates, np.zeros(frozen_logs.shape, bool))
        if self.keeps_class is not None:
            mixed = softmax(frozen_logs * matching_factor(frozen_logs, mixed, stop_early=True)[:, None])
        return np.asarray(mixed)
