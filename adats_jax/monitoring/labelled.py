"""A batch's labelled rows as a sample of all its rows, and what they say of its accuracy."""

from typing import NamedTuple

import numpy as np

from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring.batch import Batch
from adats_jax.monitoring.reference import Reference
from adats_jax.monitoring.selection import CONTRADICTING_ERRORS, UNREPRESENTED_ERROR, Scored, label_rates
from adats_jax.numerics.effective_size import effective_size, effective_weights, errors_for_95_percent, standard_error
from adats_jax.numerics.softmax import at_labels, tempered_softmax
from adats_jax.runtime.records import AnyArray


class Representation(NamedTuple):
    """`weights` make the labelled rows stand for all rows of a like score, and add up to their effective size."""

    weights: np.ndarray
    is_left_out: np.ndarray  # For each row of the sample: whether no label has a score like its own.
    share: float  # That of the rows which are not left out.


def _confidence(rows: ClassifierOutputs, temperature: AnyArray) -> np.ndarray:
    return np.asarray(at_labels(tempered_softmax(temperature, rows.logits), rows.logits.argmax(axis=1)), np.float64)


def representation(batch: Batch, temperature: AnyArray) -> Representation:
    assert batch.labelled is not None
    sample, labelled = batch.sample, batch.labelled
    both = (
        Scored(one.logits.argmax(axis=1), _confidence(one, temperature), one.row_weights) for one in (sample, labelled)
    )
    rates = label_rates(*both)
    weights = effective_weights(labelled.row_weights / rates.of_labelled, labelled.groups)
    return Representation(weights, rates.of_rows == 0, float(np.average(rates.of_rows > 0, weights=sample.row_weights)))


def accuracy_from_labels(batch: Batch, temperature: AnyArray) -> tuple[float, float]:
    """The mean confidence plus the labelled rows' mean residual, and half the width of its 95% interval."""
    assert batch.labelled is not None and batch.labelled.groups is not None
    sample, labelled, units, found = (
        batch.sample,
        batch.labelled,
        batch.labelled.groups,
        representation(batch, temperature),
    )
    confidence = _confidence(sample, temperature)
    residuals = (labelled.logits.argmax(axis=1) == labelled.labels) - _confidence(labelled, temperature)
    accuracy = np.average(confidence, weights=sample.row_weights) + found.share * np.average(
        residuals, weights=found.weights
    )
    # One row more that may be wrong keeps the interval open when all labels agree.
    variance = standard_error(residuals, found.weights, units) ** 2 + effective_size(found.weights, units) ** -2
    # Only the rows that are missing from a sample add error.
    variance *= 1 - len(labelled) / batch.rows
    variance += confidence.var() / sample.row_weights.sum() * (1 - len(sample) / batch.rows)
    errors = np.array([errors_for_95_percent(found.weights, units) * found.share, 1.96 * (1 - found.share)])
    reach = np.linalg.norm(errors * [np.sqrt(variance), UNREPRESENTED_ERROR]) + 1e-6  # For rounding.
    return float(np.clip(accuracy, 0, 1)), float(reach)


def labels_contradict(batch: Batch, probabilities: np.ndarray, reference: Reference) -> bool:
    """Whether the labelled rows are right more or less often than their `probabilities` say, beyond chance."""
    assert batch.labelled is not None
    predicted, found = batch.labelled.logits.argmax(axis=1), representation(batch, reference.temperature)
    confidence, size = at_labels(probabilities, predicted), found.weights.sum()
    residual = np.average((predicted == batch.labelled.labels) - confidence, weights=found.weights)
    # The calibrator has an error of its own, from its calibration rows of like scores.
    variance = np.average(confidence * (1 - confidence), weights=found.weights) + 1 / size
    variance *= 1 / size + 1 / (float(reference.effective_size) * found.share)
    return bool(abs(residual) > CONTRADICTING_ERRORS * np.sqrt(variance) + abs(float(reference.accuracy_offset)))
