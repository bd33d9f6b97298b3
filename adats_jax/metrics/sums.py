"""Masked sums that stay accurate in float32, whose running totals stop growing at 2**24."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

Probabilities = Float[Array, "rows classes"]
Labels = Int[Array, " rows"]
PerRow = Float[Array, " rows"]
Flags = Bool[Array, " rows"]
Scalar = Float[Array, ""]

_BLOCK = 4096


def at_least_float32(values: Array) -> Array:
    values = jnp.asarray(values)
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def real_rows(values: Array, mask: Flags | None) -> Flags:
    return jnp.ones(len(values), bool) if mask is None else jnp.asarray(mask, bool)


def _in_blocks(values: Shaped[Array, " rows"]) -> Shaped[Array, "blocks block"]:
    block = min(_BLOCK, len(values))
    return jnp.pad(values, (0, -len(values) % block)).reshape(-1, block)


def masked_mean(values: Shaped[Array, " rows"], mask: Flags | None) -> Scalar:
    mask = real_rows(values, mask)
    block_sums = _in_blocks(jnp.where(mask, at_least_float32(values), 0)).sum(axis=1)
    # Dividing between the two sums also keeps the compiler from merging them into one.
    return (block_sums / jnp.maximum(mask.sum(), 1)).sum()


def bin_sums(values: Shaped[Array, " rows"], index: Labels, mask: Flags, bins: int) -> Shaped[Array, " bins"]:
    def block_sums(block: Array, block_index: Array) -> Array:
        return jax.ops.segment_sum(block, block_index, bins)

    return jax.vmap(block_sums)(_in_blocks(jnp.where(mask, values, 0)), _in_blocks(index)).sum(axis=0)
