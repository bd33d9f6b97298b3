"""A file that has only each row's label, predicted class and confidence."""

from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.column_names import natural_order
from adats_jax.files.source import Arrays
from adats_jax.inputs.arrays import cells_as_text, is_text_array, text_array
from adats_jax.inputs.meaning.agreement import Reading, check_agreement
from adats_jax.inputs.per_row import check_weights
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.schema import Schema
from adats_jax.limits import IGNORE_LABEL
from adats_jax.names import folded, is_whole

_ROWS_TO_AGREE = 20  # In fewer, every prediction may be of a class that no label has.
_CHECKED_ROWS = 4096
_CHECKED_CLASSES = 1024


def _as_folded_text(classes: np.ndarray) -> np.ndarray:
    distinct, inverse = np.unique(classes if is_text_array(classes) else cells_as_text(classes), return_inverse=True)
    return text_array([folded(text) for text in distinct.tolist()])[inverse.ravel()]


def _refuse_other_counting(true: np.ndarray, predicted: np.ndarray) -> None:
    """Refuse classes that count from 0 in one column and from 1 in the other, as an argmax beside R's labels does."""
    if not all(map(is_whole, {*true.tolist(), *predicted.tolist()})):
        return
    true = true.astype(float)
    predicted = predicted.astype(float)
    shift = true.min() - predicted.min()
    if {true.min(), predicted.min()} == {0, 1} and np.mean(true - shift == predicted) > np.mean(true == predicted):
        raise InputError(
            f"the true labels count from {true.min():.0f}, and the predicted ones from {predicted.min():.0f}; "
            "write both the same way"
        )


def _check_agreement(true: np.ndarray, predicted: np.ndarray, confidence: np.ndarray) -> None:
    """The check of all labels, on a sample. What a confidence leaves is shared evenly among the other classes."""
    rows = np.random.default_rng(0).permutation(len(true))[:_CHECKED_ROWS]
    names = sorted({*true[rows].tolist(), *predicted[rows].tolist()}, key=natural_order)
    if not 2 <= len(names) <= _CHECKED_CLASSES:
        return
    index = {name: place for place, name in enumerate(names)}
    labels, predictions = (np.array([index[name] for name in one[rows].tolist()]) for one in (true, predicted))
    top = confidence[rows, None].clip(1e-6, 1 - 1e-6)
    said = np.where(predictions[:, None] == np.arange(len(names)), top, (1 - top) / (len(names) - 1))
    reading = Reading(Schema(len(names), class_names=tuple(names)), "indices", ordered_by="argument")
    check_agreement(ClassifierOutputs(np.log(said), labels), reading, predictions)


def read_predictions(
    arrays: Arrays, ignore_label: Any, trust_labels: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Each row's confidence, whether it was right, and its weight."""
    confidence = arrays["probabilities"].ravel()
    true = _as_folded_text(arrays["labels"])
    predicted = _as_folded_text(arrays["predicted"])
    if not len(confidence) == len(true) == len(predicted):
        raise InputError("each row must have one label, one predicted class and one confidence")
    weights = check_weights(arrays.get("sample_weight"), true.shape)
    kept = (true != folded(str(ignore_label))) & (weights is None or weights > 0)
    if (outside := ~((confidence >= 0) & (confidence <= 1 + 1e-6))).any():
        row = np.argmax(outside)
        raise InputError(f"row {row} has the confidence {confidence[row]}; it must be from 0 to 1, or end in %")
    if (is_missing := kept & (predicted == str(IGNORE_LABEL))).any():
        raise InputError(f"row {np.argmax(is_missing)} has a true label, but no predicted one")
    if not kept.any() or (kept.sum() > _ROWS_TO_AGREE and set(true[kept].tolist()).isdisjoint(predicted.tolist())):
        raise InputError("the true and the predicted labels have no value in common; write both the same way")
    if kept.sum() > _ROWS_TO_AGREE:
        _refuse_other_counting(true[kept], predicted[kept])
    if not trust_labels:
        _check_agreement(true[kept], predicted[kept], confidence[kept])
    return confidence[kept], (true == predicted)[kept], None if weights is None else weights[kept]
