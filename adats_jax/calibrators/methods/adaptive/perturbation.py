"""With augmented rows: a detector of perturbed rows, and a second stack for them.

The correction is (1 - g) * clean + g * perturbed, where g goes from 0 to 1 with the odds that the row is perturbed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive import ridge
from adats_jax.calibrators.methods.adaptive.neighbourhood import COMPONENTS
from adats_jax.calibrators.methods.adaptive.stack import Stack, fit_stack, out_of_fold
from adats_jax.outputs.landmarks import Landmarks, as_landmarks
from adats_jax.outputs.softmax import Logits, exp_of, unmasked
from adats_jax.runtime.records import Numbers, namespace, single, weights_record

_MAX_LOG_ODDS = 6.0


def _signs(logs: Logits, log_length: Any, regression: Any) -> dict[str, Any]:
    """What the detector reads, as the second of two classes: clean and perturbed."""
    xp = namespace(logs)
    entropy = -(exp_of(logs) * unmasked(logs)).sum(axis=-1).mean(axis=-1, keepdims=True)
    signs = {"entropy": entropy, "log_entropy": xp.log(entropy + 1e-4)}
    if regression is not None:
        signs |= {"log_length": log_length, "regression": regression}
    return {name: xp.stack([xp.zeros_like(sign), sign], axis=-1) for name, sign in signs.items()}


def _position(components: Any, log_length: Any) -> Any:
    return namespace(components).concatenate([components[:, :COMPONENTS], log_length], axis=1)


def _log_odds(scores: Any) -> Any:
    return namespace(scores).clip(scores[..., 1:] - scores[..., :1], -_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def with_severity(readings: dict[str, Any], log_odds: Any) -> dict[str, Any]:
    """The surer the detector, the worse the damage may be, so the second stack may flatten such rows more."""
    return readings | {"severity": log_odds * readings["log_probability"]}


def mixed(clean: Logits, perturbed: Logits, log_odds: Any) -> Logits:
    gate = 0.5 + 0.5 * namespace(clean).tanh(log_odds)  # sigmoid(2 * log_odds), without overflow
    return clean + gate * (perturbed - clean)


@weights_record
class Detector:
    stack: Stack
    inverse_spreads: Float[Numbers, " _"] | None = None  # Damage often shows in components of little variance.
    landmarks: Landmarks | None = None
    inverse_width: Float[Numbers, ""] | None = None
    coefficients: Float[Numbers, "_ 1"] | None = None

    def log_odds(self, logs: Logits, projected: Any) -> Any:
        log_length = regression = None
        if self.landmarks is not None and self.inverse_width is not None:
            log_length = projected[1]
            distances = self.landmarks.squared_distances(_position(*projected) * self.inverse_spreads)
            regression = ridge.kernel(distances, self.inverse_width) @ self.coefficients
        return _log_odds(self.stack.correction(_signs(logs, log_length, regression)))


@weights_record
class Perturbation:
    detector: Detector
    stack: Stack
    prior_log_odds: Float[Numbers, ""]

    def correction(self, logs: Logits, readings: dict[str, Any], clean: Logits, projected: Any) -> Logits:
        log_odds = self.detector.log_odds(logs, projected)
        perturbed = self.stack.correction(with_severity(readings, log_odds))
        return mixed(clean, perturbed, log_odds + self.prior_log_odds)


def fit_detector(
    logs: Sequence[np.ndarray], projected: Sequence[Any], weights: np.ndarray, groups: np.ndarray, folds: np.ndarray
) -> tuple[Detector, list[np.ndarray]]:
    """The first set is clean, and the others perturbed. Also returns each set's out-of-fold log-odds."""
    sets = len(logs)

    def interleaved(arrays: Sequence[np.ndarray]) -> np.ndarray:
        """So that the first rows, which become landmarks, come from every set."""
        return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])

    is_perturbed = np.arange(sets * len(weights)) % sets > 0
    balanced = single(np.repeat(weights, sets) / np.where(is_perturbed, sets - 1, 1))
    parts: tuple = ()
    log_length = regression = None
    if projected[0] is not None:
        components, log_length = (interleaved(arrays) for arrays in zip(*projected, strict=True))
        position = _position(components, log_length)
        inverse_spreads = single(1 / (position.std(axis=0) + 1e-3))
        landmarks = as_landmarks(position[: ridge.LANDMARKS] * inverse_spreads)
        distances = landmarks.squared_distances(position * inverse_spreads)
        inverse_width, targets = ridge.kernel_inverse_width(distances), single(2 * is_perturbed - 1)[:, None]
        kernels = [ridge.kernel(distances, inverse_width)]
        coefficients, (regression,) = ridge.fit_ridge(kernels, targets, balanced, np.repeat(groups, sets))
        parts = inverse_spreads, landmarks, inverse_width, coefficients
    even = np.full((len(balanced), 1, 2), np.log(0.5), np.float32)
    signs, labels = _signs(interleaved(logs), log_length, regression), is_perturbed[:, None].astype(int)
    stack, by_fold = fit_stack(even, signs, ["regression"], labels, balanced, np.repeat(folds, sets), bias_penalty=1e-3)
    scores = out_of_fold(by_fold, signs, np.repeat(folds, sets))
    return Detector(stack, *parts), [_log_odds(scores[index::sets]) for index in range(sets)]
