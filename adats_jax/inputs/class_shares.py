"""The `class_shares` that a user gives, as one share for each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_numbers
from adats_jax.inputs.classes import keyed_order
from adats_jax.inputs.groups import relative_weights
from adats_jax.inputs.schema import Schema

_SUM_TOLERANCE = 0.02  # Room for shares that were rounded to whole percents.
ABSENT_SHARE = 1e-9  # Stands for a share of 0, whose logarithm would be infinite.


def check_class_shares(class_shares: Any, same: np.ndarray, class_names: tuple[str, ...] | None) -> np.ndarray | None:
    """None if they are unknown. `same` are the shares that the word "same" stands for."""
    if class_shares is None or isinstance(class_shares, str):
        if class_shares not in (None, "same"):
            raise InputError(f"class_shares must be None, 'same' or one share for each class, not {class_shares!r}")
        return None if class_shares is None else same
    names = class_names or tuple(map(str, range(len(same))))
    if isinstance(class_shares, Mapping) or hasattr(class_shares, "iloc"):  # As from value_counts(), in any order.
        order = keyed_order(class_shares.keys(), class_names, len(names), "classes of class_shares")
        class_shares = np.array([share for _, share in class_shares.items()])[order]
    shares = as_numbers(class_shares, "class_shares").astype(np.float64)
    if shares.shape != (len(names),) or not (shares.min() >= 0 and abs(shares.sum() - 1) < _SUM_TOLERANCE):
        raise InputError(f"class_shares must be {len(names)} shares of 0 or more, one for each class, that sum to 1")
    return np.maximum(shares / shares.sum(), ABSENT_SHARE)


def restoring_shares(
    labels: np.ndarray, weights: np.ndarray | None, class_shares: Any, schema: Schema
) -> np.ndarray | None:
    """Row weights under which the classes have the shares of deployment. A row labelled -1 gets none."""
    if class_shares is None or (isinstance(class_shares, str) and class_shares == "same"):
        return weights
    if schema.multilabel:
        raise InputError("class_shares are for one label a row; in a multi-label task, give sample_weight")
    weights = (labels >= 0) * (1.0 if weights is None else weights)
    totals = np.bincount(labels.clip(0), weights, schema.num_classes)
    shares = check_class_shares(class_shares, totals, schema.class_names)
    assert shares is not None
    shares[shares <= ABSENT_SHARE] = 0
    for absent in np.flatnonzero((shares > 0) & (totals == 0)):
        name = absent if schema.class_names is None else repr(schema.class_names[absent])
        raise InputError(f"class_shares gives class {name} a share of {shares[absent]:.3g}, but it has no rows")
    return relative_weights(weights * (shares / np.maximum(totals, 1e-30))[labels])
