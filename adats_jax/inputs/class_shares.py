"""The `class_shares` that a user gives, as one share for each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import as_numbers
from adats_jax.inputs.names import as_text, mismatch, positions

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
        found, values = zip(*((as_text(name), share) for name, share in class_shares.items()), strict=True)
        order = positions(found, names) or positions(found, list(map(str, range(len(names)))))
        if order is None or len(found) != len(names):
            raise mismatch("classes of class_shares", found, names)
        class_shares = np.array(values)[order]
    shares = as_numbers(class_shares, "class_shares").astype(np.float64)
    if shares.shape != (len(names),) or not (shares.min() >= 0 and abs(shares.sum() - 1) < _SUM_TOLERANCE):
        raise InputError(f"class_shares must be {len(names)} shares of 0 or more, one for each class, that sum to 1")
    return np.maximum(shares / shares.sum(), ABSENT_SHARE)
