"""How far `adats` moves from the temperature that is nearest the posterior in KL, to that nearest in squared error.

The first has the lower NLL, and the second the lower ECE. It moves only as far as there is ECE to be won.
"""

import numpy as np

from adats_jax.limits import DEFAULT_BINS
from adats_jax.numerics.nearest_softmax import matching_factor, refined_factor
from adats_jax.numerics.softmax import Logits, PerRow, at_labels, scale, softmax
from adats_jax.runtime.records import float32

_ROWS = 2048  # No label is drawn, so these are enough.
_WORTH_THE_WHOLE_MOVE = 0.015  # In ECE. The move costs about 1% of NLL, and this is the noise in 5,000 rows' ECE.


def fit_refinement(logs: Logits, correction: Logits, weights: np.ndarray) -> np.ndarray:
    """A share from 0 to 1. The rows are in random order, and their `correction` is out of fold."""
    logs = logs[:_ROWS]
    weights = weights[:_ROWS]
    posterior = softmax(logs + correction[:_ROWS])
    chance_of_being_right = at_labels(posterior, logs.argmax(axis=-1))

    def expected_ece(factor: PerRow) -> float:
        """If the posterior is the truth."""
        confidence = softmax(scale(logs, 1 / factor)).max(axis=-1)
        bins = np.digitize(confidence, np.arange(1, DEFAULT_BINS) / DEFAULT_BINS)
        gaps = np.bincount(bins, weights * (confidence - chance_of_being_right))
        return float(np.abs(gaps).sum() / weights.sum())

    by_divergence = matching_factor(logs, posterior, stop_early=True)
    won = expected_ece(by_divergence) - expected_ece(refined_factor(logs, posterior, by_divergence))
    return float32(np.clip(won / _WORTH_THE_WHOLE_MOVE, 0, 1))
