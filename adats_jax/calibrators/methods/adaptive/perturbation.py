"""With augmented rows: a detector of perturbed rows, and a second stack for them.

The correction is (1 - g) * clean + g * perturbed, where the gate g rises with the odds that the row is perturbed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.stack import Predictors, Prior, Stack, fit_stack
from adats_jax.calibrators.privacy.anonymity import choose_centres, distinct_rows
from adats_jax.calibrators.privacy.owners import Owners
from adats_jax.numerics.kernels import Landmarks, as_landmarks, kernel, kernel_penalty, typical_distance
from adats_jax.numerics.newton_step import newton_step
from adats_jax.numerics.projection import Projected
from adats_jax.numerics.softmax import Logits, flushed_exp, unmasked
from adats_jax.runtime.chunks import pad_rows
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, namespace, weights_record

_MAX_LOG_ODDS = 6.0  # Odds of 400 to 1. They are a predictor too, and must not grow without bound on strange rows.
_COMPONENTS = 128
_MAX_CENTRES = 1024
# These two were chosen on the development data of docs/results.md.
_RIDGE = 0.2
_WIDTH = 0.5  # The kernel's, as a share of the median squared distance from a row to a centre.
_NO_PRIOR = Prior(np.zeros((1, 2), np.float32), bias_variance=1e3)


def _detector_predictors(logs: Logits, of_features: Predictors) -> Predictors:
    """The detector is a stack of two classes, clean and perturbed. Each predictor is 0 for the first."""
    xp = namespace(logs)
    entropy = -(flushed_exp(logs) * unmasked(logs)).sum(axis=-1).mean(axis=-1, keepdims=True)
    predictors = {"entropy": entropy, "log_entropy": xp.log(entropy + 1e-4)} | of_features
    return {name: xp.stack([xp.zeros_like(values), values], axis=-1) for name, values in predictors.items()}


def _position(components: NumpyOrJax, log_length: NumpyOrJax) -> NumpyOrJax:
    """Where a row lies for the detector: its leading components, and the log of its length."""
    return namespace(components).concatenate([components[:, :_COMPONENTS], log_length], axis=1)


def _log_odds(scores: Logits) -> NumpyOrJax:
    return namespace(scores).clip(scores[..., 1:] - scores[..., :1], -_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def with_severity(predictors: Predictors, log_odds: NumpyOrJax) -> Predictors:
    """Adds log-odds times log p, with which the second stack can flatten a row more the more perturbed it looks."""
    return predictors | {"severity": log_odds * predictors["log_probability"]}


def mixed(clean: Logits, perturbed: Logits, log_odds: NumpyOrJax) -> Logits:
    """Blend the two stacks' corrections by the log-odds that each row is perturbed."""
    gate = 0.5 + 0.5 * namespace(clean).tanh(log_odds)  # sigmoid(2 * log_odds), without overflow.
    return clean + gate * (perturbed - clean)


@weights_record
class Detector:
    """Gives the log-odds that a row is perturbed, from the entropy of its probabilities.

    With features, it also has a kernel ridge regression of being perturbed on their standardised components.
    """

    stack: Stack
    inverse_spreads: Float[Stored, " _"] | None = None  # Damage often shows in components of little variance.
    landmarks: Landmarks | None = None
    inverse_width: Float[Stored, ""] | None = None
    coefficients: Float[Stored, "_ 1"] | None = None

    def _regression(self, squared_distances: NumpyOrJax) -> NumpyOrJax:
        assert self.inverse_width is not None
        assert self.coefficients is not None
        return kernel(squared_distances, self.inverse_width) @ self.coefficients

    def log_odds(self, logs: Logits, projected: tuple[NumpyOrJax, NumpyOrJax] | None) -> NumpyOrJax:
        of_features = {}
        if self.landmarks is not None and projected is not None:
            assert self.inverse_spreads is not None
            regression = self.landmarks.from_distances(self._regression, _position(*projected) * self.inverse_spreads)
            of_features = {"log_length": projected[1], "regression": regression}
        return _log_odds(self.stack.correction(_detector_predictors(logs, of_features)))


@weights_record
class Perturbation:
    """The detector and the stack for perturbed rows. `prior_log_odds` sets how readily that stack takes over."""

    detector: Detector
    stack: Stack
    prior_log_odds: Float[Stored, ""]

    def correction(
        self, logs: Logits, predictors: Predictors, clean: Logits, projected: tuple[NumpyOrJax, NumpyOrJax] | None
    ) -> Logits:
        log_odds = self.detector.log_odds(logs, projected)
        perturbed = self.stack.correction(with_severity(predictors, log_odds))
        return mixed(clean, perturbed, log_odds + self.prior_log_odds)


def _interleaved(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Each row followed by its copies, so that the first rows, which become landmarks, are of every kind."""
    return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])


def _fit_regression(
    position: np.ndarray, is_perturbed: np.ndarray, weights: np.ndarray, folds: np.ndarray, sets: int, owners: Owners
) -> tuple[dict[str, Any], np.ndarray] | None:
    """The kernel regression as fields of a `Detector`, and its values out of fold. None if there are too few rows."""
    inverse_spreads = float32(1 / (position.std(axis=0) + 1e-3))
    points = position * inverse_spreads
    # A row and its copies are alike, so together they count as one distinct row.
    with_their_copies = points.reshape(-1, sets, points.shape[1])
    distinct = distinct_rows(points[::sets])
    candidates = with_their_copies[distinct].reshape(-1, points.shape[1])
    centres = choose_centres(candidates, _MAX_CENTRES, owners.take(distinct.repeat(sets)), owners.size * sets)
    if not len(centres):
        return None
    landmarks = as_landmarks(centres)
    distances = np.asarray(landmarks.squared_distances(points))[:, : len(centres)]
    inverse_width = float32(1 / (_WIDTH * typical_distance(distances[:256])))
    basis = np.asarray(kernel(distances, inverse_width))
    # For squared error, one Newton step is the whole solution.
    residuals = float32(weights * (2 * is_perturbed - 1))[:, None]
    step = newton_step(basis, residuals, weights[:, None], _RIDGE * kernel_penalty(centres, inverse_width), folds)
    fields = {
        "inverse_spreads": inverse_spreads,
        "landmarks": landmarks,
        "inverse_width": inverse_width,
        "coefficients": pad_rows(step.whole, len(landmarks.squared_lengths)),
    }
    return fields, step.out_of_fold(basis, folds)


def fit_detector(
    logs: Sequence[np.ndarray], projected: Sequence[Projected], weights: np.ndarray, folds: np.ndarray, owners: Owners
) -> tuple[Detector, list[NumpyOrJax]]:
    """The detector, and each set's out-of-fold log-odds of being perturbed.

    The first set is clean, and the others are perturbed. `projected` is empty to work from the logits alone.
    """
    sets = len(logs)
    is_perturbed = np.arange(sets * len(weights)) % sets > 0
    folds = np.repeat(folds, sets)
    balanced = float32(np.repeat(weights, sets) / np.where(is_perturbed, sets - 1, 1))
    regression_fields: dict[str, Any] = {}
    of_features: Predictors = {}
    if projected:
        components, log_length = map(_interleaved, zip(*projected, strict=True))
        position = np.asarray(_position(components, log_length))
        if found := _fit_regression(position, is_perturbed, balanced, folds, sets, owners):
            regression_fields, regression = found
            of_features = {"log_length": log_length, "regression": regression}
    even_odds = np.full((len(balanced), 1, 2), np.log(0.5), np.float32)
    predictors = _detector_predictors(_interleaved(logs), of_features)
    targets = float32(np.column_stack([~is_perturbed, is_perturbed]))[:, None]
    stack = fit_stack(even_odds, predictors, targets, balanced, folds, _NO_PRIOR, fitted=["regression"])
    scores = stack.out_of_fold(predictors, folds)
    log_odds = [_log_odds(scores[index::sets]) for index in range(sets)]
    return Detector(stack.whole, **regression_fields), log_odds
