"""Records of arrays, which JAX can trace and the `.adats` format can store."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

# A signature says `np.ndarray` for the host and `Array` for JAX. These two are for what really is either.
NumpyOrJax = jax.Array | np.ndarray  # The function keeps to the library of its input, through `namespace`.
Stored = jax.Array | np.ndarray  # A record's field: NumPy's during a fit, and JAX's once it is in a calibrator.
_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True)
def weights_record(cls: _Class) -> _Class:
    """Make a class a frozen dataclass whose fields are all parts of a pytree.

    Args:
        cls: a class whose annotated fields are arrays, dictionaries of arrays, other such records or None.

    Returns:
        The same class.

    Examples:
        >>> @weights_record
        ... class Line:
        ...     slope: float
        >>> jax.tree.leaves(Line(2.0))
        [2.0]
    """
    record: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    static = [field.name for field in dataclasses.fields(record) if field.metadata.get("static")]
    traced = [field.name for field in dataclasses.fields(record) if field.name not in static]

    def flatten(one: Any) -> tuple[list, tuple]:
        return [getattr(one, name) for name in traced], tuple(getattr(one, name) for name in static)

    def flatten_with_keys(one: Any) -> tuple[list, tuple]:
        children, fixed = flatten(one)
        return list(zip(map(jax.tree_util.GetAttrKey, traced), children, strict=True)), fixed

    def unflatten(fixed: tuple, children: Any) -> Any:
        return record(**dict(zip(static + traced, (*fixed, *children), strict=True)))

    # With `register_dataclass`, classes of like fields have equal trees, and `jit` may run one's program for another.
    jax.tree_util.register_pytree_with_keys(record, flatten_with_keys, unflatten, flatten)
    return record


def namespace(array: Any) -> Any:
    """`numpy` or `jax.numpy`, whichever the array belongs to."""
    return array.__array_namespace__()


def float32(value: Any) -> np.ndarray:
    return np.asarray(value, np.float32)


def float64(value: Any) -> np.ndarray:
    return np.asarray(value, np.float64)
