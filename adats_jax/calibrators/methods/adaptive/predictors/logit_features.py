"""The logits, in place of features that were not given. A network's logits are a linear view of its last layer."""

import numpy as np
from jaxtyping import Float

from adats_jax.numerics.projection import Components, Features, Projection, fit_projection
from adats_jax.numerics.softmax import MASKED, Logits
from adats_jax.numerics.softmax_regression import LOWEST_LOG
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, namespace, weights_record

_STEP = 0.5  # The lowest log-probability is rounded down by this, so that it is no row's own.


def _as_features(logs: Logits, lowest: NumpyOrJax) -> Features:
    """The log-probabilities less their mean. A class that was ruled out gets 0, or it would swamp all the others."""
    xp = namespace(logs)
    is_known = (logs[:, 0] >= lowest).astype("float32")
    clipped = xp.maximum(logs[:, 0], LOWEST_LOG)
    mean = (is_known * clipped).sum(axis=-1, keepdims=True) / is_known.sum(axis=-1, keepdims=True)
    return is_known * (clipped - mean)


@weights_record
class LogitProjection:
    projection: Projection
    lowest: Float[Stored, ""]  # No calibration row had a lower log-probability, unless the class was ruled out.

    def __call__(self, logs: Logits) -> tuple[Components, NumpyOrJax]:
        return self.projection(_as_features(logs, self.lowest))


def fit_logit_projection(logs: np.ndarray, rng: np.random.Generator) -> LogitProjection:
    of_an_even_share = -np.log(logs.shape[-1])  # Every row has a class that is at least this likely.
    seen = min(logs[logs > MASKED].min(), of_an_even_share)
    lowest = float32(_STEP * (np.floor(seen / _STEP) - 1))
    return LogitProjection(fit_projection(np.asarray(_as_features(logs, lowest)), rng), lowest)
