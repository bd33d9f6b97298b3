"""The columns of a table that were given no role. They may show that the roles of the others were misread."""

import contextlib
import dataclasses
import re

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.column_names import Match
from adats_jax.files.numbers import is_fraction
from adats_jax.files.roles import has_predictions
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.inputs.labels import class_of
from adats_jax.inputs.meaning.classes import as_no_and_yes
from adats_jax.names import as_flag, as_text, listing, plain

_COLUMNS_TO_SUSPECT = 100  # Each takes a glance of its own.
_NAMES_OF_EITHER = "class", "label"  # Tools give these names to the true class, and to the predicted one too.
_FEWEST_ROWS = 5  # In fewer, any column may look like one of classes.
_CLASS_WORD = "(index|indices|idx|id|class|classes|label|labels|pred|prediction|name|category)"
# As in index_0, top1, top_2_label or topk_indices.
_RANKED_CLASSES = re.compile(rf"(top_?)?{_CLASS_WORD}_?\d+|top_?\d+(_{_CLASS_WORD})?|(top_?k?_)?indices")


def distinct_values(values: np.ndarray | None) -> set[str]:
    """The values of a column, as text. An array with several for each row gives none."""
    if values is None or values.size != len(values):
        return set()
    return set(map(as_text, set(values.ravel().tolist())))


def first_values(file: OutputsFile, place: int) -> set[str]:
    """Those in the first rows of a column, or none if they cannot be classes."""
    with contextlib.suppress(InputError, StopIteration):
        alone = dataclasses.replace(file, roles={"predicted": [Match(place, "")]})
        found = distinct_values(next(alone.pieces(["predicted"], is_glance=True))["predicted"])
        if not any(map(is_fraction, found)):
            return found
    return set()


def _unread(file: OutputsFile) -> dict[str, int]:
    taken = {match.place for found in file.roles.values() for match in found}
    return {name: place for place, name in enumerate(file.header) if name and place not in taken}


def columns_of_classes(file: OutputsFile, classes: tuple[str, ...] | None) -> list[str]:
    """The unread columns that hold classes and nothing else. Of two classes, no and yes will do."""
    found = []
    for name, place in list(_unread(file).items())[:_COLUMNS_TO_SUSPECT]:
        values = first_values(file, place)
        are_no_and_yes = len(classes or "01") == 2 and as_no_and_yes(list(values)) is not None
        if are_no_and_yes or (values and all(class_of(value, classes) is not None for value in values)):
            found.append(name)
    return found


def refuse_prediction_as_label(file: OutputsFile, arrays: Arrays) -> None:
    """Refuse labels from a column such as Class, if they follow the scores and another column holds classes too."""
    scores = arrays[file.score_role]
    labels = arrays.get("labels")
    if labels is None or labels.ndim > 1 or scores.ndim != 2 or len(labels) != len(scores):
        return
    (column,) = file.columns("labels")
    is_named = file.names.recalling(file.header).labels is not None or has_predictions(file.header, file.names)
    if is_named or plain(column) not in _NAMES_OF_EITHER or len(labels) < _FEWEST_ROWS:
        return
    even_odds = 0.5 if file.score_role == "probabilities" else 0
    predicted = scores.argmax(axis=1) if scores.shape[1] > 1 else scores[:, 0] > even_odds
    _, first_rows, codes = np.unique(predicted, return_index=True, return_inverse=True)
    classes = distinct_values(labels[first_rows])
    if not (labels == labels[first_rows][codes]).all() or not 2 <= len(classes) == len(first_rows):
        return
    if others := columns_of_classes(file, tuple(classes)):
        raise InputError(
            f"the column {column} is the predicted class in every row, and {listing(others)} may hold the true one; "
            f"name the true classes, with {as_flag('--labels', others[:1])} or {as_flag('--labels', [column])}"
        )


def refuse_ranked_scores(file: OutputsFile, arrays: Arrays) -> None:
    """Refuse scores that fall from each row's largest, beside columns that seem to say which class each is of."""
    scores = arrays[file.score_role]
    if file.are_scores_listed or file.multilabel or file.class_names or scores.ndim != 2 or scores.shape[1] < 2:
        return
    columns = file.columns(file.score_role)
    ranked = [name for name in _unread(file) if _RANKED_CLASSES.fullmatch(plain(name))]
    if len(ranked) < len(columns) or not len(scores) or not (scores[:, :-1] >= scores[:, 1:]).all():
        return
    remedy = "Save a score for each class, in the order of the classes"
    if len(columns) > 1 and file.score_role == "probabilities":
        top = f"{as_flag('--probabilities', columns[:1])} {as_flag('--predicted', ranked[:1])}"
        remedy += f", or read the top class alone, with {top} --probability-of predicted"
    raise InputError(
        f"each row's scores fall from the largest down, so {listing(columns)} seem to be ranks, whose classes are in "
        f"{listing(ranked)}. {remedy}. If they are in class order after all, give --trust-labels"
    )
