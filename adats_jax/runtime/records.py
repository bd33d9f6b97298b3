"""Records of arrays, which JAX can trace and the `.adats` format can store."""

import dataclasses
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

import jax
import numpy as np

# Fitting uses NumPy and prediction JAX, with the same functions. mypy cannot follow which of them a result is.
if TYPE_CHECKING:
    Numbers = Any
else:
    Numbers = jax.Array | np.ndarray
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
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[return-value]


def namespace(array: Any) -> Any:
    """`numpy` or `jax.numpy`, whichever the array belongs to."""
    return array.__array_namespace__()


def single(value: Any) -> Any:
    return np.asarray(value, np.float32)
