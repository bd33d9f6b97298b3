"""What a user gives for each class: its share of the rows, and its costs."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import Values, as_numbers, is_traced
from adats_jax.inputs.columns import is_frame
from adats_jax.inputs.meaning.classes import keyed_order
from adats_jax.inputs.per_row import relative_weights
from adats_jax.inputs.schema import Schema
from adats_jax.limits import ABSENT_SHARE, SUM_TOLERANCE

Costs = Values | Mapping[Any, Values]
_LARGEST_COST = 1e30  # float32 holds a sum of these.


def check_class_shares(class_shares: Any, same: np.ndarray, class_names: tuple[str, ...] | None) -> np.ndarray | None:
    """Each class's share of the rows, or None if unknown. The word "same" selects the shares in `same`."""
    if class_shares is None or isinstance(class_shares, str):
        if class_shares not in (None, "same"):
            raise InputError(f"class_shares must be None, 'same' or one share for each class, not {class_shares!r}")
        return None if class_shares is None else same
    names = class_names or tuple(map(str, range(len(same))))
    if isinstance(class_shares, Mapping) or hasattr(class_shares, "iloc"):  # As from value_counts(), in any order.
        order = keyed_order(class_shares.keys(), class_names, len(names), "classes of class_shares")
        class_shares = np.array([share for _, share in class_shares.items()])[order]
    shares = as_numbers(class_shares, "class_shares").astype(np.float64)
    if shares.shape != (len(names),) or not (shares.min() >= 0 and abs(shares.sum() - 1) < SUM_TOLERANCE):
        raise InputError(f"class_shares must be {len(names)} shares of 0 or more, one for each class, that sum to 1")
    return np.maximum(shares / shares.sum(), ABSENT_SHARE)


def restoring_shares(
    labels: np.ndarray, weights: np.ndarray | None, counts: np.ndarray | None, class_shares: Any, schema: Schema
) -> np.ndarray | None:
    """Row weights under which the classes have the shares of deployment. A row labelled -1 gets none."""
    if class_shares is None or (isinstance(class_shares, str) and class_shares == "same"):
        return weights
    if schema.multilabel:
        raise InputError("class_shares are for one label a row; in a multi-label task, give sample_weight")
    weights = (labels >= 0) * (1.0 if weights is None else weights)
    totals = np.bincount(labels.clip(0), weights if counts is None else weights * counts, schema.num_classes)
    shares = check_class_shares(class_shares, totals, schema.class_names)
    assert shares is not None
    shares[shares <= ABSENT_SHARE] = 0
    absent_classes = np.flatnonzero((shares > 0) & (totals == 0))
    if len(absent_classes):
        absent = absent_classes[0]
        name = absent if schema.class_names is None else repr(schema.class_names[absent])
        raise InputError(f"class_shares gives class {name} a share of {shares[absent]:.3g}, but it has no rows")
    return relative_weights(weights * (shares / np.maximum(totals, 1e-30))[labels])


def _in_class_order(frame: Any, schema: Schema) -> Any:
    """Sort the rows of a pandas table of costs into class order, by the class names in its index."""
    names = None if schema.multilabel else schema.class_names
    num_classes = 2 if schema.multilabel else schema.num_classes
    if not hasattr(frame, "iloc") or len(frame) != num_classes:
        return frame
    return frame.iloc[keyed_order(frame.index, names, num_classes, "rows of costs")]


def _from_mapping(costs: Mapping[Any, Any], schema: Schema) -> Any:
    """The keys name the classes. In a multi-label task they are no and yes, or the labels if each has a table."""
    if any(isinstance(row, Mapping) for row in costs.values()):
        raise InputError("each class's costs must be a list, with one for each action in order; actions have no names")
    rows = [as_numbers(row, "costs") for row in costs.values()]
    if len({row.shape for row in rows}) > 1:
        raise InputError("every class needs a cost for each action, but the rows of costs differ in length")
    is_no_and_yes = schema.multilabel and all(row.ndim == 1 for row in rows)
    names = None if is_no_and_yes else schema.class_names
    num_classes = 2 if is_no_and_yes else schema.num_classes
    ordered = [rows[place] for place in keyed_order(costs, names, num_classes, "rows of costs")]
    return (jnp if is_traced(*rows) else np).stack(ordered)


def check_costs(costs: Any, schema: Schema) -> Any:
    """The table of costs as float32, shaped (classes, actions), or in a multi-label task (labels, 2, actions)."""
    if is_frame(costs):
        costs = _in_class_order(costs, schema)
    elif isinstance(costs, Mapping):
        costs = _from_mapping(costs, schema)
    table = as_numbers(costs, "costs")
    rows = [(2,), (schema.num_classes, 2)] if schema.multilabel else [(schema.num_classes,)]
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
