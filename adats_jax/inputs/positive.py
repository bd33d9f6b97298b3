"""The positive class of a binary task: the one that `flag` looks for, and that binary scores are of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.classes import as_no_and_yes
from adats_jax.inputs.labels import class_indices
from adats_jax.inputs.names import listing
from adats_jax.inputs.schema import Schema


def named_class(positive: Any, schema: Schema) -> int:
    """The column of a class that is given as a label would be."""
    try:
        return int(class_indices([positive], (1,), schema.num_classes, schema.class_names, None, "scores")[0])
    except InputError as error:
        classes = listing(schema.class_names) if schema.class_names else f"0 to {schema.num_classes - 1}"
        raise InputError(f"positive is {positive!r}, but the classes are {classes}") from error


def _usual_positive(class_names: Sequence[str] | None, labels: np.ndarray, weights: np.ndarray | None) -> int:
    if class_names is None:
        return 1
    if (in_order := as_no_and_yes(class_names)) is not None:
        return class_names.index(in_order[1])
    # Weights may have been chosen to balance the classes. The counts then say which is the rarer.
    shares = np.bincount(labels, weights, 2)
    shares = np.round(shares / shares.sum(), 2)
    counts = np.bincount(labels, minlength=2)
    return int((shares[1], counts[1]) <= (shares[0], counts[0]))


def choose_positive(positive: Any, schema: Schema, labels: np.ndarray, weights: np.ndarray | None) -> int | None:
    """The column of the positive class: the one that `positive` names, if it is given.

    Otherwise a binary task takes 1, True or yes if it has such a class, and else its rarer class.
    """
    if schema.multilabel:
        if positive not in (None, 1):
            raise InputError("in a multi-label task each label's yes is positive, so it takes no positive")
        return None
    if positive is not None:
        return named_class(positive, schema)
    return _usual_positive(schema.class_names, labels, weights) if schema.num_classes == 2 else None


def class_to_flag(positive: Any, schema: Schema) -> int:
    """The class that was named, or else the one that the calibrator remembers."""
    if schema.multilabel:
        if positive not in (None, 1):
            raise InputError("a multi-label calibrator flags each label, so it takes no positive")
        return 1
    if positive is not None:
        return named_class(positive, schema)
    if schema.positive is None and schema.num_classes > 2:
        raise InputError(f"there are {schema.num_classes} classes; say which to flag with positive= (--positive)")
    return schema.positive_column
