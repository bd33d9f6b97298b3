"""Prediction for the `adats` and `adats-fused` calibrators of formats 3 and 4.

In place of Newton steps, their neighbourhood has a kernel ridge regression of the residuals.
"""

from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.model import StackedPosterior, StackedTemperature
from adats_jax.calibrators.methods.adaptive.neighbourhood import Neighbourhood
from adats_jax.calibrators.methods.adaptive.stack import Predictors
from adats_jax.calibrators.scaling import weights_record
from adats_jax.numerics.kernel import kernel
from adats_jax.numerics.projection import Components
from adats_jax.runtime.records import AnyArray

_VOTE_FLOOR = 0.003


@weights_record
class VotesAndRidge(Neighbourhood):
    inverse_kernel_width: Float[AnyArray, ""]
    coefficients: Float[AnyArray, "_ _"]  # For the first landmarks.

    def predictors(self, components: Components, classes: int) -> Predictors:
        distances = self.landmarks.squared_distances(components)
        basis = kernel(distances[:, : len(self.coefficients)], self.inverse_kernel_width)
        return {"votes": self.votes(distances, classes, _VOTE_FLOOR), "residual_ridge": basis @ self.coefficients}


@weights_record
class RidgeTemperature(StackedTemperature, kind="stacked-temperature"):
    neighbourhood: VotesAndRidge | None = None


@weights_record
class RidgePosterior(StackedPosterior, kind="stacked-posterior"):
    neighbourhood: VotesAndRidge | None = None
