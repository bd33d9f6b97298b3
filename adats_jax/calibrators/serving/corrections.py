"""What may be added on top of a fitted method: an `Adjustment` by `adapt`, or a `Mixture` by a tracker.

This is only how they change a prediction. `adats_jax.drift` learns them.
"""

import math

import numpy as np
from jaxtyping import Bool, Float

from adats_jax.numerics.nearest_softmax import matching_factor
from adats_jax.numerics.projection import Features, Projection
from adats_jax.numerics.softmax import MASKED, Logits, PerRow, Probabilities, scale, softmax
from adats_jax.runtime.records import NumpyOrJax, Stored, namespace, weights_record

Covariates = Float[NumpyOrJax, "rows covariates"]
# These two keep one far-off row from swaying an expert. They were set on the development streams of docs/results.md.
_LOG_OF_RAISED_MASS = -9.0  # The smallest probabilities are raised, by this much in all at most.
_COMPONENT_LIMIT = 5.0  # In standard deviations.


@weights_record
class Adjustment:
    """Turns logits s into (s + bias) / temperature.

    A calibrator that must keep the predicted class cannot add a bias, so it uses the s / T that is nearest to that.
    """

    temperature: Float[Stored, ""]
    bias: Float[Stored, " classes"] | None = None
    temperature_without_features: Float[Stored, ""] | None = None  # If set, it takes the place of the method.
    labelled_kind: Float[Stored, ""] | None = None  # If it learnt from labels: what had moved, as an index of KINDS.
    changes_class: Float[Stored, ""] | None = None  # 1 if `temperature_without_features` takes a true bias.

    @property
    def changes_nothing(self) -> bool:
        return bool(self.temperature == 1) and self.bias is None and self.temperature_without_features is None

    def __call__(self, logits: Logits, temperature: PerRow, correction: Logits | None) -> tuple[PerRow, Logits | None]:
        if correction is not None:
            biased = correction if self.bias is None else correction + self.bias
            return temperature * self.temperature, biased / self.temperature
        if self.bias is not None:
            scaled = scale(logits, temperature)
            temperature = temperature / matching_factor(scaled, softmax(scaled + self.bias))
        return temperature * self.temperature, None


def floored(logs: Logits) -> Logits:
    """Log-probabilities with the smallest ones raised, so that one far-off row cannot sway an expert."""
    return namespace(logs).maximum(logs, _LOG_OF_RAISED_MASS - math.log(logs.shape[-1]))


@weights_record
class Mixture:
    """The weighted mean of a frozen calibrator's probabilities and the experts'. It is what a tracker serves."""

    weights: Float[Stored, " members"]  # The frozen calibrator's, and then each expert's.
    slopes: Float[Stored, " experts"]
    coefficients: Float[Stored, "experts covariates classes"]
    projection: Projection | None = None  # To components of unit variance.
    keeps_class: Float[Stored, ""] | None = None  # 1 or absent, so that it is known when `jit` traces.

    def covariates(self, logits: Logits, features: Features | None, falls_back: NumpyOrJax | None) -> Covariates:
        """A 1 for the bias, and then the components of the features; 0 in a row whose features are not trusted."""
        xp = namespace(logits)
        ones = xp.ones((len(logits), 1), "float32")
        if self.projection is None:
            return ones
        assert features is not None
        components = xp.clip(self.projection(features)[0], -_COMPONENT_LIMIT, _COMPONENT_LIMIT)
        if falls_back is not None:
            components = xp.where(falls_back[:, None], 0, components)
        return xp.concatenate([ones, components], axis=1)

    def expert_logits(self, logs: Logits, covariates: Covariates) -> Float[NumpyOrJax, "rows experts classes"]:
        experts, width, classes = self.coefficients.shape
        shifts = covariates @ self.coefficients.transpose(1, 0, 2).reshape(width, experts * classes)
        return (1 + self.slopes)[None, :, None] * floored(logs)[:, None, :] + shifts.reshape(-1, experts, classes)

    def __call__(
        self, frozen: Probabilities, covariates: Covariates, is_masked: Bool[NumpyOrJax, "rows classes"]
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
