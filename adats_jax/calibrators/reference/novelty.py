"""Novelty: the share of calibration rows that are more typical than a row.

A row is typical if its largest logit is large, and if its features are near those of the calibration rows.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.privacy.anonymity import choose_centres, quantiles_of_means
from adats_jax.calibrators.privacy.owners import Owners
from adats_jax.inputs.dependence.independence import dense_codes
from adats_jax.numerics.kernels import OUT_OF_REACH, Landmarks, as_landmarks
from adats_jax.numerics.projection import Components
from adats_jax.numerics.softmax import Logits, PerRow, confidence_log_odds
from adats_jax.runtime.chunks import chunk_slices
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, namespace, weights_record

_LANDMARKS = 3072  # They take 1.5 MB, and a row's distances 400,000 multiplications.
_QUANTILES = 1024  # Novelty comes in steps of about 0.001.
WIDTH_OF_NOVELTY = _LANDMARKS + _QUANTILES  # The values that it works out for each row.
_TIE = 1e-4  # Scores this close are tied: float32 rounding moves one by less.


@weights_record
class Novelty:
    """The distribution of typicality over the calibration rows. Typicality is a scaled logit score plus nearness.

    The first axis of `scales` and `quantiles` chooses the logit score: the log-odds of the confidence, or the largest
    logit over T. The second score says more, but needs raw logits.

    The second axis of `scales` is (logit score, nearness), and that of `quantiles` is (without features, with them).
    """

    scales: Float[Stored, "2 2"]
    quantiles: Float[Stored, "2 2 quantiles"]
    landmarks: Landmarks | None = None
    is_embedding: Float[Stored, ""] | None = None

    def nearness(self, components: Components, squared_distances: NumpyOrJax) -> PerRow:
        """Minus the distance to the nearest landmark.

        An embedding has unit length. The part of it that the components miss is taken to be orthogonal to the
        landmark's, so the two parts' squared lengths add to the squared distance.
        """
        assert self.landmarks is not None
        assert self.is_embedding is not None
        xp = namespace(components)
        used = components[:, : self.landmarks.points.shape[0]]
        missed = 2 - (used * used).sum(axis=-1, keepdims=True) - xp.minimum(self.landmarks.squared_lengths, 1)
        return -xp.sqrt((squared_distances + self.is_embedding * missed).min(axis=-1) + 1e-4)

    def __call__(self, logits: Logits, components: Components | None, temperature: NumpyOrJax, are_raw: bool) -> PerRow:
        kind = int(are_raw)
        has_features = 0
        score = logits.max(axis=-1) / temperature if are_raw else confidence_log_odds(temperature, logits)
        typicality = score * self.scales[kind, 0]
        if self.landmarks is not None and components is not None:
            nearness = self.nearness(components, self.landmarks.squared_distances(components))
            typicality = typicality + nearness * self.scales[kind, 1]
            has_features = 1
        lead = self.quantiles[kind, has_features] - typicality[:, None]
        # Tied rows count for half. The ramp keeps rounding from deciding a tie.
        return (0.5 + namespace(logits).clip(lead / _TIE, -0.5, 0.5)).mean(axis=-1)


def _inverse_spread(values: np.ndarray) -> float:
    low, high = np.quantile(values, [0.05, 0.95])
    return 1 / max(high - low, 1e-3)


def _with_landmarks(points: np.ndarray, is_embedding: bool) -> Novelty:
    """A `Novelty` that can measure nearness to these points, and has no scales or quantiles yet."""
    return Novelty(float32(0), float32(0), as_landmarks(points), float32(is_embedding))


def _nearness_to_rows(components: np.ndarray, is_embedding: bool, units: np.ndarray) -> tuple[Novelty, np.ndarray]:
    """Take single rows as the landmarks. Also gives each row's nearness to the landmarks of other units."""
    novelty = _with_landmarks(components[:_LANDMARKS], is_embedding)
    assert novelty.landmarks is not None
    nearness = np.zeros(len(units))
    for part in chunk_slices(len(units), _LANDMARKS):
        distances = novelty.landmarks.distances_to_others(components[part], units[part], units[:_LANDMARKS])
        nearness[part] = novelty.nearness(components[part], distances)
    nearness[nearness < -0.5 * OUT_OF_REACH**0.5] = 0  # Every landmark is of the row's own unit.
    return novelty, nearness


def _nearness_to_means(components: np.ndarray, is_embedding: bool, owners: Owners) -> tuple[Novelty, np.ndarray] | None:
    """Take means of rows as the landmarks. Also gives each row's nearness. None if the rows are too few.

    A row is nearer to a mean that it is part of than a new row would be. So the units are split in two, and each half
    is measured against the means of the other. The first half's means are kept.
    """
    halves = dense_codes(owners.units) % 2
    centres = [choose_centres(components[halves == half], _LANDMARKS, owners.take(halves == half)) for half in (0, 1)]
    if not all(map(len, centres)):
        return None
    of_halves = [_with_landmarks(points, is_embedding) for points in centres]
    nearness = np.zeros(len(components))
    for half, novelty in enumerate(of_halves):
        assert novelty.landmarks is not None
        others = np.flatnonzero(halves != half)
        for part in chunk_slices(len(others), len(centres[half])):
            points = components[others[part]]
            nearness[others[part]] = novelty.nearness(points, novelty.landmarks.squared_distances(points))
    return of_halves[0], nearness


def fit_novelty(
    scores: tuple[np.ndarray, np.ndarray],
    components: np.ndarray | None,
    is_embedding: bool,
    weights: np.ndarray,
    owners: Owners,
) -> Novelty:
    """Record how typical the calibration rows are. They come in random order, with their two logit `scores`.

    So that no single row can be read from a calibrator's file, each stored value is a mean that their `owners` allow.
    """
    units = owners.units
    size = owners.size
    found: tuple[Novelty, np.ndarray] | None = None
    if components is not None and size == 1:
        found = _nearness_to_rows(components, is_embedding, units)
    elif components is not None:
        found = _nearness_to_means(components, is_embedding, owners)
    novelty, nearness = found or (Novelty(float32(0), float32(0)), np.zeros(len(units)))
    scales = float32([[_inverse_spread(score), _inverse_spread(nearness)] for score in scores])
    levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    quantiles = []
    for score, (score_scale, nearness_scale) in zip(scores, scales, strict=True):
        without_features = score * score_scale
        with_features = without_features + nearness * nearness_scale
        quantiles.append(
            [quantiles_of_means(one, weights, units, levels, size) for one in (without_features, with_features)]
        )
    return dataclasses.replace(novelty, scales=scales, quantiles=float32(quantiles))
