"""The part of a calibrator that a tracker keeps up to date. Its shapes never change, so it is compiled once."""

import dataclasses
import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from adats_jax.calibrators.flags import Flags
from adats_jax.calibrators.thresholds import Thresholds
from adats_jax.monitoring.mixture import Mixture
from adats_jax.runtime.records import AnyArray, weights_record

_Table = TypeVar("_Table", Thresholds, Flags)


@weights_record
class Tracked:
    """A column of its tables is all 0 until labels have given it a ground."""

    mixture: Mixture
    thresholds: Thresholds
    coverage: Float[AnyArray, ""]  # The targets that feedback holds.
    recall: Float[AnyArray, ""] | None = None
    flags: Flags | None = None


@functools.partial(jax.jit, static_argnames="column")
def in_force(fitted: _Table, tracked: _Table, column: str) -> _Table:
    """The tracker's table if it has this column yet, and otherwise the fit's. The choice may be traced."""

    def choose(name: str) -> Array:
        both = getattr(tracked, name), getattr(fitted, name)
        length = max(one.shape[-1] for one in both)
        # A repeated entry changes no look-up.
        own, other = (one[..., jnp.arange(length).clip(max=one.shape[-1] - 1)] for one in both)
        return jnp.where(getattr(tracked, column).any(), own, other)

    names = [field.name for field in dataclasses.fields(tracked) if getattr(tracked, field.name) is not None]
    return type(tracked)(**{name: choose(name) for name in names})
