"""What labelled rows say of accuracy, and of a calibrator. A multi-label task is a binary task for each label."""

from collections.abc import Sequence

import numpy as np

from adats_jax.calibrators.reference import AnyReference
from adats_jax.drift.monitoring.batch import Batch
from adats_jax.drift.monitoring.representation import predictions, probabilities_of
from adats_jax.numerics.softmax import softmax
from adats_jax.statistics import rates
from adats_jax.statistics.bias import class_outcomes, gap_sizes
from adats_jax.statistics.effective_size import effective_weights
from adats_jax.statistics.ordinary_periods import FALSE_ALARMS, usual_gap
from adats_jax.statistics.tally import Tally, tally

# As a share of the NLL. The noise of a fit may cost a classifier that was calibrated already about this much.
_LEAST_HARM = 0.01


def accuracy_from_labels(batch: Batch, reference: AnyReference) -> tuple[float, tuple[float, float]]:
    """The classifier's accuracy on all the batch's rows, estimated from the labelled ones, and a 95% interval."""
    assert batch.labelled is not None
    assert batch.labelled.groups is not None
    sample = batch.sample
    labelled = batch.labelled
    found = batch.representation
    assert found is not None
    predicted, confidence = predictions(labelled.logits, reference)
    correct = predicted == labelled.labels.reshape(predicted.shape)
    cells = np.nonzero(found.weights)
    units = batch.labelled.groups[cells[0]]
    residual = rates.residual(correct[cells], confidence[cells], found.weights[cells], found.chances[cells], units)
    expected = np.average(predictions(sample.logits, reference)[1].mean(axis=1), weights=sample.row_weights)
    accuracy = float(np.clip(expected + found.share * residual.mean, 0, 1))
    noise_of_sample = (1 - len(sample) / batch.rows) / sample.row_weights.sum()
    return accuracy, rates.interval(accuracy, residual.noise + noise_of_sample, found.share)


def _tallies(
    probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> tuple[np.ndarray, Tally]:
    """Observed against expected counts, for some classes and last for correct predictions; and those classes."""
    classes, forecasts, outcomes = class_outcomes(probabilities, labels)
    of_classes = tally(forecasts, outcomes, weights, units)
    known = np.nonzero(labels >= 0)
    correct = (probabilities.argmax(axis=-1) == labels)[known]
    confidence = probabilities.max(axis=-1)[known]
    cells_a_row = len(correct) / len(labels)
    of_confidence = tally(confidence[:, None], correct[:, None], weights[known[0]] / cells_a_row, units[known[0]])
    return classes, Tally(*np.concatenate([of_classes, of_confidence], axis=-1))


def labels_contradict(
    beliefs: Sequence[np.ndarray],
    labels: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    represented: float,
    reference: AnyReference,
    rows: int,
) -> bool:
    """Whether a class's count, or the accuracy, is further from the `beliefs` than is ordinary among so many `rows`.

    Each belief is an array of probabilities for these rows, and all must be off in the same direction. There are
    several because a calibrator that keeps the predicted class may have missed the class counts from the start, which
    is no drift. So callers add probabilities that fit the counts of the calibration rows.
    """
    weights = effective_weights(weights, units)
    directions = []
    for probabilities in beliefs:
        classes, totals = _tallies(probabilities, labels, weights, units)
        rate = totals.rate[0]
        forecasts = totals.mean_probability[0]
        # The fit has an error of its own, from its calibration rows of like scores.
        inflation = np.sqrt(1 + totals.weight[0] / (reference.labelled_size * represented))
        z_scores = totals.standard_errors()[0] / inflation
        noise = np.square((rate - forecasts) / np.abs(z_scores).clip(1e-6))
        is_off = np.abs(rate - forecasts) > usual_gap(
            noise, reference.periods.outcome_variances(classes, rows), len(noise)
        )
        matters = (gap_sizes(rate, forecasts) > 1) & (np.abs(rate - forecasts) > abs(float(reference.accuracy_offset)))
        directions.append(np.sign(z_scores) * (is_off & matters))
    return bool((np.abs(np.sum(directions, axis=0)) == len(beliefs)).any())


def labels_show_harm(batch: Batch, probabilities: np.ndarray, reference: AnyReference) -> bool:
    """Whether the labels contradict a calibrator's `probabilities`, or are likelier under the classifier's own."""
    assert batch.labelled is not None
    assert batch.labelled.groups is not None
    rows = batch.labelled
    units = batch.labelled.groups
    found = batch.representation
    assert found is not None
    weights = effective_weights(found.weights.sum(axis=1), units)
    is_known = found.weights > 0

    def total_nll(of: np.ndarray) -> float:
        return -weights @ (np.log(probabilities_of(of, rows.labels) + 1e-6) * is_known).sum(axis=1)

    calibrated_nll = total_nll(probabilities)
    uncalibrated_nll = total_nll(np.asarray(softmax(rows.logits)))
    # If the calibrator is right, a likelihood ratio against it reaches k at most once in k times (Markov).
    is_behind = calibrated_nll - uncalibrated_nll > max(-np.log(FALSE_ALARMS), _LEAST_HARM * uncalibrated_nll)
    harm = np.array([calibrated_nll - uncalibrated_nll]) / weights.sum()
    if is_behind and reference.periods.gain.drift_of_each(harm, np.zeros(1), batch.rows)[0] > 1:
        return True
    beliefs = probabilities, reference.corrected(rows.logits)
    return labels_contradict(beliefs, rows.labels, weights, units, found.share, reference, batch.rows)
