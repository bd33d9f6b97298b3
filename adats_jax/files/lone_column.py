"""What a lone column of scores is of: one class out of two, or whichever class each row predicts.

A flag settles it. Otherwise the column's name and the predicted classes must leave only one reading.
"""

import contextlib
import dataclasses
import itertools
import math
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.matching import Match, natural_order, only
from adats_jax.files.numbers import is_fraction
from adats_jax.files.roles import CONFIDENCE
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.inputs.classes import classes_in_name
from adats_jax.inputs.labels import class_of
from adats_jax.inputs.names import as_text, folded, listing, plain
from adats_jax.inputs.schema import Schema, SourceNames
from adats_jax.limits import IGNORE_LABEL

PREDICTED = "predicted"
_COLUMNS_TO_SUSPECT = 100  # Each takes a glance of its own.
_CLASSES_TO_WEIGH = 10
_NO_RANGE = math.inf, -math.inf
_Reading = int | str  # The index of a class, or PREDICTED.
_Ranges = dict[Any, tuple[float, float]]  # For each predicted class, the lowest and the highest probability.


class LoneColumn(NamedTuple):
    reading: _Reading
    classes: tuple[str, ...] | None
    is_top_class_only: bool = False  # Of two classes, the probability of one gives that of the other.
    to_remember: SourceNames = ()

    @property
    def needs_predicted(self) -> bool:
        return self.reading == PREDICTED

    def as_two_columns(self, arrays: Arrays, role: str) -> np.ndarray:
        """Class 1 stays a single column, which is what the rest of the package takes one for."""
        if self.reading == 1:
            return arrays[role]
        scores = arrays[role].reshape(-1, 1).astype(np.float64)
        if self.reading == 0:
            return np.hstack([scores, 1 - scores if role == "probabilities" else np.zeros_like(scores)])
        predicted = arrays["predicted"].reshape(-1, 1)
        second = [value for value in np.unique(predicted).tolist() if class_of(value, self.classes) == 1]
        scores = np.where(scores == 0.5, 0.5 + 1e-7, scores)  # A tie must not undo the prediction.
        return np.where(np.isin(predicted, second), np.hstack([1 - scores, scores]), np.hstack([scores, 1 - scores]))


def _glance(file: OutputsFile, role: str) -> set[str]:
    """The values in the first rows of a column, or none if they are not classes."""
    with contextlib.suppress(InputError, StopIteration, KeyError):
        values = next(file.pieces([role], is_glance=True))[role]
        found = set(map(as_text, np.unique(values).tolist()))
        if values.size == len(values) and not any(map(is_fraction, found)):
            return found
    return set()


def _labels(file: OutputsFile, ignored: Collection[str]) -> tuple[str, ...]:
    """The different labels, sorted. It stops once they show that the task is not binary."""
    found: dict[str, str] = {}
    for piece in file.pieces(["labels"]) if "labels" in file.roles else ():
        labels = set(map(as_text, np.unique(piece["labels"]).tolist())).difference(ignored)
        found |= {folded(label): label for label in sorted(labels)}
        if len(found) > 2:
            break
    return tuple(sorted(found.values(), key=natural_order))


def _are_among(values: Collection[str], classes: tuple[str, ...] | None) -> bool:
    return all(class_of(value, classes) is not None for value in values)


def _probabilities(file: OutputsFile, *roles: str) -> Iterator[tuple[np.ndarray, Arrays]]:
    for piece in file.pieces([file.score_role, *roles]):
        scores = piece[file.score_role].ravel().astype(np.float64)
        yield (0.5 + np.tanh(scores / 2) / 2 if file.score_role == "logits" else scores), piece


def _ranges(file: OutputsFile, classes: tuple[str, ...] | None) -> _Ranges:
    """Predictions of a known class are under its index, and any others under their text."""
    ranges: _Ranges = {}
    for probabilities, piece in _probabilities(file, "predicted"):
        predicted = piece["predicted"].ravel()
        for value in np.unique(predicted).tolist()[:_CLASSES_TO_WEIGH]:
            key = as_text(value) if (index := class_of(value, classes)) is None else index
            own = probabilities[predicted == value]
            low, high = ranges.get(key, _NO_RANGE)
            ranges[key] = min(low, own.min()), max(high, own.max())
        if len(ranges) > 1 and probabilities.min() < 0.5:  # More rows would add nothing.
            break
    return ranges


def _overlap(ranges: _Ranges) -> bool:
    return any(above[0] < below[1] for below, above in itertools.pairwise(sorted(ranges.values())))


def _thresholds(ranges: _Ranges) -> dict[_Reading, tuple[float, float]]:
    """Each reading under which a threshold on the probability of class 1 gives the predicted classes, and its room."""
    low_0, high_0 = ranges.get(0, _NO_RANGE)
    low_1, high_1 = ranges.get(1, _NO_RANGE)
    room: Any = {PREDICTED: (1 - low_0, low_1), 1: (high_0, low_1), 0: (1 - low_0, 1 - high_1)}
    return {reading: (low, high) for reading, (low, high) in room.items() if low <= high}


def _weigh(stated: _Reading | None, default: _Reading | None, thresholds: dict[_Reading, Any]) -> list[_Reading]:
    """The readings that the predicted classes leave open."""
    at_half = [reading for reading, (low, high) in thresholds.items() if low <= 0.5 <= high]
    if stated is not None and (stated in thresholds or not at_half):
        return [stated]
    if stated not in (None, PREDICTED):
        return [stated, at_half[0]]  # type: ignore[list-item]
    if default is not None and (default in at_half or (not at_half and default in (thresholds or [default]))):
        return [default]
    # Readings that all predict the likelier class give the same figures. One class may still have a moved threshold.
    moved = [reading for reading in thresholds if reading not in at_half and not (at_half and reading == PREDICTED)]
    return [*at_half[:1], *moved] or [1, 0]


def _suspect(file: OutputsFile, classes: tuple[str, ...] | None) -> str | None:
    """A column that may hold the predicted classes under an unknown name, if no probability is under one half."""
    if (next(file.pieces(["probabilities"], is_glance=True))["probabilities"] < 0.5).any():
        return None
    taken = {match.place for role, found in file.roles.items() for match in found if role != "predicted"}
    for place in [place for place, name in enumerate(file.header) if name and place not in taken][:_COLUMNS_TO_SUSPECT]:
        values = _glance(dataclasses.replace(file, roles={"predicted": [Match(place, "")]}), "predicted")
        are_classes = {class_of(value, classes) for value in values} == {0, 1}
        if are_classes or (len(values) > 1 and file.columns("predicted") == [file.header[place]]):
            return None if any(piece.min() < 0.5 for piece, _ in _probabilities(file)) else file.header[place]
    return None


def _name(reading: _Reading, classes: Sequence[str] | None) -> str:
    return reading if isinstance(reading, str) else classes[reading] if classes else str(reading)


def _describe(reading: _Reading, classes: Sequence[str] | None) -> str:
    return "of each row's predicted class" if reading == PREDICTED else f"of class {_name(reading, classes)[:40]}"


def _refusal(column: str, readings: list[_Reading], classes: Any, predicted: str | None = None) -> InputError:
    choices = []
    for reading in readings:
        flags = f"--probability-of {shlex.quote(_name(reading, classes))}"
        flags += f" --predicted {shlex.quote(predicted)}" if predicted and reading == PREDICTED else ""
        choices.append(f"{_describe(reading, classes)} ({flags})")
    return InputError(f"the column {column} may be the score {' or '.join(choices)}; nothing in the table tells which")


def _from_flag(text: str, classes: tuple[str, ...] | None) -> _Reading:
    if (index := class_of(text, classes)) is None and text != PREDICTED:
        raise InputError(f"--probability-of is {text!r}, but must be {PREDICTED} or one of {listing(classes or '01')}")
    return PREDICTED if index is None else index


def _stated(file: OutputsFile, column: str, classes: tuple[str, ...] | None) -> list[_Reading]:
    """What a calibrator remembers of this column, or else what its name says."""
    remembered = dict(file.names.remembered)
    if remembered.get(file.score_role) == column and "probability_of" in remembered:
        return [_from_flag(str(remembered["probability_of"]), classes)]
    is_confidence = plain(column) in CONFIDENCE and ("predicted" in file.roles or not file.names.given(file.score_role))
    return [PREDICTED] if is_confidence else [*classes_in_name(column, classes)]


def _readings(file: OutputsFile, column: str, classes: Any, ranges: _Ranges, has_default: bool) -> list[_Reading]:
    """Those that the flags, the name and the data of a binary task leave open."""
    stated = _stated(file, column, classes)
    default = 1 if has_default else None
    if not ranges.keys() & {0, 1}:
        return stated or ([1] if has_default else [1, 0])
    thresholds = _thresholds(ranges)
    if file.score_role == "logits":
        thresholds.pop(PREDICTED, None)
    elif not thresholds and not stated and ranges.keys() - {0, 1, str(IGNORE_LABEL)}:
        return [PREDICTED]  # There is a third class, which no label has shown.
    if len(stated) > 1:
        return _weigh(None, None, thresholds)
    return _weigh(next(iter(stated), None), default, thresholds)


def with_lone_column(
    file: OutputsFile, schema: Schema | None, classes: tuple[str, ...] | None, ignored: Collection[str]
) -> OutputsFile:
    """The file, knowing how its column of scores is to be read. `classes` are those that were given, if any."""
    (column,) = file.columns(file.score_role)
    only(file.header, [match.place for match in file.roles.get("predicted", ())], "predicted class", "--predicted")
    if schema is None:
        file.check_size(file.held(file.score_role, "labels"))
    predicted = _glance(file, "predicted").difference(ignored)
    # Classes that are known only from the labels have no order, so neither of them is class 1.
    from_labels = not (schema or classes or _are_among(_glance(file, "labels").difference(ignored), None))
    if from_labels and len(classes := _labels(file, ignored)) == 1:
        classes = tuple(sorted({*classes, *predicted}, key=natural_order))
    is_binary = (len(classes) if classes else schema.num_classes if schema else 2) == 2
    ranges = _ranges(file, classes) if predicted else {}
    if file.names.probability_of is not None:
        readings = [_from_flag(file.names.probability_of, classes)]
    elif is_binary:
        readings = _readings(file, column, classes, ranges, has_default=not from_labels)
        has_no_clue = not (schema or ranges.keys() & {0, 1} or _stated(file, column, classes))
        if has_no_clue and file.score_role == "probabilities" and (suspect := _suspect(file, classes)):
            raise _refusal(column, [*readings, PREDICTED], classes, suspect)
    elif file.score_role == "probabilities" and (_overlap(ranges) or _stated(file, column, None) == [PREDICTED]):
        readings = [PREDICTED]
    else:
        return file  # The check of the rows says that one column is too few for these classes.
    if len(readings) > 1:
        raise _refusal(column, readings, classes)
    (reading,) = readings
    how = _describe(reading, classes)
    if reading == PREDICTED:
        if not predicted or file.score_role == "logits":
            raise InputError(
                f"the column {column} is {how}, so it must hold probabilities, and a column must hold those classes; "
                "name it with --predicted. If it is of one class, give that as --probability-of"
            )
        how += f" in {file.columns('predicted')[0]}"
        is_binary &= ranges.keys() <= {0, 1} and min(ranges.values())[0] >= 0.5
        is_binary = is_binary and (schema is not None or _are_among(_labels(file, ignored), classes))
    is_told = file.names.probability_of is not None or bool(predicted)
    to_remember = ((file.score_role, column), ("probability_of", _name(reading, classes))) if is_told else ()
    lone = LoneColumn(reading, classes, reading == PREDICTED and not is_binary, to_remember)
    return dataclasses.replace(file, lone=lone, how=how)
