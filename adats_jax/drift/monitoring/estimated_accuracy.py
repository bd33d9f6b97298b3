"""Estimating the classifier's accuracy on rows that have no labels."""

from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.reference.multilabel import LabelReference
from adats_jax.calibrators.reference.reference import Reference
from adats_jax.drift.monitoring.detection import Detection
from adats_jax.numerics.softmax import at_labels
from adats_jax.statistics.label_shift import restoring_weights, reweighted
from adats_jax.statistics.rates import STANDARD_ERRORS_FOR_95_PERCENT

# Under moved inputs the estimate is a heuristic. These were set on the development batches of docs/results.md.
_LEAST_ERROR = 0.01
# The error grows with the accuracy that was lost.
_ERROR_PER_LOSS = 0.5
_ERROR_PER_LOSS_WITH_SHARES = 0.2
_ENTROPY_OPTIMISM = 0.15  # The estimate by entropy is too high by this share of its gap to the mean confidence.
_LEAST_VISIBLE_LOSS = 0.03  # Set on the development streams of docs/results.md.


class AccuracyEstimate(NamedTuple):
    value: float
    sampling_error: float  # Half the width of a 95% interval.
    interval: tuple[float, float]
    is_blind: bool  # Whether the inputs moved in a way that confidence does not show, so that `value` says nothing.


def _expected_accuracy(reference: AnyReference, found: Detection, class_weights: np.ndarray) -> float:
    """The mean probability of the predicted class, once the classes are reweighted."""
    plain, corrected, _ = found.measured
    confidence = at_labels(reweighted(corrected, class_weights), plain.argmax(axis=-1))
    return float(np.average(confidence, axis=0, weights=found.weights).mean() + reference.accuracy_offset)


def _sampling_error(reference: AnyReference, found: Detection, accuracy: float) -> float:
    """Half the width of a 95% interval, from the noise of both sets of rows and the variation between periods."""
    size = float(found.weights.sum())
    if isinstance(reference, LabelReference):  # A row's cells are not independent, so the fit measured the error.
        variance = float(reference.accuracy_error) ** 2 * (1 + float(reference.effective_size) / size)
        if found.kind == "classes":  # Estimating the shares adds about as much error again.
            variance *= 4
        variance += reference.periods.accuracy_variance(found.rows)
    else:
        variance = accuracy * (1 - accuracy) * (1 / size + found.reference_variance) + 1 / size**2
        predicted_shares = np.bincount(found.measured.plain.argmax(axis=1), found.weights, len(reference.prior)) / size
        variance += reference.periods.accuracy_variance_given(predicted_shares, found.rows)
    return STANDARD_ERRORS_FOR_95_PERCENT * variance**0.5


def _under_covariate_shift(reference: Reference, found: Detection) -> AccuracyEstimate:
    weights = found.weights
    before = float(reference.accuracy)
    shares = found.class_shares if found.shares_are_known else reference.prior
    if_shares_held = _expected_accuracy(reference, found, restoring_weights(found.measured.corrected, weights, shares))
    accuracy = if_shares_held
    if not found.shares_are_known:
        # That is too low if the shares moved too. Counting the rows of low entropy (Garg et al.) needs no shares.
        *_, entropies, confidences = found.measured.measurements.T
        confidence = float(np.average(confidences, weights=weights))
        below = np.average(entropies <= reference.entropy_threshold, weights=weights)
        by_entropy = float(before + below - reference.share_below_threshold)
        by_entropy -= _ENTROPY_OPTIMISM * max(0, confidence - by_entropy)
        highest = confidence + max(0, float(reference.accuracy_offset))
        accuracy = min(max(if_shares_held, by_entropy), highest)
    error_per_loss = _ERROR_PER_LOSS_WITH_SHARES if found.shares_are_known else _ERROR_PER_LOSS
    heuristic_error = _LEAST_ERROR + error_per_loss * abs(before - accuracy)
    # Rows that lean to one class may be sure and wrong, or the shares may have moved. The interval allows both.
    lowest = min(accuracy - heuristic_error, if_shares_held - _LEAST_ERROR)

    # The heuristic reads harm from lost confidence, as a network shows it. A model of a table may move to where its
    # rule no longer holds, and stay as sure as ever.
    is_blind = not found.has_embedding and if_shares_held > before - _LEAST_VISIBLE_LOSS
    is_blind |= found.kind == "scores"  # What another classifier's confidence is worth, only labels can say.
    accuracy = float(np.clip(accuracy, 0, 1))
    error = _sampling_error(reference, found, accuracy)
    interval = max(0.0, lowest - error), min(1.0, accuracy + error + heuristic_error)
    return AccuracyEstimate(accuracy, error, interval, is_blind)


def estimate_accuracy(reference: AnyReference, found: Detection) -> AccuracyEstimate:
    """The mean probability of the predicted class, corrected for the drift that was `found`."""
    has_moved = found.kind in ("inputs", "scores")
    if has_moved and isinstance(reference, Reference):  # No heuristic is known for a multi-label task.
        return _under_covariate_shift(reference, found)
    has_other_shares = found.kind == "classes" and (found.shares_explain or found.shares_are_known)
    shares = found.class_shares if has_other_shares else reference.prior
    accuracy = float(np.clip(_expected_accuracy(reference, found, shares / reference.prior), 0, 1))
    error = _sampling_error(reference, found, accuracy)
    return AccuracyEstimate(accuracy, error, (max(0.0, accuracy - error), min(1.0, accuracy + error)), has_moved)
