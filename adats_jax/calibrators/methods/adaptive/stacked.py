"""The fitted models of `adats` and `adats-fused`: from predictors to a posterior, and from that to a scaling."""

import jax
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.gaussians import Gaussians
from adats_jax.calibrators.methods.adaptive.neighbourhood import Neighbourhood
from adats_jax.calibrators.methods.adaptive.perturbation import Perturbation
from adats_jax.calibrators.methods.adaptive.pooling import Pooling
from adats_jax.calibrators.methods.adaptive.stack import Stack, logit_predictors
from adats_jax.calibrators.methods.adaptive.steps import KernelSteps, RootSteps
from adats_jax.calibrators.scaling import Features, Logits, Scaler, Scaling, weights_record
from adats_jax.numerics.nearest_softmax import matching_factor
from adats_jax.numerics.projection import Projection
from adats_jax.numerics.softmax import MASKED, PerRow, centre, log_softmax, scale, softmax, unmasked
from adats_jax.runtime.records import NumpyOrJax, Stored, namespace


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


def nearest_factor(logs: Logits, correction: Logits, stop_early: bool = False) -> PerRow:
    """The a for which softmax(a log p) is nearest to the posterior, softmax(log p + correction)."""
    return matching_factor(logs, softmax(logs + correction), stop_early)


def with_floor(floor: NumpyOrJax, logs: Logits, correction: Logits) -> Logits:
    """The correction that adds `floor` to the posterior, so that no class is called impossible unless it is masked."""
    xp = namespace(logs)
    floored = xp.log(softmax(logs + correction) + floor)
    return xp.where(logs == MASKED, 0.0, floored - unmasked(logs))


@weights_record
class StackedTemperature(Scaler, kind="nearest-temperature"):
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
    floor: Float[Stored, "_ _"] | None = None  # Only a posterior has one.

    @property
    def uses_features(self) -> bool:
        return self.projection is not None

    def latents(self, features: Features) -> NumpyOrJax | None:
        if self.projection is None or self.gaussians is None:
            return None
        return self.projection(features)[0] @ self.gaussians.whitening

    def correction(self, tempered: Logits, features: Features) -> Logits:
        """What the stack adds to the `tempered` log-probabilities to get its posterior."""
        logs = for_stack(self.pooling, tempered)
        predictors = logit_predictors(logs)
        fitted = {} if self.root_steps is None else self.root_steps.predictors(predictors)
        projected = None
        if self.projection is not None and self.gaussians is not None:
            projected = self.projection(features)
            fitted |= self.gaussians.predictors(projected[0])
            if self.neighbourhood is not None:
                fitted |= self.neighbourhood.predictors(projected[0], logs.shape[-1])
            if self.kernel_steps is not None:
                fitted |= self.kernel_steps.predictors(projected[0])
        predictors |= {name: values.reshape(logs.shape) for name, values in fitted.items()}
        correction = self.stack.correction(predictors)
        if self.perturbation is not None:
            correction = self.perturbation.correction(logs, predictors, correction, projected)
        if self.floor is not None:
            correction = with_floor(self.floor, logs, correction)
        return from_stack(self.pooling, correction, tempered)

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        logs = tempered_logs(self.temperature, logits)
        return Scaling(self.temperature / nearest_factor(logs, self.correction(logs, features)))


@weights_record
class StackedPosterior(StackedTemperature, kind="posterior"):
    """The scaler of `adats-fused`. It gives the stack's posterior itself, so the predicted class may change."""

    @property
    def keeps_class(self) -> bool:
        return False

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        correction = self.correction(tempered_logs(self.temperature, logits), features)
        return Scaling(jax.numpy.broadcast_to(self.temperature, logits.shape[:-1]), correction)
