"""Selection bias in a batch: which of its rows the labelled ones stand for."""

from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.reference import AnyReference
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import at_labels
from adats_jax.statistics.selection_bias import ServedScores, label_rates


class Representation(NamedTuple):
    """How a batch's labels stand for its rows. Arrays have a column for each label of a multi-label task, or one."""

    chances: np.ndarray  # Each labelled row's chance of getting a label. 0 where its cell has none.
    weights: np.ndarray  # Inverse-probability weights, with which the labelled rows stand for all of a like score.
    is_left_out: np.ndarray  # For each row of the sample: whether no labelled row has a score like its own.
    share: float  # The share of the rows that are not left out.


def probabilities_of(probabilities: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The probability of one class in each cell, as (rows, cells)."""
    chosen = np.asarray(at_labels(probabilities, classes.clip(0)))
    return chosen.reshape(len(chosen), -1).astype(np.float64)


def predictions(logits: np.ndarray, reference: AnyReference) -> tuple[np.ndarray, np.ndarray]:
    """The classifier's own prediction in each cell, and the chance that it is right."""
    predicted = logits.argmax(axis=-1)
    return predicted.reshape(len(logits), -1), probabilities_of(reference.corrected(logits), predicted)


def representation(
    sample: ClassifierOutputs, labelled: ClassifierOutputs, rows: int, reference: AnyReference
) -> Representation:
    """Estimate from their scores which of a batch's `rows` tend to get labels, and weight the labelled to undo that."""
    predicted, confidence = predictions(sample.logits, reference)
    labelled_predicted, labelled_confidence = predictions(labelled.logits, reference)
    is_known = labelled.labels.reshape(len(labelled), -1) >= 0
    chances = np.zeros(is_known.shape)
    weights = np.zeros(is_known.shape)
    is_left_out = np.ones(predicted.shape, bool)
    for cell in np.flatnonzero(is_known.any(axis=0)):
        known = is_known[:, cell]
        of_sample = ServedScores(predicted[:, cell], confidence[:, cell], sample.row_weights)
        of_labelled = ServedScores(
            labelled_predicted[known, cell], labelled_confidence[known, cell], labelled.row_weights[known]
        )
        found = label_rates(of_sample, of_labelled)
        is_left_out[:, cell] = found.of_rows == 0
        chances[known, cell] = found.of_labelled * known.sum() / rows
        own = labelled.row_weights[known] / found.of_labelled
        weights[known, cell] = own / own.sum()
    share = np.average(~is_left_out, axis=0, weights=sample.row_weights).mean()
    return Representation(chances, weights, is_left_out, float(share))
