"""The fitted models of `auto` and `adats`: from predictors to a posterior, and from that to a scaling."""

import dataclasses
from typing import Self

import jax
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.close_calls import with_close_calls_undone
from adats_jax.calibrators.methods.adaptive.perturbation import Perturbation
from adats_jax.calibrators.methods.adaptive.pooling import Pooling
from adats_jax.calibrators.methods.adaptive.predictors.gaussians import Gaussians
from adats_jax.calibrators.methods.adaptive.predictors.logit_features import LogitProjection
from adats_jax.calibrators.methods.adaptive.predictors.neighbourhood import Neighbourhood
from adats_jax.calibrators.methods.adaptive.predictors.steps import KernelSteps, RootSteps
from adats_jax.calibrators.methods.adaptive.predictors.trees import Trees
from adats_jax.calibrators.methods.adaptive.stack import Stack, logit_predictors
from adats_jax.calibrators.scaling import Features, Logits, Scaler, Scaling, for_each_row, weights_record
from adats_jax.numerics.nearest_softmax import matching_factor, refined_factor
from adats_jax.numerics.projection import Components, Projection
from adats_jax.numerics.softmax import MASKED, PerRow, centre, log_softmax, scale, softmax, unmasked
from adats_jax.runtime.records import NumpyOrJax, Stored, by_columns, namespace


def tempered_logs(temperature: NumpyOrJax, logits: Logits) -> Logits:
    """log p: the log-probabilities under one temperature."""
    return log_softmax(scale(centre(logits), temperature))


def for_stack(pooling: Pooling | None, logs: Logits) -> Logits:
    """Log-probabilities as a stack takes them: shaped (rows, tasks, columns), and pooled if classes are very many."""
    logs = logs if pooling is None else pooling.pool(logs)
    return logs if logs.ndim == 3 else logs[:, None]


def from_stack(pooling: Pooling | None, correction: Logits, like: Logits) -> Logits:
    """The reverse of `for_stack`: a stack's correction, shaped `like` the logits.

    A single task loses its axis, because XLA is three times slower with an axis of length 1.
    """
    correction = correction if like.ndim == 3 else correction[:, 0]
    return correction if pooling is None else pooling.spread(correction)


def with_floor(floor: NumpyOrJax, logs: Logits, correction: Logits) -> Logits:
    """The correction that adds `floor` to the posterior, so that no class is called impossible unless it is masked."""
    xp = namespace(logs)
    floored = xp.log(softmax(logs + correction) + floor)
    return xp.where(logs == MASKED, 0.0, floored - unmasked(logs))


@weights_record
class StackedTemperature(Scaler, kind="nearest-temperature", takes_numpy=True):
    """The scaler of `adats`. It gives each row the temperature that comes nearest to the stack's posterior."""

    temperature: Float[Stored, "*labels"]
    stack: Stack
    pooling: Pooling | None = None
    projection: Projection | None = None
    gaussians: Gaussians | None = None
    neighbourhood: Neighbourhood | None = None
    perturbation: Perturbation | None = None
    root_steps: RootSteps | None = None
    kernel_steps: KernelSteps | None = None
    trees: Trees | None = None
    logit_projection: LogitProjection | None = None  # In place of `projection`, if there are no features.
    refinement: Float[Stored, ""] | None = None  # From 0, for the temperature that is nearest in KL, to 1.

    @property
    def uses_features(self) -> bool:
        return self.projection is not None

    def latents(self, features: Features) -> NumpyOrJax | None:
        if self.projection is None or self.gaussians is None:
            return None
        return self.projection(features)[0] @ self.gaussians.whitening

    def pruned(self) -> Self:
        """Without padding, or any predictor whose weight is 0. A stack that may not go negative has a few of those."""
        stacks = [self.stack] if self.perturbation is None else [self.stack, self.perturbation.stack]
        used = {"log_probability"} | {
            name for stack in stacks for name, weight in stack.weights.items() if weight.any()
        }
        perturbation = self.perturbation
        if perturbation is not None:
            perturbation = dataclasses.replace(perturbation, stack=perturbation.stack.only(used))
        return dataclasses.replace(
            self,
            stack=self.stack.only(used),
            perturbation=perturbation,
            root_steps=self.root_steps and self.root_steps.only(used),
            kernel_steps=self.kernel_steps and self.kernel_steps.only(used),
            neighbourhood=self.neighbourhood.without_padding() if self.neighbourhood and "votes" in used else None,
            trees=self.trees.without_padding() if self.trees and "trees" in used else None,
        )

    def _projected(self, logs: Logits, features: Features) -> tuple[Components, NumpyOrJax] | None:
        if self.logit_projection is not None:
            return self.logit_projection(logs)
        return None if self.projection is None else self.projection(features)

    def correction(self, tempered: Logits, features: Features) -> Logits:
        """What the stack adds to the `tempered` log-probabilities, shaped as `for_stack` gives them."""
        logs = for_stack(self.pooling, tempered)
        predictors = logit_predictors(logs)
        fitted = {} if self.root_steps is None else self.root_steps.predictors(predictors)
        projected = self._projected(logs, features)
        if projected is not None and self.gaussians is not None:
            fitted |= self.gaussians.predictors(projected[0])
            if self.neighbourhood is not None:
                fitted |= self.neighbourhood.predictors(projected[0], logs.shape[-1])
            if self.kernel_steps is not None:
                fitted |= self.kernel_steps.predictors(projected[0])
        if self.trees is not None:
            fitted |= self.trees.predictors(features)
        predictors |= {name: by_columns(values.reshape(logs.shape)) for name, values in fitted.items()}
        correction = self.stack.correction(predictors)
        if self.perturbation is not None:
            correction = self.perturbation.correction(logs, predictors, correction, projected)
        return correction

    def _nearest_factor(self, tempered: Logits, correction: Logits, stop_early: bool = False) -> PerRow:
        """The a for which softmax(a log p) is nearest to the posterior, softmax(log p + correction)."""
        posterior = softmax(tempered + from_stack(self.pooling, correction, tempered))
        factor = matching_factor(tempered, posterior, stop_early)
        if self.refinement is None:
            return factor
        return factor + self.refinement * (refined_factor(tempered, posterior, factor) - factor)

    def calibrated_logits(self, tempered: Logits, correction: Logits) -> Logits:
        """The answer for a given correction. A fit scores its out-of-fold corrections with this."""
        return scale(tempered, 1 / self._nearest_factor(tempered, correction, stop_early=True))

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        tempered = tempered_logs(self.temperature, logits)
        return Scaling(self.temperature / self._nearest_factor(tempered, self.correction(tempered, features)))


@weights_record
class StackedPosterior(StackedTemperature, kind="posterior", takes_numpy=True):
    """The scaler of `auto`. It gives the stack's posterior itself, so the predicted class may change."""

    floor: Float[Stored, "_ _"] | None = None
    margin: Float[Stored, ""] | None = None  # The lead that another class needs, to replace the classifier's.

    @property
    def keeps_class(self) -> bool:
        return False

    def _final_correction(self, tempered: Logits, correction: Logits) -> Logits:
        if self.floor is not None:
            correction = with_floor(self.floor, for_stack(self.pooling, tempered), correction)
        correction = from_stack(self.pooling, correction, tempered)
        return correction if self.margin is None else with_close_calls_undone(self.margin, tempered, correction)

    def calibrated_logits(self, tempered: Logits, correction: Logits) -> Logits:
        return tempered + self._final_correction(tempered, correction)

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        tempered = tempered_logs(self.temperature, logits)
        correction = self._final_correction(tempered, self.correction(tempered, features))
        return Scaling(for_each_row(self.temperature, logits), correction)
