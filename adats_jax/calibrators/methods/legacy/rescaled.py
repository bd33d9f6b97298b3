"""Prediction for the `adats` and `adats-fused` calibrators of format 2.

Beside the parts of format 3 they have a kernel ridge regression of the labels, and a last factor on each row's logits.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.model import StackedTemperature, nearest_factor, tempered_logs
from adats_jax.calibrators.methods.adaptive.stack import Predictors
from adats_jax.calibrators.methods.legacy.ridge import VotesAndRidge
from adats_jax.calibrators.scaling import Features, Logits, Scaling, weights_record
from adats_jax.numerics.projection import Components
from adats_jax.numerics.softmax import FAR, centre, flushed_exp
from adats_jax.runtime.records import AnyArray


@weights_record
class _TwoRegressions(VotesAndRidge):
    """The first half of the coefficients' columns are for the labels, and the second half for the residuals."""

    def predictors(self, components: Components, classes: int) -> Predictors:
        predictors, columns = super().predictors(components, classes), self.labels.shape[1]
        both = predictors["residual_ridge"]
        return predictors | {"label_ridge": both[:, :columns], "residual_ridge": both[:, columns:]}


@weights_record
class Rescaled(StackedTemperature, kind="adaptive"):
    """With `trim` = (a, b, c), the factor f on the logits is multiplied by exp(a + b (confidence - 1/2) + c log f)."""

    neighbourhood: _TwoRegressions | None = None
    trim: Float[AnyArray, " 3"] | None = None

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        if self.trim is None:
            raise ValueError("trim is missing")
        logs = tempered_logs(self.temperature, logits)
        correction = self.correction(logs, features)
        factor = nearest_factor(logs, correction) if self.keeps_class else jnp.ones(logs.shape[:-1], logs.dtype)
        centred = jnp.maximum(centre(logs if self.keeps_class else logs + correction), -1e4 * FAR)
        confidence = 1 / flushed_exp(centred * factor[..., None]).sum(axis=-1)
        factor *= jnp.exp(self.trim[0] + self.trim[1] * (confidence - 0.5) + self.trim[2] * jnp.log(factor))
        scaled_correction = None if self.keeps_class else factor[..., None] * correction
        return Scaling(self.temperature / factor, scaled_correction)


@weights_record
class RescaledFused(Rescaled, kind="fused"):
    @property
    def keeps_class(self) -> bool:
        return False
