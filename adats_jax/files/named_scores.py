"""Scores whose classes are named in each row, in any order: from a pipeline, or from a language model's API."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.cells import Cells, Habits
from adats_jax.files.literals import parse_literal
from adats_jax.files.roles import KNOWN, Names, find_columns, natural_order
from adats_jax.inputs.labels import distinct_labels
from adats_jax.inputs.names import as_text, counting_order, is_whole, listing, mismatch, plain, positions
from adats_jax.inputs.top_logprobs import named_values, option_logits
from adats_jax.limits import IGNORE_LABEL

_TOP_LOGPROBS = ("top_logprobs", "logprobs")
_SCORES, _CLASS_LISTS = ("scores",), ("labels", "classes", "class_names")
_MAX_OPTIONS = 1000  # More different labels are free text.
_logger = logging.getLogger(__name__)


class NamedScores(NamedTuple):
    role: str
    columns: list[int]  # Of the scores, and then of their classes if those are a list of their own.
    is_top_few: bool
    first_classes: tuple[str, ...]  # Those of the first row, sorted.

    def read(self, cells: Cells, classes: Sequence[str]) -> np.ndarray:
        rows = _objects(cells, self.columns[0])
        if self.is_top_few:
            return option_logits(rows, classes, cells.first_row)
        lists = _objects(cells, self.columns[1]) if self.columns[1:] else [None] * len(rows)
        scores, orders = np.empty((len(rows), len(classes))), dict[tuple[str, ...], Any]()
        for row, pair in enumerate(zip(rows, lists, strict=True)):
            try:
                found, values = _pairs(*pair)
                order = orders[found] = orders.get(found) or positions(found, classes)
                if order is None or len(found) != len(classes):
                    raise InputError(f"has other classes: {mismatch('classes', found, classes)}")
            except InputError as error:
                raise cells.error(row, self.columns[0], error) from None
            scores[row] = [values[place] for place in order]
        return scores

    def checked_labels(self, labels: np.ndarray, missing: str) -> np.ndarray:
        """The classes were only sorted, so a label that counts them could mean any."""
        if self.is_top_few or counting_order(self.first_classes) is not None:
            return labels
        seen = distinct_labels(labels, labels.size, IGNORE_LABEL) - {missing}
        if labels.ndim > 1 or any(is_whole(one) and positions(self.first_classes, [one]) is None for one in seen):
            raise InputError(
                f"the labels are numbers, and the rows name their classes ({listing(self.first_classes)}); give those "
                "in the order that the labels count them, as --class-names"
            )
        return labels


def _objects(cells: Cells, column: int, rows: int | None = None) -> list[Any]:
    """A pipeline that was given one text at a time puts its records in one more list."""
    parsed = map(parse_literal, cells.columns[column][:rows].to_pylist())
    return [one[0] if isinstance(one, list) and len(one) == 1 and isinstance(one[0], list) else one for one in parsed]


def _pairs(scores: Any, classes: Any) -> tuple[tuple[str, ...], tuple[float, ...]]:
    if classes is not None:
        if not (isinstance(scores, list) and isinstance(classes, list) and len(scores) == len(classes)):
            raise InputError("must have one score for each class in that row's list")
        scores = list(zip(classes, scores, strict=True))
    pairs = list(named_values(scores, "label", "score"))
    return tuple(name.strip() for name, _ in pairs), tuple(value for _, value in pairs)


def _is_list_of_classes(cell: Any, scores: Any, may_be_one_hot: bool) -> bool:
    """Whether it has names, or a different number for each score."""
    if not (isinstance(cell, list) and isinstance(scores, list) and cell):
        return False
    return any(isinstance(one, str) for one in cell) or (
        len(cell) == len(scores) > 1 + may_be_one_hot and len(set(map(as_text, cell))) == len(cell)
    )


def find_named_scores(table: Any, names: Names) -> NamedScores | None:
    """Told from the first row. Only a table whose scores are in one column can have them."""
    header = list(map(plain, table.header))
    found = ((role, find_columns(table.header, role, names)[0]) for role in names.score_roles)
    role, columns = next(((role, columns) for role, columns in found if columns), ("probabilities", []))
    if not columns and len(names.score_roles) > 1:
        columns = [header.index(name) for name in (*_TOP_LOGPROBS, *_SCORES) if name in header][:1]
    lists = [header.index(name) for name in _CLASS_LISTS if name in header and [header.index(name)] != columns]
    if len(columns) != 1 or (first := next(table.pieces([*columns, *lists], (), Habits(), False), None)) is None:
        return None
    scores, *classes = (_objects(first, column, 1)[0] for column in (*columns, *lists))
    has_labels = names.labels not in (None, "labels") or any(name in header for name in KNOWN["labels"][1:])
    may_be_one_hot = not (has_labels and header[columns[0]] in _SCORES)
    lists = [at for at, cell in zip(lists, classes, strict=True) if _is_list_of_classes(cell, scores, may_be_one_hot)][
        :1
    ]
    has_names = isinstance(scores, dict) or (
        isinstance(scores, list) and any(isinstance(one, dict | tuple) for one in scores)
    )
    if not (has_names or lists):
        return None
    has_tokens = isinstance(scores, list) and any(isinstance(one, dict) and "token" in one for one in scores)
    if has_names and (has_tokens or "logprob" in header[columns[0]].replace("_", "")):
        return NamedScores("logits", columns, True, ())
    lists = [] if has_names else lists
    try:
        own = _pairs(scores, _objects(first, lists[0], 1)[0] if lists else None)[0]
    except InputError as error:
        raise first.error(0, columns[0], error) from None
    return NamedScores(role, [*columns, *lists], False, tuple(sorted(own, key=natural_order)))


def settle_classes(
    named: NamedScores, known: Sequence[str] | None, read_labels: Callable[[], set[str]]
) -> tuple[str, ...]:
    """The classes that are `known`; or else those that the scores name, or for top log-probabilities the labels."""
    if known is not None or not named.is_top_few:
        return tuple(known or named.first_classes)
    if not 2 <= len(labels := read_labels()) <= _MAX_OPTIONS:
        raise InputError("it has top log-probabilities; give the options as --class-names A,B,C,D")
    options = tuple(sorted(labels, key=natural_order))
    _logger.info("The options are taken to be the labels: %s. For others, give --class-names.", listing(options))
    return options
