"""A table with one score a row. It is of one class out of two, or the confidence of each row's predicted class.

Flags and names say which. The predicted classes beside it may refute that, and never choose another reading.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.column_names import natural_order, only
from adats_jax.files.meaning.other_columns import columns_of_classes, distinct_values, first_values
from adats_jax.files.roles import CONFIDENCE
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.inputs.labels import class_of
from adats_jax.inputs.meaning.classes import as_no_and_yes
from adats_jax.inputs.meaning.lone_score import classes_in_name, either_class, remembered_reading, stated_class
from adats_jax.inputs.schema import PREDICTED, Schema
from adats_jax.limits import IGNORE_LABEL
from adats_jax.names import as_flag, as_text, folded, plain

_USUAL_BIAS = 0.1  # A classifier's mean probability may well be this far above the rate.
_STANDARD_ERRORS = 5  # Chance does not go so far.
_Subject = int | str  # What a score is of: the index of a class, or PREDICTED.
_NO_THRESHOLD = 0


class TopClassOnly(InputError):
    """The confidences of a file do not give every class's probability. `evaluate` can still score them."""


def with_one_score(file: OutputsFile, schema: Schema | None) -> OutputsFile:
    """The file, knowing whether its score is a confidence, and with predicted classes only if it has such."""
    roles = dict(file.roles)
    # A column called prediction may as well hold scores.
    usable = [match for match in roles.pop("predicted", ()) if first_values(file, match.place)]
    if usable and file.names.probability_of in (None, PREDICTED):
        only(file.header, [match.place for match in usable], "predicted class", "--predicted")
        roles["predicted"] = usable

    (column,) = file.columns(file.score_role)
    stated = file.names.probability_of
    is_called_confidence = plain(column) in CONFIDENCE and (usable or not file.names.given(file.score_role))
    if stated is None and schema is not None and (file.has_remembered_scores or not is_called_confidence):
        stated = remembered_reading(column, schema)
    is_confidence = bool(is_called_confidence) if stated is None else stated == PREDICTED
    if is_confidence and ("predicted" not in roles or file.score_role == "logits"):
        raise InputError(
            f"the column {column} is of each row's predicted class, so it must hold probabilities, and a column must "
            "hold those classes; name it with --predicted. If it is of one class, give that as --probability-of"
        )
    return dataclasses.replace(file, roles=roles, is_confidence=is_confidence, has_stated_reading=stated is not None)


def _classes_of_labels(labels: set[str], predicted: set[str]) -> tuple[str, ...] | None:
    """The classes that occur, sorted. None stands for 0 and 1."""
    if all(class_of(label, None) is not None for label in labels):
        return None
    seen = labels if len(labels) > 1 else labels | predicted
    classes = sorted({folded(label): label for label in sorted(seen)}.values(), key=natural_order)
    return as_no_and_yes(classes) or tuple(classes)


def _as_indices(values: np.ndarray, classes: tuple[str, ...] | None) -> np.ndarray:
    """The index of each value's class, and -1 for one that is no class."""
    indices = np.full(len(values), -1)
    for value in set(values.tolist()):
        if (index := class_of(as_text(value), classes)) is not None:
            indices[values == value] = index
    return indices


def _fit_to_predictions(reading: _Subject, scores: np.ndarray, predicted: np.ndarray) -> int:
    """2 if under this reading a threshold of one half gives the predicted classes, 1 if another does, and else 0."""
    is_of_class_1 = predicted == 1 if reading == PREDICTED else reading == 1
    of_class_1 = np.where(is_of_class_1, scores, 1 - scores)
    below = of_class_1[predicted == 0].max(initial=-np.inf)
    above = of_class_1[predicted == 1].min(initial=np.inf)
    return int(below <= above) + int(below <= 0.5 <= above)


def _better_reading(reading: _Subject, role: str, scores: np.ndarray, predicted: np.ndarray) -> _Subject | None:
    """A reading that explains the predicted classes better than this one does, if there is any."""
    readings: list[_Subject] = [1, 0] if role == "logits" else [PREDICTED, 1, 0]
    fits = {one: _fit_to_predictions(one, scores, predicted) for one in readings}
    best = max(readings, key=fits.__getitem__)
    if fits[best] > fits[reading]:
        return best
    has_third_class = (predicted < 0).any() and fits[reading] == _NO_THRESHOLD
    return PREDICTED if has_third_class and PREDICTED in fits and reading != PREDICTED else None


def _may_be_confidence(file: OutputsFile, scores: np.ndarray, labels: np.ndarray | None, schema: Schema) -> bool:
    """Whether a score is never under one half, and is far too high for class 1 or has predictions of another name."""
    if file.score_role == "logits" or not scores.min(initial=1) >= 0.5:
        return False
    if columns_of_classes(file, schema.class_names):
        return True
    if labels is None or labels.size != len(scores):
        return False
    indices = _as_indices(labels.ravel(), schema.class_names)
    excess = (scores - indices)[indices >= 0]
    return bool(len(excess) and excess.mean() > _USUAL_BIAS + _STANDARD_ERRORS * 0.5 / np.sqrt(len(excess)))


def _describe(reading: _Subject, classes: tuple[str, ...]) -> str:
    return "of each row's predicted class" if isinstance(reading, str) else f"of class {classes[reading][:40]}"


def _refusal(file: OutputsFile, readings: list[_Subject], schema: Schema) -> InputError:
    choices = []
    for reading in readings:
        flags = as_flag("--probability-of", [reading if isinstance(reading, str) else schema.classes[reading]])
        if reading == PREDICTED and "predicted" not in file.roles:
            suspects = columns_of_classes(file, schema.class_names)
            flags += " " + as_flag("--predicted", suspects if len(suspects) == 1 else ["COLUMN"])
        choices.append(f"{_describe(reading, schema.classes)} ({flags})")
    return InputError(
        f"by its name the column {file.columns(file.score_role)[0]} is the score {choices[0]}, but the rest of the "
        f"table says that it is {choices[1]}. Give the flag that is right"
    )


def _top_class_only(file: OutputsFile) -> TopClassOnly:
    return TopClassOnly(
        f"{file.name} has only the confidence of each row's predicted class, in {file.columns(file.score_role)[0]}; "
        "that allows evaluate alone, with no calibrator and no --by. Save a probability for every class, as "
        "raw_score=True does in PyCaret"
    )


def _refute(file: OutputsFile, arrays: Arrays, reading: _Subject, is_default: bool, schema: Schema) -> None:
    """Refuse a reading that only a name or the default gave, if the rest of the table speaks against it."""
    scores = arrays[file.score_role].ravel().astype(np.float64)
    if file.score_role == "logits":
        scores = (1 + np.tanh(scores / 2)) / 2
    better: _Subject | None = None
    values = arrays.get("predicted", np.empty(0)).ravel()
    predicted = _as_indices(values, schema.class_names)
    if (predicted >= 0).any():
        is_given = values != str(IGNORE_LABEL) if values.dtype.kind in "UT" else slice(None)
        better = _better_reading(reading, file.score_role, scores[is_given], predicted[is_given])
    elif is_default and _may_be_confidence(file, scores, arrays.get("labels"), schema):
        better = PREDICTED
    if better is not None:
        raise _refusal(file, [reading, better], schema)


def _from_confidence(file: OutputsFile, arrays: Arrays, schema: Schema) -> np.ndarray:
    """The probabilities of both classes."""
    own = arrays["probabilities"].reshape(-1, 1).astype(np.float64)
    predicted = _as_indices(arrays["predicted"].ravel(), schema.class_names)
    if (predicted < 0).any() or (own < 0.5).any():
        raise _top_class_only(file)
    own = np.where(own == 0.5, 0.5 + 1e-7, own)  # A tie must not undo the prediction.
    return np.where(predicted[:, None] == 1, np.hstack([1 - own, own]), np.hstack([own, 1 - own]))


def read_one_score(
    file: OutputsFile, arrays: Arrays, fitted: Schema | None, given: tuple[str, ...] | None, ignored: Collection[str]
) -> dict[str, Any]:
    """The scores, their `class_names`, and what they are the `probability_of`. `given` are the classes, if known."""
    role = file.score_role
    (column,) = file.columns(role)
    labels = distinct_values(arrays.get("labels")).difference(ignored)
    predicted = distinct_values(arrays.get("predicted")).difference(ignored)
    classes = given if given or fitted else _classes_of_labels(labels, predicted)
    schema = dataclasses.replace(fitted or Schema(len(classes or "01")), class_names=classes)

    if schema.num_classes != 2:
        # A lone score of one class out of many would say nothing, so beside their predictions it has one meaning.
        has_many_predicted = len(set(map(folded, predicted)) & set(map(folded, schema.classes))) > 2
        is_of_a_class = file.has_stated_reading or role == "logits" or classes_in_name(column, classes)
        if file.is_confidence or (has_many_predicted and not is_of_a_class):
            raise _top_class_only(file)
        if predicted and not is_of_a_class:
            raise InputError(
                f"there are {schema.num_classes} classes, but one score a row, in {column}. If it is the confidence of "
                "each row's predicted class, give --probability-of predicted. If a label marks rows that have none, "
                "give it as --ignore-label"
            )
        return {role: arrays[role], "class_names": given}

    stated = None if file.is_confidence else stated_class(column, file.names.probability_of, schema)
    reading = PREDICTED if file.is_confidence else 1 if stated is None else stated
    is_default = stated is None and not file.is_confidence
    if is_default and classes != given and as_no_and_yes(classes or ()) is None:
        why = "the labels do not give the classes an order"
        if predicted and role == "probabilities":
            why += f"; or it may be {_describe(PREDICTED, ())} (--probability-of {PREDICTED})"
        raise either_class(f"the column {column}", schema, why)
    if not file.has_stated_reading:
        _refute(file, arrays, reading, is_default, schema)
    if file.is_confidence:
        return {role: _from_confidence(file, arrays, schema), "class_names": classes}
    probability_of = None if stated is None else schema.classes[stated]
    return {role: arrays[role].reshape(-1, 1), "class_names": classes, "probability_of": probability_of}
