"""Which class each column of scores stands for, when the columns have names."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import as_array
from adats_jax.names import (
    as_text,
    counting_order,
    folded,
    is_whole,
    listing,
    mismatch,
    positions,
    repeated,
    without_prefix,
)

_SCORE_PREFIX = re.compile(r"(y_)?(pred(ict|icted)?_)?(prob|logit|score|softmax|p_)|\.pred_", re.I)
SCORE_WORD = r"(p|pr|prob[a-z]*|pred[a-z]*|logits?|scores?|softmax|class)"
_SCORE_SUFFIX = re.compile(r"(?<=.)[\W_]+(prob[a-z]*|logits?|scores?)$", re.I)
NO_AND_YES = (
    ("0", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("neg", "pos"),
    ("negative", "positive"),
    ("0.0", "1.0"),
    ("-1", "1"),
    ("-1.0", "1.0"),
)


def check_class_names(class_names: Any, num_classes: int | None = None) -> tuple[str, ...] | None:
    if class_names is None:
        return None
    listed = class_names if isinstance(class_names, list | tuple) else as_array(class_names, "class_names").ravel()
    names = tuple(as_text(name.item() if hasattr(name, "item") else name) for name in listed)
    if num_classes not in (None, len(names)):
        raise InputError(f"there are {len(names)} class names for {num_classes} classes")
    if (name := repeated(names)) is not None:
        raise InputError(f"the class name {name!r} is given twice")
    return names


def _without_suffix(columns: Sequence[str]) -> tuple[str, ...]:
    return tuple(_SCORE_SUFFIX.sub("", column) for column in columns)


def named_by_frame(columns: tuple[str, ...], labels: Collection[str]) -> tuple[str, ...]:
    """A DataFrame's columns as class names, less a word such as prob_ or _score that is no part of them."""
    if labels and set(labels) <= set(columns):
        return columns
    if all(map(_SCORE_SUFFIX.search, columns)) and not repeated(stems := _without_suffix(columns)):
        columns = stems
    short = without_prefix(columns)
    is_prefixed = all(map(is_whole, short)) or _SCORE_PREFIX.match(columns[0]) or set(labels) & set(short)
    return short if is_prefixed else columns


def settle_names(found: tuple[str, ...], labels: Collection[str]) -> tuple[str, ...] | None:
    """The class names, or None if the column names only number the columns.

    Columns 1, 2, 3 could be either, so the labels decide.
    """
    indices = tuple(map(str, range(len(found))))
    if found == indices:
        return None
    if not all(map(is_whole, found)) or set(found) == set(indices) or counting_order(found) is None:
        return found
    if not labels or not set(labels) <= set(found):
        return None if set(labels) <= set(indices) else found
    if set(labels) <= set(indices):
        raise InputError(
            f"the columns are numbered {listing(found)}, and the labels {listing(sorted(labels))} could be those "
            "numbers, or could count the columns from 0; give the label of each column as class_names= (--class-names)"
        )
    return found


def class_order(found: tuple[str, ...], *known: tuple[str, ...] | None, may_rename: bool = False) -> list[int] | None:
    """The permutation that puts named columns in class order, or None if they already are.

    Each of `known` is another way to name the classes, such as the score columns or the class names of the fit.
    """
    candidates = [names for names in known if names is not None and len(names) == len(found)]
    spellings = found, without_prefix(found), without_prefix(_without_suffix(found))
    pairs: list[tuple[Sequence[str], Sequence[str]]] = []
    for names in candidates:
        pairs += itertools.product(spellings, (names, without_prefix(names)))
    matches = (positions(ours, theirs) for ours, theirs in pairs)
    order = next(filter(None, matches), None) or counting_order(found)
    if order is None and any(known):
        wanted = next(filter(None, known))
        if not may_rename or any(positions(ours, [name]) for ours in spellings for name in wanted):
            raise mismatch("classes", found, wanted)
    return None if order is None or order == sorted(order) else order


def keyed_order(keys: Iterable[Any], class_names: Sequence[str] | None, num_classes: int, what: str) -> list[int]:
    """Where each class is among the keys of a mapping or an index, which name the classes as labels would."""
    found = list(map(as_text, keys))
    counted = list(map(str, range(num_classes)))
    spellings = [class_names or counted, counted]
    if class_names is None:
        spellings += [("False", "True"), ("no", "yes")]
    orders = (positions(found, names) for names in spellings if len(names) == len(found) == num_classes)
    order = next(filter(None, orders), None)
    if order is None:
        raise mismatch(what, found, class_names or counted)
    return order


def warn_if_unmatched(found: tuple[str, ...], *known: tuple[str, ...] | None) -> None:
    names = {name for names in known if names for name in (*names, *without_prefix(names))}
    if (
        names
        and counting_order(found) is None
        and not any(positions(list(names), [name]) for name in without_prefix(found))
    ):
        warn(f"the columns {listing(found)} do not name the calibrator's classes, so they are taken in their order")


def as_no_and_yes(classes: Sequence[str]) -> tuple[str, ...] | None:
    """The classes as (negative, positive) if they are a known pair, such as no and yes or 0 and 1. Otherwise None."""
    by_spelling = {folded(name): name for name in classes}
    pair = next((pair for pair in NO_AND_YES if set(pair) == by_spelling.keys()), None)
    return None if pair is None else tuple(by_spelling[name] for name in pair)


def class_of_yes(classes: Sequence[str]) -> int | None:
    """The index of the class that is called 1, True, yes or the like, even after a prefix such as LABEL_."""
    for spelling in (tuple(classes), without_prefix(classes)):
        if (in_order := as_no_and_yes(spelling)) is not None:
            return spelling.index(in_order[1])
    return None
