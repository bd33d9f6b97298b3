"""Scores whose classes are named in each row, in any order: from a pipeline, or from a language model's API."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.column_names import named, natural_order
from adats_jax.files.tables.cells import Cells
from adats_jax.files.tables.literals import parse_literal
from adats_jax.inputs.named_values import named_values
from adats_jax.inputs.top_logprobs import option_logits
from adats_jax.names import as_text, mismatch, plain, positions

_CLASS_LISTS = ("labels", "classes", "class_names")
_LOGPROB_FIELD = re.compile(r"log_?prob\w*['\"]?:", re.I)


def _by_class(scores: Any, classes: Any = None) -> dict[str, float]:
    lists = named_values(scores if classes is None else {"labels": classes, "scores": scores})
    if len(lists) != 1:
        raise InputError(f"has {len(lists)} lists of scores, where one was expected")
    if len(found := {name.strip(): value for name, value in lists[0]}) < len(lists[0]):
        raise InputError("names a class twice")
    return found


class NamedScores(NamedTuple):
    places: list[int]  # Of the scores, and then of their classes if those are a column of their own.
    is_top_few: bool
    first_classes: tuple[str, ...] = ()  # Those of the first row, sorted.
    are_options_guessed: bool = False  # From the labels, in which one may never occur.

    def read(self, cells: Cells, classes: Sequence[str]) -> np.ndarray:
        columns = [map(parse_literal, cells[place].to_pylist()) for place in self.places]
        if self.is_top_few:
            return option_logits(columns[0], classes, cells.first_row, self.are_options_guessed)
        scores = []
        orders: dict[tuple[str, ...], Any] = {}
        for row, parts in enumerate(zip(*columns, strict=True)):
            try:
                by_class = _by_class(*parts)
                found = tuple(by_class)
                order = orders[found] = orders.get(found) or positions(found, classes)
                if order is None or len(found) != len(classes):
                    raise InputError(f"has other classes: {mismatch('classes', found, classes)}")
            except InputError as error:
                raise cells.error(row, self.places[0], error) from None
            scores.append([by_class[found[index]] for index in order])
        return np.array(scores)


def _has_names(cell: Any) -> bool:
    if isinstance(cell, dict):
        return not cell.keys() >= {"type", "values"}  # That is Spark's vector.
    return isinstance(cell, list) and any(isinstance(one, tuple) or _has_names(one) for one in cell)


def _class_list(header: Sequence[str], place: int, first_cell: Callable[[int], Any]) -> list[int]:
    """The column that lists the classes of a list of scores: with names, or with a different number for each score."""
    scores = first_cell(place)
    if not isinstance(scores, list):
        return []
    for other in named(header, *_CLASS_LISTS):
        if other != place and isinstance(classes := first_cell(other), list):
            # [0, 1] beside two logits is a one-hot label, but beside a pipeline's scores it is their classes.
            least = 2 if plain(header[place]) == "scores" else 3
            are_distinct = len(scores) == len(set(map(as_text, classes))) == len(classes) >= least
            if are_distinct or any(isinstance(one, str) for one in classes):
                return [other]
    return []


def holds_named_scores(header: Sequence[str], first_cell: Callable[[int], Any], place: int) -> bool:
    return _has_names(first_cell(place)) or bool(_class_list(header, place, first_cell))


def find_named_scores(header: Sequence[str], first_cell: Callable[[int], Any], place: int) -> NamedScores | None:
    """Told from the first row. None for a column of plain numbers or vectors."""
    if not holds_named_scores(header, first_cell, place):
        return None
    if _has_names(cell := first_cell(place)) and _LOGPROB_FIELD.search(f"{header[place]}: {cell}"):
        return NamedScores([place], is_top_few=True)
    places = [place] if _has_names(cell) else [place, *_class_list(header, place, first_cell)]
    try:
        classes = sorted(_by_class(*map(first_cell, places)), key=natural_order)
        if len(classes) < 2:
            raise InputError("has only the top class; ask for them all, as top_k=None does in a pipeline")
    except InputError as error:
        raise InputError(f"the first cell in column {header[place]} {error}") from None
    return NamedScores(places, False, tuple(classes))
