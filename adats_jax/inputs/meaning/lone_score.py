"""Which of two classes a lone score is of: the one that an argument, its name or a calibrator says, or the second."""

import re
from collections.abc import Sequence
from typing import Any

from adats_jax.errors import InputError
from adats_jax.inputs.labels import class_of
from adats_jax.inputs.meaning.classes import NO_AND_YES, SCORE_WORD
from adats_jax.inputs.schema import PREDICTED, SCORE_ROLES, Schema
from adats_jax.names import as_flag, folded, is_whole, listing, plain, positions


def classes_in_name(column: str, class_names: Sequence[str] | None) -> list[int]:
    """The class that the only column of a binary task is named after: none, one, or both if the name is unclear."""
    name, ends_in_score = re.subn(rf"[\W_]+{SCORE_WORD}$", "", column.rstrip(")]"), flags=re.I)
    if name.lower() == "y":  # As in y_prob, whatever the classes are called.
        return []
    are_plain = class_names is None or [folded(one) for one in class_names] in (["0", "1"], ["false", "true"])
    # A class name may start the column's name, follow a separator, or be the digits after a letter.
    for start in re.finditer(r"^|(?<=[\W_])|(?<=[^\W\d])(?=\d)", name):
        before = name[: start.start()]
        ending = name[start.start() :]
        spellings = NO_AND_YES if are_plain else [class_names or ()]
        matches = (positions(pair, [ending]) for pair in spellings)
        found = next(filter(None, matches), None)
        if found:
            is_of_a_score = ends_in_score or re.search(rf"(^|[\W_]){SCORE_WORD}[\W_]*(class[\W_]*)?$", before, re.I)
            if re.search(r"(^|[\W_])(no|not|non)[\W_]+$", before, re.I):
                return [1, 0]
            if is_of_a_score or not (are_plain or is_whole(ending)):
                return found
            return [1, 0] if found == [0] else []  # The 0 of model_0 may number a model, not a class.
    return []


def either_class(subject: str, schema: Schema, why: str) -> InputError:
    """The refusal of a lone score that nothing settles."""
    first, second = (f"of class {name[:40]} ({as_flag('--probability-of', [name])})" for name in schema.classes)
    return InputError(
        f"{subject} may be the score {first} or {second}, since {why}. Give a column for each class, or name this one "
        "prob_ and its class; fit, evaluate and compare also take probability_of="
    )


def _fitted_column(schema: Schema) -> str | None:
    """The name of the lone column that a calibrator was fitted on, if it had one."""
    remembered = dict(schema.source_names)
    names = [str(remembered[role]) for role in SCORE_ROLES if role in remembered]
    return names[0] if names and "probability_of" in remembered else None


def _are_siblings(first: str, second: str) -> bool:
    """Whether two columns differ only in their last word, as prob_good and prob_bad do."""
    stems = {plain(name).rpartition("_")[0] for name in (first, second)}
    return len(stems) == 1 and "" not in stems and plain(first) != plain(second)


def refuse_moved_column(found: Sequence[str], schema: Schema) -> None:
    """Refuse two columns that are taken in their order, if the fit's own lone column is then of the other class."""
    fitted = _fitted_column(schema)
    if len(found) != 2 or fitted is None or schema.class_names is not None:
        return
    places = positions(found, [fitted])
    remembered = dict(schema.source_names)["probability_of"]
    if places is not None and places[0] != class_of(remembered, None):
        raise InputError(
            f"the calibrator was fitted on {fitted} as class {remembered}, but of the columns {listing(found)} it "
            "would be the other; give that column alone, or put the two in the other order"
        )


def remembered_reading(column: str | None, schema: Schema) -> str | None:
    """What the fit's own lone score was of, if that holds for this column: it is the same one, or names no class."""
    remembered = dict(schema.source_names)
    if "probability_of" not in remembered:
        return None
    fitted = _fitted_column(schema) or ""
    if column is not None and plain(column) != plain(fitted):
        if classes_in_name(column, schema.class_names):
            return None
        if _are_siblings(column, fitted):
            raise either_class(f"the column {column}", schema, f"the calibrator was fitted on {fitted}")
    return str(remembered["probability_of"])


def stated_class(column: str | None, probability_of: Any, schema: Schema) -> int | None:
    """The class that an argument, the calibrator's memory or the column's name gives. None if none of them does."""
    stated = remembered_reading(column, schema) if probability_of is None else probability_of
    if stated is not None:
        index = class_of(stated, schema.class_names)
        if index is None and stated == PREDICTED:
            raise InputError(
                "the score is the confidence of each row's predicted class, and one score a row does not say which "
                "class that is; give the probabilities of both classes"
            )
        if index is None:
            classes = listing(schema.classes)
            if schema.class_names is None:
                classes += "; name them with class_names= (--class-names)"
            raise InputError(f"probability_of (--probability-of) is {stated!r}, but the classes are {classes}")
        return index
    named = [] if column is None else classes_in_name(column, schema.class_names)
    if len(named) > 1:
        raise either_class(f"the column {column}", schema, "its name allows both")
    return named[0] if named else None


def refuse_unstated(schema: Schema) -> None:
    """A lone score is usually of the second class, and usually of the positive one. Those must not differ."""
    if schema.positive == 0:
        raise either_class("one column", schema, "the positive class is the first")
