"""With augmented rows: a detector of perturbed rows, and a second stack for them.

The correction is (1 - g) * clean + g * perturbed, where g goes from 0 to 1 with the odds that the row is perturbed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.neighbourhood import COMPONENTS
from adats_jax.calibrators.methods.adaptive.stack import Predictors, Stack, fit_stack
from adats_jax.numerics import kernel_ridge
from adats_jax.numerics.landmarks import Landmarks, as_landmarks
from adats_jax.numerics.softmax import Logits, flushed_exp, unmasked
from adats_jax.runtime.records import AnyArray, float32, namespace, weights_record

_MAX_LOG_ODDS = 6.0


def _signs(logs: Logits, log_length: Any, regression: Any) -> dict[str, Any]:
    """What the detector reads, as the second of two classes: clean and perturbed."""
    xp = namespace(logs)
    entropy = -(flushed_exp(logs) * unmasked(logs)).sum(axis=-1).mean(axis=-1, keepdims=True)
    signs = {"entropy": entropy, "log_entropy": xp.log(entropy + 1e-4)}
    if regression is not None:
        signs |= {"log_length": log_length, "regression": regression}
    return {name: xp.stack([xp.zeros_like(sign), sign], axis=-1) for name, sign in signs.items()}


def _position(components: Any, log_length: Any) -> Any:
    return namespace(components).concatenate([components[:, :COMPONENTS], log_length], axis=1)


def _log_odds(scores: Any) -> Any:
    return namespace(scores).clip(scores[..., 1:] - scores[..., :1], -_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def with_severity(predictors: Predictors, log_odds: Any) -> dict[str, Any]:
    """The surer the detector, the worse the damage may be, so the second stack may flatten such rows more."""
    return predictors | {"severity": log_odds * predictors["log_probability"]}


def mixed(clean: Logits, perturbed: Logits, log_odds: Any) -> Logits:
    gate = 0.5 + 0.5 * namespace(clean).tanh(log_odds)  # sigmoid(2 * log_odds), without overflow
    return clean + gate * (perturbed - clean)


@weights_record
class Detector:
    stack: Stack
    inverse_spreads: Float[AnyArray, " _"] | None = None  # Damage often shows in components of little variance.
    landmarks: Landmarks | None = None
    inverse_width: Float[AnyArray, ""] | None = None
    coefficients: Float[AnyArray, "_ 1"] | None = None

    def log_odds(self, logs: Logits, projected: Any) -> Any:
        log_length = regression = None
        if self.landmarks is not None and self.inverse_width is not None:
            log_length = projected[1]
            distances = self.landmarks.squared_distances(_position(*projected) * self.inverse_spreads)
            regression = kernel_ridge.kernel(distances, self.inverse_width) @ self.coefficients
        return _log_odds(self.stack.correction(_signs(logs, log_length, regression)))


@weights_record
class Perturbation:
    detector: Detector
    stack: Stack
    prior_log_odds: Float[AnyArray, ""]

    def correction(self, logs: Logits, predictors: Predictors, clean: Logits, projected: Any) -> Logits:
        log_odds = self.detector.log_odds(logs, projected)
        perturbed = self.stack.correction(with_severity(predictors, log_odds))
        return mixed(clean, perturbed, log_odds + self.prior_log_odds)


def fit_detector(
    logs: Sequence[np.ndarray], projected: Sequence[Any], weights: np.ndarray, blocks: np.ndarray, folds: np.ndarray
) -> tuple[Detector, list[np.ndarray]]:
    """The first set is clean, and the others perturbed. Also returns each set's out-of-fold log-odds."""
    sets = len(logs)

    def interleaved(arrays: Sequence[np.ndarray]) -> np.ndarray:
        """So that the first rows, which become landmarks, come from every set."""
        return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])

    is_perturbed = np.arange(sets * len(weights)) % sets > 0
    balanced = float32(np.repeat(weights, sets) / np.where(is_perturbed, sets - 1, 1))
    parts: tuple = ()
    log_length = regression = None
    if projected[0] is not None:
        components, log_length = (interleaved(arrays) for arrays in zip(*projected, strict=True))
        position = _position(components, log_length)
        inverse_spreads = float32(1 / (position.std(axis=0) + 1e-3))
        landmarks = as_landmarks(position[: kernel_ridge.LANDMARKS] * inverse_spreads)
        distances = landmarks.squared_distances(position * inverse_spreads)
        inverse_width, targets = kernel_ridge.inverse_width(distances), float32(2 * is_perturbed - 1)[:, None]
        kernels = [kernel_ridge.kernel(distances, inverse_width)]
        coefficients, (regression,) = kernel_ridge.fit_ridge(kernels, targets, balanced, np.repeat(blocks, sets))
        parts = inverse_spreads, landmarks, inverse_width, coefficients
    even = np.full((len(balanced), 1, 2), np.log(0.5), np.float32)
    signs, labels = _signs(interleaved(logs), log_length, regression), is_perturbed[:, None].astype(int)
    stack = fit_stack(even, signs, labels, balanced, np.repeat(folds, sets), ["regression"], bias_penalty=1e-3)
    scores = stack.out_of_fold(signs, np.repeat(folds, sets))
    return Detector(stack.whole, *parts), [_log_odds(scores[index::sets]) for index in range(sets)]
