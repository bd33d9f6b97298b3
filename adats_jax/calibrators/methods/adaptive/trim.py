"""The last step: a factor on each row's logits that makes its confidence, and not only its NLL, right.

The temperature that is nearest in KL is overconfident where the evidence favours another class, since it would
have to flatten every class to lift that one. So log(factor) gets a + b (confidence - 1/2) + c log(factor), with
a, b and c fitted on NLL plus the log loss of the confidence.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from adats_jax.outputs.softmax import FAR, Logits, PerRow, at_labels, centre, exp_of, moments, unmasked
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.records import namespace, single

_CONFIDENCE_WEIGHT = 1.5
_PENALTY = 20.0
_STEPS = 3
_LONGEST_STEP = 0.3


def _inputs(centred: Logits, factor: PerRow) -> list[Any]:
    xp = namespace(centred)
    confidence = 1 / exp_of(xp.maximum(centred, -1e4 * FAR) * factor[..., None]).sum(axis=-1)
    return [xp.ones_like(factor), confidence - 0.5, xp.log(factor)]


def trimmed(logits: Logits, factor: PerRow, trim: Any) -> PerRow:
    inputs = _inputs(centre(logits), factor)
    return factor * namespace(logits).exp(sum(trim[index] * value for index, value in enumerate(inputs)))


def _slopes(centred: np.ndarray, factor: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's gradient and Fisher information with respect to log(factor)."""
    finite = unmasked(centred)
    confidence, mean, variance = moments(centred, finite, factor)
    log_odds_slope = -factor * mean / np.maximum(1 - confidence, 1e-6)
    miss = confidence - (centred.argmax(axis=-1) == labels)
    return (
        factor * (mean - at_labels(finite, labels)) + _CONFIDENCE_WEIGHT * miss * log_odds_slope,
        factor**2 * variance + _CONFIDENCE_WEIGHT * confidence * (1 - confidence) * log_odds_slope**2,
    )


def fit_trim(
    logits: Callable[[slice], Any],
    parts: list[slice],
    factor: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The trim of all rows, and each row's out-of-fold trim, shaped (3, rows, 1): one step without the row's fold."""
    inputs = np.concatenate([np.stack(_inputs(centre(logits(part)), factor[part]), axis=-1) for part in parts])
    trim, each = np.zeros(3), [folds == fold for fold in range(folds.max() + 1)]

    def stepped(rows: Any) -> np.ndarray:
        used = inputs[rows].reshape(-1, 3).astype(np.float64)
        curvature = (used.T * (weights[:, None] * information)[rows].ravel()) @ used + _PENALTY * np.eye(3)
        step = np.linalg.solve(curvature, (weights[:, None] * gradient)[rows].ravel() @ used + _PENALTY * trim)
        return trim - step.clip(-_LONGEST_STEP, _LONGEST_STEP)

    for _ in with_progress(range(_STEPS), "Trimming the confidence"):
        current = single(factor * np.exp(inputs @ trim))
        slopes = (_slopes(centre(logits(part)), current[part], labels[part]) for part in parts)
        gradient, information = map(np.concatenate, zip(*slopes, strict=True))
        trim, by_fold = stepped(slice(None)), np.stack([stepped(~rows) for rows in each])
    return single(trim), single(by_fold[folds].T[..., None])
