"""What a lone column of scores is of: one class out of two, or whichever class each row predicts.

A flag settles it. Otherwise the column's name, a calibrator's memory and the rows must leave only one reading.
"""

import dataclasses
import math
import shlex
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.column_names import natural_order, only
from adats_jax.files.evidence import Classes, Evidence, first_values, survey
from adats_jax.files.roles import CONFIDENCE
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.inputs.classes import as_no_and_yes, classes_in_name
from adats_jax.inputs.labels import class_of
from adats_jax.inputs.names import folded, listing, plain
from adats_jax.inputs.schema import PREDICTED, Schema, SourceNames
from adats_jax.inputs.top_logprobs import with_columns
from adats_jax.limits import IGNORE_LABEL, MAX_LOADED_BYTES, MAX_STORED_BYTES

_COLUMNS_TO_SUSPECT = 100  # Each takes a glance of its own.
_Reading = int | str  # The index of a class, or PREDICTED.


class LoneColumn(NamedTuple):
    reading: _Reading
    classes: Classes
    is_top_class_only: bool  # Not with two classes, where the probability of one gives that of the other.
    to_remember: SourceNames

    def as_scores(self, arrays: Arrays, role: str) -> np.ndarray:
        own = arrays[role].reshape(-1, 1)
        if self.reading != PREDICTED:  # It is named after its class, as a DataFrame's column would be.
            return with_columns(own, (f"score_{_name(self.reading, self.classes)}",))
        predicted = arrays["predicted"].reshape(-1, 1)
        spellings_of_1 = [value for value in np.unique(predicted).tolist() if class_of(value, self.classes) == 1]
        own = np.where(own == 0.5, 0.5 + 1e-7, own.astype(np.float64))  # A tie must not undo the prediction.
        return np.where(np.isin(predicted, spellings_of_1), np.hstack([1 - own, own]), np.hstack([own, 1 - own]))


def _name(reading: _Reading, classes: Classes) -> str:
    return reading if isinstance(reading, str) else (classes or "01")[reading]


def _from_name(text: str, classes: Classes) -> _Reading:
    if (index := class_of(text, classes)) is None and text != PREDICTED:
        raise InputError(f"--probability-of is {text!r}, but must be {PREDICTED} or one of {listing(classes or '01')}")
    return PREDICTED if index is None else index


def _describe(reading: _Reading, classes: Classes) -> str:
    return "of each row's predicted class" if reading == PREDICTED else f"of class {_name(reading, classes)[:40]}"


def _stated(file: OutputsFile, column: str, classes: Classes) -> list[_Reading]:
    """What the column's name says. Where it says nothing, or is the fit's own column, what the fit read."""
    remembered = dict(file.names.remembered)
    is_confidence = plain(column) in CONFIDENCE and ("predicted" in file.roles or not file.names.given(file.score_role))
    by_name: list[_Reading] = [PREDICTED] if is_confidence else [*classes_in_name(column, classes)]
    is_the_fits = plain(str(remembered.get(file.score_role))) == plain(column)
    if "probability_of" in remembered and (is_the_fits or not by_name):
        return [_from_name(str(remembered["probability_of"]), classes)]
    return by_name


def _by_predictions(file: OutputsFile, evidence: Evidence, classes: Classes) -> tuple[list[_Reading], list[_Reading]]:
    """The readings under which some threshold gives the predicted classes; and those under which one half does."""
    low_0, high_0 = evidence.range_of(0, classes)
    low_1, high_1 = evidence.range_of(1, classes)
    # Under each reading: the highest probability of class 1 where 0 is predicted, and the lowest where 1 is.
    gaps: dict[_Reading, tuple[float, float]] = {PREDICTED: (1 - low_0, low_1)}
    gaps |= {1: (high_0, low_1), 0: (1 - low_0, 1 - high_1)}
    if file.score_role == "logits":
        del gaps[PREDICTED]
    possible = [reading for reading, (below, above) in gaps.items() if below <= above]
    usual = [reading for reading, (below, above) in gaps.items() if below <= 0.5 <= above]
    return possible, usual


def _weigh(
    stated: list[_Reading], has_default: bool, possible: list[_Reading], usual: list[_Reading]
) -> list[_Reading]:
    """The readings that the predicted classes leave open. All that are `usual` give the same figures."""
    if len(stated) == 1:
        if stated[0] in usual or not usual:
            return stated
        if stated != [PREDICTED]:  # A class may have a threshold of its own. If none fits, its name is in doubt.
            return stated if stated[0] in possible else [*stated, usual[0]]
        # Any probability may be called a confidence, so where that cannot be, the predictions decide.
        return [*stated, usual[-1]] if PREDICTED in possible else usual[:1]
    if has_default and not stated and 1 in (usual or possible or [1]):
        return [1]
    if usual:
        return [usual[0], *(reading for reading in possible if reading not in usual and reading != PREDICTED)]
    return possible or [1, 0]


def _of_two_classes(
    file: OutputsFile, evidence: Evidence, stated: list[_Reading], classes: Classes, has_default: bool
) -> list[_Reading]:
    may_be_confidence = file.score_role == "probabilities" and not stated
    known = {class_of(value, classes) for value in evidence.ranges.keys() - {str(IGNORE_LABEL)}}
    if known - {None}:
        possible, usual = _by_predictions(file, evidence, classes)
        if may_be_confidence and None in known and not possible:
            return [PREDICTED]  # There is a third class, which no label has shown.
        return _weigh(stated, has_default, possible, usual)
    if may_be_confidence and evidence.is_mixed and evidence.lowest >= 0.5:
        return [PREDICTED]
    if stated or not has_default:
        return stated or [1, 0]
    may_be_confidence &= 0.5 <= evidence.lowest < math.inf
    if evidence.labels_refute_class_1(classes) or (may_be_confidence and _suspects(file, classes)):
        return [1, PREDICTED if may_be_confidence else 0]
    return [1]


def _suspects(file: OutputsFile, classes: Classes) -> list[str]:
    """The columns that may hold the predicted classes, under a name that does not say so."""
    taken = {match.place for found in file.roles.values() for match in found}
    free = [place for place, name in enumerate(file.header) if name and place not in taken][:_COLUMNS_TO_SUSPECT]
    held = {file.header[place]: {class_of(value, classes) for value in first_values(file, place)} for place in free}
    return [name for name, indices in held.items() if indices and None not in indices]


def _refusal(file: OutputsFile, readings: list[_Reading], classes: Classes) -> InputError:
    choices = []
    for reading in readings:
        flags = f"--probability-of {shlex.quote(_name(reading, classes))}"
        if reading == PREDICTED and "predicted" not in file.roles:
            suspects = _suspects(file, classes)
            flags += f" --predicted {shlex.quote(suspects[0]) if len(suspects) == 1 else 'COLUMN'}"
        choices.append(f"{_describe(reading, classes)} ({flags})")
    return InputError(
        f"the column {file.columns(file.score_role)[0]} may be the score {' or '.join(choices)}; the table does not "
        "tell which. In place of a flag, name it prob_ and its class, or confidence"
    )


def _classes_of_labels(evidence: Evidence) -> Classes:
    if all(class_of(label, None) is not None for label in evidence.labels):
        return None
    seen = evidence.labels if len(evidence.labels) > 1 else evidence.labels | evidence.ranges.keys()
    classes = sorted({folded(label): label for label in sorted(seen)}.values(), key=natural_order)
    return as_no_and_yes(classes) or tuple(classes)


def _with_usable_predictions(file: OutputsFile) -> OutputsFile:
    """A column called prediction may as well hold scores."""
    roles = dict(file.roles)
    usable = [match for match in roles.pop("predicted", ()) if first_values(file, match.place)]
    if usable and file.names.probability_of in (None, PREDICTED):
        only(file.header, [match.place for match in usable], "predicted class", "--predicted")
        roles["predicted"] = usable
    return dataclasses.replace(file, roles=roles)


def _reading(file: OutputsFile, evidence: Evidence, classes: Classes, count: int, has_default: bool) -> _Reading | None:
    """None if one score cannot stand for this `count` of classes, which the check of the rows then says."""
    stated = _stated(file, file.columns(file.score_role)[0], classes)
    if file.names.probability_of is not None:
        readings = [_from_name(file.names.probability_of, classes)]
    elif count == 2:
        readings = _of_two_classes(file, evidence, stated, classes, has_default)
    else:
        readings = stated or ([PREDICTED] if evidence.is_mixed or len(evidence.ranges) > 2 else [])
    if count != 2 and readings != [PREDICTED]:
        return None
    if len(readings) > 1:
        raise _refusal(file, readings, classes)
    return readings[0]


def with_lone_column(file: OutputsFile, schema: Schema | None, given: Classes, ignored: Collection[str]) -> OutputsFile:
    """The file, knowing how its column of scores is to be read. `given` are the classes, if they are known."""
    file = _with_usable_predictions(file)
    (column,) = file.columns(file.score_role)
    # Rows for a calibrator need not have labels, and may be streamed.
    roles = file.held("predicted") if schema else file.held("predicted", "labels")
    file.check_size([file.score_role, *roles], MAX_STORED_BYTES if schema else MAX_LOADED_BYTES)
    evidence = survey(file, roles, ignored)

    classes = given or _classes_of_labels(evidence)
    count = schema.num_classes if schema else len(classes or "01")
    # Classes that are known only from the labels have no order, so neither is class 1 unless it means yes.
    has_default = classes == given or as_no_and_yes(classes or ()) is not None
    if (reading := _reading(file, evidence, classes, count, has_default)) is None:
        return file

    how = _describe(reading, classes)
    is_top_class_only = False
    if reading == PREDICTED:
        if "predicted" not in file.roles or file.score_role == "logits":
            raise InputError(
                f"the column {column} is {how}, so it must hold probabilities, and a column must hold those classes; "
                "name it with --predicted. If it is of one class, give that as --probability-of"
            )
        how += f" in {file.columns('predicted')[0]}"
        has_other_classes = count != 2 or any(class_of(value, classes) is None for value in evidence.ranges)
        is_top_class_only = has_other_classes or evidence.lowest < 0.5
    to_remember: SourceNames = (("probability_of", _name(reading, classes)),)
    if file.names.probability_of is not None or "predicted" in file.roles:  # Its name may say otherwise.
        to_remember += ((file.score_role, column),)
    return dataclasses.replace(file, lone=LoneColumn(reading, classes, is_top_class_only, to_remember), how=how)
