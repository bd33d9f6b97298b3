"""The fitted models of `adats` and `adats-fused`: from predictors to a posterior, and from that to a scaling."""

import jax
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.gaussians import Gaussians
from adats_jax.calibrators.methods.adaptive.neighbourhood import Neighbourhood
from adats_jax.calibrators.methods.adaptive.perturbation import Perturbation
from adats_jax.calibrators.methods.adaptive.pooling import Pooling
from adats_jax.calibrators.methods.adaptive.stack import Stack, logit_predictors
from adats_jax.calibrators.scaling import Features, Logits, Scaler, Scaling, weights_record
from adats_jax.numerics.projection import Projection
from adats_jax.numerics.softmax import PerRow, centre, log_softmax, matching_factor, scale, softmax
from adats_jax.runtime.records import AnyArray


def tempered_logs(temperature: AnyArray, logits: Logits) -> Logits:
    """log p: the log-probabilities under one temperature, shaped (rows, tasks, classes)."""
    logs = log_softmax(scale(centre(logits), temperature))
    return logs if logs.ndim == 3 else logs[:, None]


def nearest_factor(logs: Logits, correction: Logits) -> PerRow:
    """The b for which softmax(b log p) is nearest to the posterior, softmax(log p + correction)."""
    return matching_factor(logs, softmax(logs + correction))


@weights_record
class Adaptive(Scaler, kind="stacked-temperature"):
    """Gives each row the temperature that comes nearest to the posterior."""

    temperature: Float[AnyArray, "*labels"]
    stack: Stack
    pooling: Pooling | None = None
    projection: Projection | None = None
    gaussians: Gaussians | None = None
    neighbourhood: Neighbourhood | None = None
    perturbation: Perturbation | None = None

    @property
    def uses_features(self) -> bool:
        return self.projection is not None

    def latents(self, features: Features) -> AnyArray | None:
        if self.projection is None or self.gaussians is None:
            return None
        return self.projection(features)[0] @ self.gaussians.whitening

    def correction(self, logs: Logits, features: Features) -> Logits:
        logs = logs if self.pooling is None else self.pooling.pool(logs)
        predictors, projected = logit_predictors(logs), None
        if self.projection is not None and self.gaussians is not None:
            projected = self.projection(features)
            of_features = self.gaussians.predictors(projected[0])
            if self.neighbourhood is not None:
                of_features |= self.neighbourhood.predictors(projected[0], logs.shape[-1])
            predictors |= {name: values.reshape(logs.shape) for name, values in of_features.items()}
        correction = self.stack.correction(predictors)
        if self.perturbation is not None:
            correction = self.perturbation.correction(logs, predictors, correction, projected)
        return correction if self.pooling is None else self.pooling.spread(correction)

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        logs = tempered_logs(self.temperature, logits)
        factor = nearest_factor(logs, self.correction(logs, features))
        return Scaling(self.temperature / factor.reshape(logits.shape[:-1]))


@weights_record
class Fused(Adaptive, kind="stacked"):
    """Gives the posterior itself."""

    @property
    def keeps_class(self) -> bool:
        return False

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        correction = self.correction(tempered_logs(self.temperature, logits), features)
        return Scaling(jax.numpy.broadcast_to(self.temperature, logits.shape[:-1]), correction.reshape(logits.shape))
