"""How rows are padded, chunked and spread over devices.

The library uses the devices of its own process, so no call waits for another host.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adats_jax.runtime.forking import refuse_if_forked
from adats_jax.runtime.progress import with_progress

DATA_AXIS = "data"
SHARDED_FROM_ROWS = 8192  # Below this, moving rows costs more than the work on them.
_CHUNK_SIZES = (2, 8, 128, 1024)  # Not 1: products with a single row sum in another order, and round differently.
_MAX_CHUNK_VALUES = 2**23
_HOST_CHUNK_VALUES = 2**18  # Small enough for the cache.


def data_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.asarray(devices), (DATA_AXIS,))


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(DATA_AXIS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def local_mesh(rows: int) -> Mesh | None:
    """The mesh for a set of this many rows, or None when one device should do the work."""
    devices = jax.local_devices()
    return data_mesh(devices) if len(devices) > 1 and rows >= SHARDED_FROM_ROWS else None


def pad_rows(array: np.ndarray, length: int) -> np.ndarray:
    if len(array) == length:
        return array
    padded = np.zeros((length, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def row_slices(rows: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def chunk_slices(rows: int, width: int) -> Iterator[slice]:
    """Slices for work on the host, whose temporary arrays then stay small."""
    return row_slices(rows, max(1, _HOST_CHUNK_VALUES // max(1, width)))


def map_rows(function: Callable[..., Any], read: Callable[[slice], tuple], rows: int, width: int) -> Any:
    """Apply a jitted function to chunks of a few fixed sizes, and join its results on the host.

    `read` gives the arguments for a slice of rows. `width` is the number of values in a row.
    """
    refuse_if_forked()
    sizes = [size for size in _CHUNK_SIZES if size * width <= _MAX_CHUNK_VALUES] or [1]
    size = next((size for size in sizes if rows <= 2 * size), sizes[-1])
    if rows <= size:  # Nothing to join, which matters for one row.
        result = function(*jax.tree.map(functools.partial(pad_rows, length=size), read(slice(0, rows))))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:rows].copy(), result)
    mesh = local_mesh(rows)
    size *= 1 if mesh is None else mesh.size
    joined: Any = None

    def collect(part: slice, result: Any) -> None:
        nonlocal joined
        if joined is None:
            joined = jax.tree.map(lambda leaf: np.empty((rows, *leaf.shape[1:]), leaf.dtype), result)
        for whole, leaf in zip(jax.tree.leaves(joined), jax.tree.leaves(result), strict=True):
            whole[part] = np.asarray(leaf)[: part.stop - part.start]

    running = None
    for part in with_progress(list(row_slices(rows, size)), "Working through the rows"):
        chunk = jax.tree.map(functools.partial(pad_rows, length=size), read(part))
        started = part, function(*(chunk if mesh is None else jax.device_put(chunk, by_rows(mesh))))
        # Collecting one chunk late lets the host prepare rows while the device works.
        if running is not None:
            collect(*running)
        running = started
    assert running is not None
    collect(*running)
    return joined


def map_arrays(function: Callable[..., Any], arrays: tuple, rows: np.ndarray | None = None) -> Any:
    """`map_rows` over a pytree of arrays, or over some of their rows."""
    leaves = jax.tree.leaves(arrays)

    def chunk(part: slice) -> tuple:
        return jax.tree.map(lambda leaf: leaf[part if rows is None else rows[part]], arrays)

    width = sum(math.prod(leaf.shape[1:]) for leaf in leaves)
    return map_rows(function, chunk, len(leaves[0] if rows is None else rows), width)
