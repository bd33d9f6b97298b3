"""The one temperature that minimises NLL. Every method starts from it."""

import dataclasses

import numpy as np

from adats_jax.limits import MASKED_GAP
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.outputs.softmax import at_labels, centre, moments, unmasked
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.records import single
from adats_jax.runtime.sharding import chunk_slices

_SEARCH_FACTOR = 1e4  # The search reaches this far either side of the logits' own scale.
_MAX_STEPS = 60
_WARM_START_VALUES = 2**22
_MISTAKES_FOR_ITS_OWN = 5


def top_two_margins(logits: np.ndarray, rows: int = 1024) -> np.ndarray:
    """Of evenly spaced rows."""
    rows = max(16, min(rows, _WARM_START_VALUES // logits[0].size))
    top_two = np.partition(logits[:: max(1, len(logits) // rows)], -2, axis=-1)[..., -2:]
    return (top_two[..., 1].astype(np.float64) - top_two[..., 0]).ravel()


def _newton(outputs: ClassifierOutputs, margin: float, inverse: np.ndarray) -> np.ndarray:
    """Newton's method on margin / T, in which NLL is convex; it bisects when a step leaves the bracket."""
    low, high = np.full_like(inverse, 1 / _SEARCH_FACTOR), np.full_like(inverse, _SEARCH_FACTOR)
    weights, parts = outputs.row_weights, list(chunk_slices(len(outputs), outputs.logits[0].size))
    for _ in range(_MAX_STEPS):
        slope, curvature = np.zeros_like(inverse), np.full_like(inverse, 1e-30)
        for part in with_progress(parts, "Fitting one temperature"):
            centred = centre(outputs.logits[part]) / single(margin)
            finite, weight = unmasked(centred), weights[part].astype(np.float64)
            _, mean, variance = moments(centred, finite, single(inverse))
            slope += weight @ (mean - at_labels(finite, outputs.labels[part]))
            curvature += weight @ np.maximum(variance, 0)
        low, high = np.where(slope < 0, inverse, low), np.where(slope > 0, inverse, high)
        newton, previous = inverse - slope / curvature, inverse
        inverse = np.where((newton >= low) & (newton <= high), newton, np.sqrt(low * high))
        if np.abs(inverse / previous - 1).max() < 1e-4:
            break
    return inverse


def best_temperature(outputs: ClassifierOutputs) -> np.ndarray:
    """A scalar; in a multi-label task, one for each label."""
    margins = top_two_margins(outputs.logits, 256)
    margins = margins[(margins > 0) & (margins < MASKED_GAP)]
    margin, inverse = np.median(margins) if len(margins) else 1.0, np.full(outputs.labels.shape[1:], 2.0)
    if (stride := outputs.logits.size // _WARM_START_VALUES) > 1:
        inverse = _newton(outputs.take(slice(None, None, stride)), margin, inverse)
    temperature = single(margin / _newton(outputs, margin, inverse))
    if outputs.multilabel:  # Without mistakes, a label's own temperature would run to 0.
        is_scarce = (outputs.logits.argmax(axis=-1) != outputs.labels).sum(axis=0) < _MISTAKES_FOR_ITS_OWN
        if is_scarce.any():
            temperature[is_scarce] = best_temperature(as_cells(outputs))
    return temperature


def as_cells(outputs: ClassifierOutputs) -> ClassifierOutputs:
    """A multi-label task as one binary task, with a row for each row and label."""
    weights = np.repeat(outputs.row_weights, outputs.labels[0].size)
    logits = outputs.logits.reshape(-1, outputs.logits.shape[-1])
    return dataclasses.replace(
        outputs, logits=logits, labels=outputs.labels.ravel(), features=None, groups=None, weights=weights
    )
