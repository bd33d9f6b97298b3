"""Batches for the devices. Which rows a step gets follows from the seed and the step alone."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from jax.sharding import Mesh

from adats_jax.experiment.datasets.images import ImageSet
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.step import Batch

_PREFETCH = 4
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@functools.lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(rows).astype(np.int32)


def step_rows(rows: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """An epoch leaves out the few rows that do not fill a batch; the next leaves out others."""
    epoch, position = divmod(step, rows // batch_size)
    return _epoch_order(rows, seed, epoch)[position * batch_size : (position + 1) * batch_size]


def prefetched(make: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, running a few items ahead on another thread."""
    with ThreadPoolExecutor(1) as pool:
        ahead: collections.deque[Future[_Result]] = collections.deque()
        for item in items:
            ahead.append(pool.submit(make, item))
            if len(ahead) > _PREFETCH:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def training_batches(
    images: ImageSet, batch_size: int, seed: int, steps: range, mesh: Mesh, resident_bytes: int
) -> Iterator[Batch]:
    """A small set lives on every device as uint8 and only indices are sent. A large one streams."""
    resident = None
    if images.nbytes <= resident_bytes:
        resident = cluster.replicate((images.images(slice(None)), images.labels), mesh)

    def batch(step: int) -> Batch:
        rows = step_rows(len(images), batch_size, seed, step)
        if resident is not None:
            return Batch(resident[0], resident[1], cluster.shard_rows(np.asarray, rows, mesh))
        return Batch(cluster.shard_rows(images.images, rows, mesh), cluster.shard_rows(images.labels.take, rows, mesh))

    return prefetched(batch, steps)
