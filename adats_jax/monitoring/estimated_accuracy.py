"""Estimating the classifier's accuracy on rows that have no labels."""

from typing import NamedTuple

import numpy as np

from adats_jax.monitoring.detection import Detection
from adats_jax.monitoring.label_shift import restoring_weights, reweighted
from adats_jax.monitoring.reference import Reference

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


def estimate_accuracy(reference: Reference, found: Detection) -> AccuracyEstimate:
    """The mean probability of the predicted class, corrected for the drift that was `found`."""
    weights = found.weights
    old_shares = np.asarray(reference.class_shares, np.float64)
    predicted = np.arange(len(weights)), found.plain.argmax(axis=1)

    def expected_accuracy(class_weights: np.ndarray) -> float:
        confidence = reweighted(found.corrected, class_weights)[predicted]
        return float(np.average(confidence, weights=weights) + reference.accuracy_offset)

    if found.kind in ("none", "classes"):
        has_other_shares = found.kind == "classes" and (found.shares_explain or found.shares_are_known)
        shares = found.class_shares if has_other_shares else old_shares
        accuracy = expected_accuracy(shares / old_shares)
        lowest = accuracy
        heuristic_error = 0.0
        is_blind = False
    else:
        shares = found.class_shares if found.shares_are_known else old_shares
        if_shares_held = expected_accuracy(restoring_weights(found.corrected, weights, shares))
        accuracy = if_shares_held
        if not found.shares_are_known:
            # That is too low if the shares moved too. Counting the rows of low entropy (Garg et al.) needs no shares.
            confidence = float(np.average(found.plain[predicted], weights=weights))
            below = np.average(found.entropy <= reference.entropy_threshold, weights=weights)
            by_entropy = float(reference.accuracy + below - reference.share_below_threshold)
            by_entropy -= _ENTROPY_OPTIMISM * max(0, confidence - by_entropy)
            highest = confidence + max(0, float(reference.accuracy_offset))
            accuracy = min(max(if_shares_held, by_entropy), highest)
        error_per_loss = _ERROR_PER_LOSS_WITH_SHARES if found.shares_are_known else _ERROR_PER_LOSS
        heuristic_error = _LEAST_ERROR + error_per_loss * abs(float(reference.accuracy) - accuracy)
        # Rows that lean to one class may be sure and wrong, or the shares may have moved. The interval allows both.
        lowest = min(accuracy - heuristic_error, if_shares_held - _LEAST_ERROR)
        # The heuristic reads harm from lost confidence, as a network shows it. A model of a table may move to where
        # its rule no longer holds, and stay as sure as ever.
        is_blind = not found.has_embedding and if_shares_held > float(reference.accuracy) - _LEAST_VISIBLE_LOSS
        is_blind |= found.kind == "scores"  # What another classifier's confidence is worth, only labels can say.

    accuracy = float(np.clip(accuracy, 0, 1))
    size = float(weights.sum())
    variance = accuracy * (1 - accuracy) * (1 / size + found.reference_variance) + 1 / size**2
    predicted_shares = np.bincount(predicted[1], weights, len(old_shares)) / size
    variance += reference.periods.accuracy_variance_given(predicted_shares, found.rows)
    sampling_error = 1.96 * variance**0.5
    interval = max(0.0, lowest - sampling_error), min(1.0, accuracy + sampling_error + heuristic_error)
    return AccuracyEstimate(accuracy, sampling_error, interval, is_blind)
