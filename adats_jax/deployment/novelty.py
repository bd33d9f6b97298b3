"""Novelty: the share of calibration rows that are more ordinary than a row.

A row is ordinary if its largest logit is large, and if its features are near those of a calibration row.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.outputs.landmarks import OUT_OF_REACH, Landmarks, as_landmarks
from adats_jax.outputs.softmax import Logits, exp_of
from adats_jax.runtime.records import Numbers, namespace, single, weights_record
from adats_jax.runtime.sharding import chunk_slices

_COMPONENTS = 160
_LANDMARKS = 3072
_QUANTILES = 1024
_TIE = 1e-4


def certainty(logits: Logits, temperature: Any, have_size: bool) -> Any:
    """The largest logit. Probabilities have lost its size, so for them it is the log-odds of the confidence."""
    xp, top = namespace(logits), logits.max(axis=-1, keepdims=True)
    if have_size:
        return top[:, 0] / temperature
    weights = exp_of((logits - top) / temperature)
    return -xp.log(xp.where(weights < 1, weights, 0).sum(axis=-1) + ((weights >= 1).sum(axis=-1) - 1) + 1e-20)


def _nearness(squared_distances: Any) -> Any:
    return -namespace(squared_distances).sqrt(squared_distances.min(axis=-1) + 1e-4)


@weights_record
class Novelty:
    """`units` and `quantiles` have an entry for each kind of input: with sized logits or not, with features or not."""

    units: Float[Numbers, "2 2"]
    quantiles: Float[Numbers, "2 2 quantiles"]
    landmarks: Landmarks | None = None
    is_embedding: Float[Numbers, ""] | None = None

    def squared_distances(self, components: Any, distances: Any) -> Any:
        """What the components leave out of a unit vector is shared with no landmark, so it adds to the distance."""
        assert self.landmarks is not None
        used = components[:, : self.landmarks.points.shape[0]]
        left_out = (
            2 - (used * used).sum(axis=-1, keepdims=True) - namespace(used).minimum(self.landmarks.squared_lengths, 1)
        )
        return distances + self.is_embedding * left_out

    def __call__(self, logits: Logits, components: Any, temperature: Any, have_size: bool) -> Any:
        kind, is_near = int(have_size), int(components is not None and self.landmarks is not None)
        ordinariness = certainty(logits, temperature, have_size) * self.units[kind, 0]
        if self.landmarks is not None and components is not None:
            distances = self.squared_distances(components, self.landmarks.squared_distances(components))
            ordinariness += _nearness(distances) * self.units[kind, 1]
        lead = self.quantiles[kind, is_near] - ordinariness[:, None]
        # Tied rows count for half. The ramp keeps rounding from deciding a tie.
        return (0.5 + namespace(logits).clip(lead / _TIE, -0.5, 0.5)).mean(axis=-1)


def _inverse_spread(values: np.ndarray) -> float:
    low, high = np.quantile(values, [0.05, 0.95])
    return 1 / max(high - low, 1e-3)


def fit_novelty(
    certainties: list[np.ndarray], components: Any, is_embedding: bool, groups: np.ndarray, weights: np.ndarray
) -> Novelty:
    """The rows are in random order. `certainties` are theirs without and with the logits' size."""
    nearness, novelty = np.zeros(len(groups)), Novelty(single(0), single(0))
    if components is not None:
        landmarks = as_landmarks(components[:_LANDMARKS, :_COMPONENTS])
        novelty = Novelty(single(0), single(0), landmarks, single(is_embedding))
        for part in chunk_slices(len(groups), _LANDMARKS):
            distances = landmarks.distances_to_others(components[part], groups[part], groups[:_LANDMARKS])
            nearness[part] = _nearness(novelty.squared_distances(components[part], distances))
        nearness[nearness < -0.5 * OUT_OF_REACH**0.5] = 0  # All rows are one group.
    units = single([[_inverse_spread(values), _inverse_spread(nearness)] for values in certainties])
    levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    quantiles = [
        [
            np.quantile(values * own + nearness * near, levels, weights=weights, method="inverted_cdf")
            for near in (0, other)
        ]
        for values, (own, other) in zip(certainties, units, strict=True)
    ]
    return Novelty(units, single(quantiles), novelty.landmarks, novelty.is_embedding)
