"""The positive class of a binary task: the one that `flag` looks for, and that binary scores are of."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.labels import class_indices
from adats_jax.inputs.meaning.classes import class_of_yes
from adats_jax.inputs.schema import Schema
from adats_jax.names import listing

_RARE_SHARE = 1 / 3  # So far from one half that no refit finds the other class rare instead.
NO_POSITIVE = (
    "Neither class is positive by its name, or is rare. For flags and binary scores, give positive= (--positive)."
)


def named_positive(positive: Any, schema: Schema) -> int | None:
    """The column of a class that is given as a label would be."""
    if schema.multilabel:
        if positive != 1:
            raise InputError("in a multi-label task each label's yes is positive, so it takes no positive")
        return None
    try:
        return int(class_indices([positive], (1,), schema, None, "scores").indices[0])
    except InputError as error:
        classes = listing(schema.class_names) if schema.class_names else f"0 to {schema.num_classes - 1}"
        raise InputError(f"positive is {positive!r}, but the classes are {classes}") from error


def _usual_positive(class_names: Sequence[str] | None, labels: np.ndarray, weights: np.ndarray | None) -> int | None:
    yes = 1 if class_names is None else class_of_yes(class_names)
    if yes is not None:
        return yes
    # Weights may have been chosen to balance the classes. The counts then say which is rare.
    for counts in (np.bincount(labels, weights, 2), np.bincount(labels, minlength=2)):
        if counts.min() < _RARE_SHARE * counts.sum():
            return int(counts.argmin())
    return None


def choose_positive(positive: Any, schema: Schema, labels: np.ndarray, weights: np.ndarray | None) -> int | None:
    """The column of the positive class: the one that `positive` names, if it is given.

    Otherwise a binary task takes 1, True or yes if it has such a class, and else a class that is rare. If
    neither is, it has no positive class.
    """
    if positive is not None:
        return named_positive(positive, schema)
    is_binary = schema.num_classes == 2 and not schema.multilabel
    return _usual_positive(schema.class_names, labels, weights) if is_binary else None


def class_to_flag(positive: Any, schema: Schema) -> int:
    """The class that was named, or else the one that the calibrator remembers. Of each label, that is its yes."""
    if positive is not None:
        schema = dataclasses.replace(schema, positive=named_positive(positive, schema))
    if schema.multilabel:
        return 1
    if schema.positive is None:
        why = f"there are {schema.num_classes} classes"
        if schema.num_classes == 2:
            why = f"neither of the classes {listing(schema.classes)} is positive by its name, or is rare"
        raise InputError(f"{why}; say which to flag with positive= (--positive)")
    return schema.positive
