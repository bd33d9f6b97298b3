"""The fitted model of `adats` and `adats-fused`: from readings to a posterior, and from that to a scaling."""

from typing import Any

import jax
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.gaussians import Gaussians
from adats_jax.calibrators.methods.adaptive.neighbourhood import Neighbourhood
from adats_jax.calibrators.methods.adaptive.perturbation import Perturbation
from adats_jax.calibrators.methods.adaptive.pooling import Pooling
from adats_jax.calibrators.methods.adaptive.stack import Stack, logit_readings
from adats_jax.calibrators.methods.adaptive.trim import trimmed
from adats_jax.calibrators.scaling import Features, Logits, Scaler, Scaling, weights_record
from adats_jax.outputs.projection import Projection
from adats_jax.outputs.softmax import PerRow, centre, log_softmax, matching_factor, scale, softmax
from adats_jax.runtime.records import Numbers, namespace


def tempered_logs(logits: Logits, temperature: Any) -> Logits:
    """Log-probabilities under one temperature, shaped (rows, tasks, classes)."""
    logs = log_softmax(scale(centre(logits), temperature))
    return logs if logs.ndim == 3 else logs[:, None]


def sharpened(logs: Logits, correction: Logits, keeps_class: bool) -> tuple[Logits, PerRow]:
    """The logits that the answer is a multiple of, and that multiple before it is trimmed."""
    if keeps_class:
        return logs, matching_factor(logs, softmax(logs + correction))
    return logs + correction, namespace(logs).ones_like(correction.sum(axis=-1))


@weights_record
class Adaptive(Scaler, kind="adaptive"):
    """Gives each row the temperature that comes nearest to the posterior."""

    temperature: Float[Numbers, "*labels"]
    stack: Stack
    trim: Float[Numbers, " 3"]
    pooling: Pooling | None = None
    projection: Projection | None = None
    gaussians: Gaussians | None = None
    neighbourhood: Neighbourhood | None = None
    perturbation: Perturbation | None = None

    @property
    def uses_features(self) -> bool:
        return self.projection is not None

    def latents(self, features: Features) -> Any:
        if self.projection is None or self.gaussians is None:
            return None
        return self.projection(features)[0] @ self.gaussians.whitening

    def _correction(self, logs: Logits, features: Features) -> Logits:
        logs = logs if self.pooling is None else self.pooling.pool(logs)
        readings, projected = logit_readings(logs), None
        if self.projection is not None and self.gaussians is not None and self.neighbourhood is not None:
            projected = self.projection(features)
            evidence = self.gaussians.read(projected[0]) | self.neighbourhood.read(projected[0], logs.shape[-1])
            readings |= {name: reading.reshape(logs.shape) for name, reading in evidence.items()}
        correction = self.stack.correction(readings)
        if self.perturbation is not None:
            correction = self.perturbation.correction(logs, readings, correction, projected)
        return correction if self.pooling is None else self.pooling.spread(correction)

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        logs = tempered_logs(logits, self.temperature)
        correction = self._correction(logs, features)
        factor = trimmed(*sharpened(logs, correction, self.keeps_class), self.trim)
        temperature = self.temperature / factor.reshape(logits.shape[:-1])
        return Scaling(
            temperature, None if self.keeps_class else (factor[..., None] * correction).reshape(logits.shape)
        )


@weights_record
class Fused(Adaptive, kind="fused"):
    """Gives the posterior itself."""

    @property
    def keeps_class(self) -> bool:
        return False
