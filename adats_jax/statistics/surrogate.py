"""A rough copy of the classifier, which predicts its scores from its features: a ridge regression on random units."""

import numpy as np
from jaxtyping import Float

from adats_jax.runtime.records import Stored, float32, weights_record

_READ_COMPONENTS = 32
# These were set on the development streams of docs/results.md. A linear regression strayed twice as far there.
_UNITS = 256
_STEEPNESS = 2.0  # The standard deviation of a unit's input.
_RIDGE = 0.003
_STRETCHES = 32  # Each is held out in turn, as a new period would be.


def _hidden(components: np.ndarray, directions: Stored, offsets: Stored) -> np.ndarray:
    """A constant, and then the units. They are bounded, so a far-off row gets no wild prediction."""
    units = np.tanh(components[:, :_READ_COMPONENTS] @ directions + offsets)
    return np.column_stack([np.ones(len(units), np.float32), units])


@weights_record
class Surrogate:
    directions: Float[Stored, "components units"]
    offsets: Float[Stored, " units"]
    coefficients: Float[Stored, "_ scores"]

    def __call__(self, components: np.ndarray) -> np.ndarray:
        return _hidden(components, self.directions, self.offsets) @ np.asarray(self.coefficients)


def fit_surrogate(components: np.ndarray, scores: np.ndarray, rng: np.random.Generator) -> tuple[Surrogate, np.ndarray]:
    """The surrogate, and each row's residual from one that never saw its stretch of the rows."""
    read = components[:, :_READ_COMPONENTS]
    usual_length = np.sqrt(np.square(read).sum(axis=1).mean()) + 1e-6
    directions = float32(rng.standard_normal((read.shape[1], _UNITS)) * _STEEPNESS / usual_length)
    offsets = float32(rng.standard_normal(_UNITS))
    hidden = _hidden(components, directions, offsets).astype(np.float64)

    gram = hidden.T @ hidden + np.diag(_RIDGE * len(hidden) * hidden.var(axis=0) + 1e-3)
    influence = hidden @ np.linalg.inv(gram)
    coefficients = influence.T @ scores
    residuals = scores - hidden @ coefficients
    # A ridge regression's held-out residuals follow from its own, by the rows' leverage, with no need to fit it again.
    for part in np.array_split(np.arange(len(hidden)), _STRETCHES):
        leverage = influence[part] @ hidden[part].T
        residuals[part] = np.linalg.solve(np.eye(len(part)) - leverage, residuals[part])
    return Surrogate(directions, offsets, float32(coefficients)), residuals
