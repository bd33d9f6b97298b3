"""What a lone column of scores is of: one class out of two, or whichever class each row predicts.

A flag settles it. Otherwise the column's name and the predicted classes must leave only one reading.
"""

import contextlib
import dataclasses
import itertools
import math
import shlex
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.column_names import Match, natural_order, only
from adats_jax.files.numbers import is_fraction
from adats_jax.files.roles import CONFIDENCE
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.inputs.classes import classes_in_name
from adats_jax.inputs.labels import class_of
from adats_jax.inputs.names import as_text, folded, listing, plain
from adats_jax.inputs.schema import Schema, SourceNames
from adats_jax.limits import IGNORE_LABEL, MAX_LOADED_BYTES, MAX_STORED_BYTES

PREDICTED = "predicted"
_COLUMNS_TO_SUSPECT = 100  # Each takes a glance of its own.
_CLASSES_TO_WEIGH = 10
_NO_RANGE = math.inf, -math.inf
_Reading = int | str  # The index of a class, or PREDICTED.
_Classes = tuple[str, ...] | None  # None stands for 0 and 1.


class LoneColumn(NamedTuple):
    reading: _Reading
    classes: _Classes
    is_top_class_only: bool  # Not with two classes, where the probability of one gives that of the other.
    to_remember: SourceNames

    def as_scores(self, arrays: Arrays, role: str) -> np.ndarray:
        """Class 1 stays a single column, which is what the rest of the package takes one for."""
        if self.reading == 1:
            return arrays[role]
        own = arrays[role].reshape(-1, 1).astype(np.float64)
        if self.reading == 0:
            return np.hstack([own, 1 - own if role == "probabilities" else np.zeros_like(own)])
        predicted = arrays["predicted"].reshape(-1, 1)
        spellings_of_1 = [value for value in np.unique(predicted).tolist() if class_of(value, self.classes) == 1]
        own = np.where(own == 0.5, 0.5 + 1e-7, own)  # A tie must not undo the prediction.
        return np.where(np.isin(predicted, spellings_of_1), np.hstack([1 - own, own]), np.hstack([own, 1 - own]))


class _Evidence(NamedTuple):
    labels: set[str]
    ranges: dict[str, tuple[float, float]]  # For each predicted class, the lowest and the highest probability.
    lowest: float  # Of all the probabilities. That of the likelier of two classes is never under one half.

    def range_of(self, index: int, classes: _Classes) -> tuple[float, float]:
        own = [span for value, span in self.ranges.items() if class_of(value, classes) == index]
        lows, highs = zip(_NO_RANGE, *own, strict=True)
        return min(lows), max(highs)

    @property
    def is_mixed(self) -> bool:
        """Whether the same probability comes with different predictions, as that of one class would not."""
        return any(above[0] < below[1] for below, above in itertools.pairwise(sorted(self.ranges.values())))


def _distinct(values: np.ndarray) -> set[str]:
    return set(map(as_text, np.unique(values).tolist()))


def _survey(file: OutputsFile, roles: Sequence[str], ignored: Collection[str]) -> _Evidence:
    """It reads on while more rows could change the reading, as they can in a sorted file."""
    labels: set[str] = set()
    ranges: dict[str, tuple[float, float]] = {}
    lowest = math.inf
    for piece in file.pieces([file.score_role, *roles], is_glance=True):
        scores = piece[file.score_role].ravel().astype(np.float64)
        probabilities = (1 + np.tanh(scores / 2)) / 2 if file.score_role == "logits" else scores
        predicted = piece.get("predicted", np.empty(0)).ravel()
        for value in np.unique(predicted).tolist()[:_CLASSES_TO_WEIGH]:
            own = probabilities[predicted == value]
            low, high = ranges.get(as_text(value), _NO_RANGE)
            ranges[as_text(value)] = own.min(initial=low), own.max(initial=high)
        labels |= _distinct(piece.get("labels", np.empty(0))).difference(ignored)
        lowest = probabilities.min(initial=lowest)
        if lowest < 0.5 and len(labels) != 1 and len(ranges) != 1:
            break
    return _Evidence(labels, ranges, lowest)


def _first_values(file: OutputsFile, column: Match) -> set[str]:
    """Those in the first rows of a column, or none if they cannot be classes."""
    with contextlib.suppress(InputError, StopIteration):
        alone = dataclasses.replace(file, roles={"predicted": [column]})
        values = next(alone.pieces(["predicted"], is_glance=True))["predicted"]
        if values.size == len(values) and not any(map(is_fraction, found := _distinct(values))):
            return found
    return set()


def _suspect(file: OutputsFile, classes: _Classes) -> str | None:
    """A column that may hold the predicted classes, under a name that does not say so."""
    taken = {match.place for found in file.roles.values() for match in found}
    for place in [place for place, name in enumerate(file.header) if name and place not in taken][:_COLUMNS_TO_SUSPECT]:
        if {class_of(value, classes) for value in _first_values(file, Match(place, ""))} == {0, 1}:
            return file.header[place]
    return None


def _weigh(stated: list[_Reading], default: int | None, room: dict[_Reading, tuple[float, float]]) -> list[_Reading]:
    """The readings that are left open. For each, `room` has the thresholds that would give the predicted classes."""
    possible = [reading for reading, (low, high) in room.items() if low <= high]
    usual = [reading for reading, (low, high) in room.items() if low <= 0.5 <= high]
    if len(stated) == 1 and (stated[0] in possible or not usual):
        return stated
    if len(stated) == 1 and stated != [PREDICTED]:  # Any probability may be called a confidence, but not so a class.
        return [*stated, usual[0]]
    if default is not None and default in (usual or possible or [default]):
        return [default]
    # Readings that fit the usual threshold all give the same figures, so one stands for them.
    moved = [reading for reading in possible if reading not in usual and not (usual and reading == PREDICTED)]
    return [*usual[:1], *moved] or [1, 0]


def _binary_readings(
    file: OutputsFile, evidence: _Evidence, stated: list[_Reading], classes: _Classes, default: int | None
) -> list[_Reading]:
    low_0, high_0 = evidence.range_of(0, classes)
    low_1, high_1 = evidence.range_of(1, classes)
    may_be_confidence = file.score_role == "probabilities"
    if min(low_0, low_1) == math.inf:  # No prediction is of a known class.
        if may_be_confidence and not stated and evidence.is_mixed and evidence.lowest >= 0.5:
            return [PREDICTED]
        return stated or ([1, 0] if default is None else [default])
    room: dict[_Reading, Any] = {PREDICTED: (1 - low_0, low_1)} if may_be_confidence else {}
    room |= {1: (high_0, low_1), 0: (1 - low_0, 1 - high_1)}
    has_third_class = any(class_of(value, classes) is None for value in evidence.ranges.keys() - {str(IGNORE_LABEL)})
    if may_be_confidence and has_third_class and not stated and all(low > high for low, high in room.values()):
        return [PREDICTED]
    return _weigh(stated, None if stated else default, room)


def _name(reading: _Reading, classes: _Classes) -> str:
    return reading if isinstance(reading, str) else (classes or "01")[reading]


def _describe(reading: _Reading, classes: _Classes) -> str:
    return "of each row's predicted class" if reading == PREDICTED else f"of class {_name(reading, classes)[:40]}"


def _refusal(column: str, readings: list[_Reading], classes: _Classes, predicted: str | None) -> InputError:
    choices = []
    for reading in readings:
        flags = f"--probability-of {shlex.quote(_name(reading, classes))}"
        if predicted and reading == PREDICTED:
            flags += f" --predicted {shlex.quote(predicted)}"
        choices.append(f"{_describe(reading, classes)} ({flags})")
    return InputError(f"the column {column} may be the score {' or '.join(choices)}; the table does not tell which")


def _from_flag(text: str, classes: _Classes) -> _Reading:
    if (index := class_of(text, classes)) is None and text != PREDICTED:
        raise InputError(f"--probability-of is {text!r}, but must be {PREDICTED} or one of {listing(classes or '01')}")
    return PREDICTED if index is None else index


def _stated(file: OutputsFile, column: str, classes: _Classes) -> list[_Reading]:
    """What a calibrator remembers of this column, or else what its name says."""
    remembered = dict(file.names.remembered)
    if remembered.get(file.score_role) == column and "probability_of" in remembered:
        return [_from_flag(str(remembered["probability_of"]), classes)]
    is_confidence = plain(column) in CONFIDENCE and ("predicted" in file.roles or not file.names.given(file.score_role))
    return [PREDICTED] if is_confidence else [*classes_in_name(column, classes)]


def _classes_of_labels(evidence: _Evidence) -> _Classes:
    if all(class_of(label, None) is not None for label in evidence.labels):
        return None
    seen = evidence.labels if len(evidence.labels) > 1 else evidence.labels | evidence.ranges.keys()
    return tuple(sorted({folded(label): label for label in sorted(seen)}.values(), key=natural_order))


def with_lone_column(
    file: OutputsFile, schema: Schema | None, given: _Classes, ignored: Collection[str]
) -> OutputsFile:
    """The file, knowing how its column of scores is to be read. `given` are the classes, if they are known."""
    (column,) = file.columns(file.score_role)
    predicted = [match for match in file.roles.get("predicted", ()) if _first_values(file, match)]
    only(file.header, [match.place for match in predicted], "predicted class", "--predicted")
    others = {role: found for role, found in file.roles.items() if role != "predicted"}
    file = dataclasses.replace(file, roles=others | ({"predicted": predicted} if predicted else {}))
    # Rows for a calibrator need not have labels, and may be streamed.
    roles = file.held("predicted") if schema else file.held("predicted", "labels")
    file.check_size([file.score_role, *roles], MAX_STORED_BYTES if schema else MAX_LOADED_BYTES)
    evidence = _survey(file, roles, ignored) if roles else _Evidence(set(), {}, 0)
    classes = given or _classes_of_labels(evidence)
    is_binary = (schema.num_classes if schema else len(classes or "01")) == 2
    stated = _stated(file, column, classes)
    suspect = None
    if file.names.probability_of is not None:
        readings = [_from_flag(file.names.probability_of, classes)]
    elif is_binary:
        # Classes that are known only from the labels have no order, so neither of them is class 1.
        readings = _binary_readings(file, evidence, stated, classes, default=1 if classes == given else None)
        if not (predicted or stated) and evidence.lowest >= 0.5 and file.score_role == "probabilities":
            suspect = _suspect(file, classes)
    else:
        readings = stated or ([PREDICTED] if evidence.is_mixed or len(evidence.ranges) > 2 else [])
    if suspect or len(readings) > 1:
        raise _refusal(column, readings + [PREDICTED] * bool(suspect), classes, suspect)
    if not is_binary and readings != [PREDICTED]:
        return file  # The check of the rows says that one column is too few for these classes.
    (reading,) = readings
    how = _describe(reading, classes)
    if reading == PREDICTED:
        if not predicted or file.score_role == "logits":
            raise InputError(
                f"the column {column} is {how}, so it must hold probabilities, and a column must hold those classes; "
                "name it with --predicted. If it is of one class, give that as --probability-of"
            )
        how += f" in {file.columns('predicted')[0]}"
    is_whole = is_binary and evidence.lowest >= 0.5 and None not in {class_of(one, classes) for one in evidence.ranges}
    to_remember = (file.score_role, column), ("probability_of", _name(reading, classes))
    is_told = file.names.probability_of is not None or predicted
    lone = LoneColumn(reading, classes, reading == PREDICTED and not is_whole, to_remember if is_told else ())
    return dataclasses.replace(file, lone=lone, how=how)
