"""The `costs` of `decide`."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import Values, as_numbers, is_traced
from adats_jax.inputs.classes import keyed_order
from adats_jax.inputs.columns import is_frame
from adats_jax.inputs.schema import Schema

Costs = Values | Mapping[Any, Values]
_LARGEST_COST = 1e30  # float32 holds a sum of these.


def _in_class_order(frame: Any, schema: Schema) -> Any:
    """A pandas index that names the classes is followed."""
    classes = (None, 2) if schema.multilabel else (schema.class_names, schema.num_classes)
    if not hasattr(frame, "iloc") or len(frame) != classes[1]:
        return frame
    return frame.iloc[keyed_order(frame.index, *classes, "rows of costs")]


def _from_mapping(costs: Mapping[Any, Any], schema: Schema) -> Any:
    """The keys name the classes. In a multi-label task they are no and yes, or the labels if each has a table."""
    if any(isinstance(row, Mapping) for row in costs.values()):
        raise InputError("each class's costs must be a list, with one for each action in order; actions have no names")
    rows = [as_numbers(row, "costs") for row in costs.values()]
    if len({row.shape for row in rows}) > 1:
        raise InputError("every class needs a cost for each action, but the rows of costs differ in length")
    is_no_and_yes = schema.multilabel and all(row.ndim == 1 for row in rows)
    classes = (None, 2) if is_no_and_yes else (schema.class_names, schema.num_classes)
    ordered = [rows[place] for place in keyed_order(costs, *classes, "rows of costs")]
    return (jnp if is_traced(*rows) else np).stack(ordered)


def check_costs(costs: Any, schema: Schema) -> Any:
    """As float32: (classes, actions), or in a multi-label task (labels, 2, actions)."""
    if is_frame(costs):
        costs = _in_class_order(costs, schema)
    elif isinstance(costs, Mapping):
        costs = _from_mapping(costs, schema)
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
