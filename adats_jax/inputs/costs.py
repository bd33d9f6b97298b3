"""The `costs` of `decide`, and the class that `flag` is for."""

from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_numbers, is_traced
from adats_jax.inputs.classes import keyed_order
from adats_jax.inputs.columns import is_frame
from adats_jax.inputs.labels import class_indices
from adats_jax.inputs.names import listing
from adats_jax.inputs.schema import Schema

COMMON_POSITIVES = 0.75  # Past this share, the second of two named classes is seldom the one that was meant.
_LARGEST_COST = 1e30  # float32 holds a sum of these.


def _in_class_order(frame: Any, schema: Schema) -> Any:
    """A pandas index that names the classes is followed."""
    classes = (None, 2) if schema.multilabel else (schema.class_names, schema.num_classes)
    if not hasattr(frame, "iloc") or len(frame) != classes[1]:
        return frame
    return frame.iloc[keyed_order(frame.index, *classes, "rows of costs")]


def check_costs(costs: Any, schema: Schema) -> Any:
    """As float32: (classes, actions), or in a multi-label task (labels, 2, actions)."""
    if is_frame(costs):
        costs = _in_class_order(costs, schema)
    table, rows = (
        as_numbers(costs, "costs"),
        [(2,), (schema.num_classes, 2)] if schema.multilabel else [(schema.num_classes,)],
    )
    if table.shape[:-1] not in rows or table.shape[-1] < 2:
        wanted = (
            "no and one for yes (or such a table for each label)"
            if schema.multilabel
            else f"each of the {schema.num_classes} true classes"
        )
        raise InputError(
            f"costs have shape {table.shape}, but need a row for {wanted}, and a column for each of two or more actions"
        )
    if not is_traced(table) and not (np.abs(table.astype(np.float64)) <= _LARGEST_COST).all():
        raise InputError("costs must be finite; to rule an action out for a class, give it a large cost")
    table = table.astype("float32").clip(-_LARGEST_COST, _LARGEST_COST)  # Under `jit`, infinities were not refused.
    return table + np.zeros((schema.num_classes, 1, 1), np.float32) if schema.multilabel else table


def positive_class(positive: Any, schema: Schema) -> int:
    """The column of the class to flag, which is given as a label would be."""
    if schema.multilabel:
        if positive not in (None, 1):
            raise InputError("a multi-label calibrator flags each label, so it takes no positive")
        return 1
    if positive is None:
        if schema.num_classes > 2:
            raise InputError(f"there are {schema.num_classes} classes; say which to flag with positive= (--positive)")
        return 1
    try:
        return int(class_indices([positive], (1,), schema.num_classes, schema.class_names, None, "scores")[0])
    except InputError as error:
        classes = listing(schema.class_names) if schema.class_names else f"0 to {schema.num_classes - 1}"
        raise InputError(f"positive is {positive!r}, but the classes are {classes}") from error
