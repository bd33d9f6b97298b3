"""Scores whose classes are named in each row, in any order: from a pipeline, or from a language model's API."""

import ast
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.cells import Cells, Habits
from adats_jax.files.roles import Names, find_columns, natural_order
from adats_jax.inputs.names import as_text, listing, mismatch, plain, positions
from adats_jax.inputs.top_logprobs import named_values, option_logits

_TOP_LOGPROBS = ("top_logprobs", "logprobs")
_SCORES, _CLASS_LISTS = ("scores",), ("labels", "classes", "class_names")
_MAX_LITERAL = 2**20  # Of a cell in Python's notation, whose parser takes some hundred bytes for each character.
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


def _parsed(text: Any) -> Any:
    """A cell of JSON, or of a list or dictionary as pandas writes it in CSV. Any other is left as it is."""
    if isinstance(text, str) and text.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval)[: 1 + (len(text) < _MAX_LITERAL)]:
            try:
                # NumPy leaves out the commas, and Python would then join the texts.
                return parse(text if parse is json.loads else text.replace("' '", "', '").replace("'\n '", "', '"))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
        if text.startswith("[") and "'" not in text and '"' not in text:
            return [_parsed_number(item) for item in text.strip("[] ").split()]
    return text


def _parsed_number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _objects(cells: Cells, column: int) -> list[Any]:
    return list(map(_parsed, cells.columns[column].to_pylist()))


def _pairs(scores: Any, classes: Any) -> tuple[tuple[str, ...], tuple[float, ...]]:
    if classes is not None:
        if not (isinstance(scores, list) and isinstance(classes, list) and len(scores) == len(classes)):
            raise InputError("must have one score for each class in that row's list")
        scores = list(zip(classes, scores, strict=True))
    pairs = list(named_values(scores, "label", "score"))
    return tuple(name for name, _ in pairs), tuple(value for _, value in pairs)


def _is_list_of_classes(cell: Any, scores: Any) -> bool:
    """Whether it is as long as the scores, and is not the 0 and 1 of labels."""
    if not (isinstance(cell, list) and isinstance(scores, list) and cell):
        return False
    return any(isinstance(one, str) for one in cell) or (
        len(cell) == len(scores) > 2 and len(set(map(as_text, cell))) == len(cell)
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
    scores, *classes = (_parsed(first.columns[column][0].as_py()) for column in (*columns, *lists))
    lists = [column for column, cell in zip(lists, classes, strict=True) if _is_list_of_classes(cell, scores)][:1]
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
        own = _pairs(scores, _parsed(first.columns[lists[0]][0].as_py()) if lists else None)[0]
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
