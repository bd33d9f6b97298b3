"""Weighted sums that stay accurate in float32, whose running totals stop growing at 2**24."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real, Shaped

Probabilities = Float[Array, "rows classes"]
Labels = Int[Array, " rows"]
PerRow = Float[Array, " rows"]
Flags = Bool[Array, " rows"]
Weights = Real[Array, " rows"]
Scalar = Float[Array, ""]

_BLOCK = 4096  # The square root of 2**24, so that neither a block's sum nor the sum over blocks is long.
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def on_any_mesh(metric: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let the compiler shard a metric. On a mesh with explicit axes, JAX refuses to sort or bin sharded rows."""

    @functools.wraps(metric)
    def sharded(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        leaves, tree = jax.tree.flatten((arguments, options))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        meshes = [jax.typeof(array).sharding.mesh for array in arrays.values()]
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return metric(*arguments, **options)

        def call(arrays: dict[int, Any]) -> _Result:
            positional, named = jax.tree.unflatten(tree, (arrays.get(place, leaf) for place, leaf in enumerate(leaves)))
            return metric(*positional, **named)

        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(call, out_sharding=jax.sharding.PartitionSpec())(arrays)

    return sharded


def at_least_float32(values: Array) -> Array:
    values = jnp.asarray(values)
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def row_weights(labels: Labels, mask: Flags | None, weights: Weights | None) -> Weights:
    """Each row's weight, which is 0 for padding. Unweighted rows get the integer 1, so that counts are exact."""
    weights = jnp.ones(len(labels), jnp.int32) if weights is None else at_least_float32(weights)
    return weights if mask is None else jnp.where(jnp.asarray(mask, bool), weights, 0)


def ratio(numerator: Array, denominator: Array) -> Array:
    """numerator / denominator, where 0 / 0 is 0."""
    return numerator / jnp.where(denominator > 0, denominator, 1)


def weighted(values: Shaped[Array, " rows"], weights: Weights) -> Array:
    """values * weights. A row of no weight gives 0, even if its value is NaN."""
    return jnp.where(weights > 0, values, jnp.zeros_like(values)) * weights


def running_total(values: Shaped[Array, " rows"]) -> Array:
    """The sums of the first 0, 1, 2, ... values, so there is one more of them than there are rows."""
    return jnp.pad(jnp.cumsum(values), (1, 0))


def _in_blocks(values: Shaped[Array, " rows"]) -> Shaped[Array, "blocks block"]:
    block = min(_BLOCK, len(values))
    return jnp.pad(values, (0, -len(values) % block)).reshape(-1, block)


def weighted_mean(values: Shaped[Array, " rows"], weights: Weights) -> Scalar:
    # Dividing between the two sums keeps the compiler from merging them into one.
    return ratio(_in_blocks(weighted(values, weights)).sum(axis=1), weights.sum()).sum()


def _spread_over_bins(values: Array, index: Array, bins: int) -> Array:
    """The values with a last axis for the bins, which is 0 outside a row's own bin. The compiler never stores it."""
    return jnp.where(index[..., None] == jnp.arange(bins), values[..., None], 0)


def bin_sums(values: Shaped[Array, " rows"], index: Labels, bins: int) -> Shaped[Array, " bins"]:
    """The sum of the values in each bin.

    A TPU may run a scatter as a loop over rows, so there each row is compared with every bin instead.
    """

    def by_comparing(values: Array, index: Array) -> Array:
        return _spread_over_bins(values, index, bins).sum(axis=-2, dtype=values.dtype)

    by_scatter = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=bins))
    blocks = _in_blocks(values), _in_blocks(index)
    return jax.lax.platform_dependent(*blocks, tpu=by_comparing, default=by_scatter).sum(axis=0)


def bin_maxima(values: PerRow, index: Labels, bins: int) -> Float[Array, " bins"]:
    """The largest value in each bin, or 0 in an empty one. The values must not be negative."""
    return jax.lax.platform_dependent(
        values,
        index,
        tpu=lambda values, index: _spread_over_bins(values, index, bins).max(axis=0),
        default=lambda values, index: jnp.maximum(jax.ops.segment_max(values, index, bins), 0),
    )
