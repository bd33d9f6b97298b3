"""Names and their scores, from the dictionaries, records and objects that pipelines and APIs give.

A new tool's field names go into the three tables here. They match in any letter case, with or without underscores.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.names import as_text

_NAME_FIELDS = ("token", "decodedtoken", "label", "labels", "class", "classes", "classname", "displaynames", "name")
_VALUE_FIELDS = ("logprob", "logprobability", "score", "scores", "prob", "probs", "probability", "confidences")
# Fields that lead further into an API's answer. Of several, the first here is followed.
_WRAPPERS = (
    "toplogprobs",
    "topcandidates",
    "logprobsresult",
    "logprobs",
    "candidates",
    "choices",
    "outputs",
    "content",
    "body",
)
_MAX_DEPTH = 16  # A line of OpenAI's batch output is eight deep.
_LARGEST = 1e38  # Of float32. JSON may hold a whole number that no float does.
_Number = int | float | np.number
_List = list | tuple | np.ndarray
Pairs = list[tuple[str, float]]


@functools.lru_cache(1024)
def _spelling(key: Any) -> str:
    return str(key).lower().replace("_", "")


def _fields(record: Any) -> dict[str, Any]:
    fields = record if isinstance(record, Mapping) else getattr(record, "__dict__", {})
    return {_spelling(key): value for key, value in fields.items()}


def _first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _pair(name: Any, value: Any) -> tuple[str, float]:
    fields = {} if isinstance(value, _Number) else _fields(value)
    if fields:  # vLLM keys its records by the token's id.
        name = _first_of(fields, _NAME_FIELDS)
        value = _first_of(fields, _VALUE_FIELDS)
    if name is None or value is None:
        raise InputError("has an entry that lacks a token and its logprob, or a label and its score")
    with contextlib.suppress(ValueError):
        value = float(value) if isinstance(value, str) else value  # BigQuery's JSON has numbers in quotes.
    if not isinstance(value, _Number) or isinstance(value, bool) or value != value:
        raise InputError(f"has {value!r:.40} for {name!r:.40}, which is not a number")
    return as_text(name), float(max(-_LARGEST, min(_LARGEST, value)))  # type: ignore[type-var]


def _entry(item: Any) -> tuple[Any, Any] | None:
    """The arguments of `_pair`, if this is a pair or a record with nothing further inside."""
    if isinstance(item, _List):
        return (item[0], item[1]) if len(item) == 2 and np.isscalar(item[0]) else None
    fields = _fields(item)
    is_record = np.isscalar(_first_of(fields, _NAME_FIELDS)) and not fields.keys().isdisjoint(_VALUE_FIELDS)
    return (None, item) if is_record and fields.keys().isdisjoint(_WRAPPERS) else None


def named_values(cell: Any, depth: int = 0) -> list[Pairs]:
    """Each list of names and scores in a cell. A language model's answer has one for each token that it wrote.

    Raises an `InputError` whose message completes "the cell ...".
    """
    if depth > _MAX_DEPTH:
        raise InputError(f"is nested past the limit of {_MAX_DEPTH} levels")
    if isinstance(cell, _List):
        entries = list(map(_entry, cell))
        if all(entries):
            return [[_pair(*entry) for entry in entries if entry]]
        return [pairs for item in cell for pairs in named_values(item, depth + 1)]
    if isinstance(cell, Mapping) and all(value is None or isinstance(value, _Number) for value in cell.values()):
        # Parquet gives every row the keys of all rows, with nothing in those that it lacks.
        return [[_pair(name, value) for name, value in cell.items() if value is not None]]
    fields = _fields(cell)
    for key in _WRAPPERS:
        if key in fields:
            return [] if fields[key] is None else named_values(fields[key], depth + 1)
    names = _first_of(fields, _NAME_FIELDS)
    values = _first_of(fields, _VALUE_FIELDS)
    if isinstance(names, _List):
        if not isinstance(values, _List) or len(names) != len(values):
            raise InputError("must have one score for each class in that row's list")
        return [list(map(_pair, names, values))]
    if isinstance(names, str):
        return [[_pair(names, values)]]
    if not isinstance(cell, Mapping):
        raise InputError(
            "must be a dictionary, or a list of records with a token and its logprob, or a label and its score"
        )
    return [[_pair(name, value) for name, value in cell.items() if value is not None]]
