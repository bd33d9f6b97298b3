"""Batches for the devices. Which rows a step gets follows from the seed and the step alone."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
from jax.sharding import Mesh

from adats_jax.experiment.datasets.images import ImageSet
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.step import Batches
from adats_jax.runtime.prefetch import prefetched


@functools.lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(rows).astype(np.int32)


def step_rows(rows: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """An epoch leaves out the few rows that do not fill a batch; the next leaves out others."""
    epoch, position = divmod(step, rows // batch_size)
    return _epoch_order(rows, seed, epoch)[position * batch_size : (position + 1) * batch_size]


def dispatches(steps: range, size: int) -> Iterator[range]:
    """Runs of `size` steps that start at a multiple of it, and single steps around them: two programs in all."""
    step = steps.start
    while step < steps.stop:
        length = size if step % size == 0 and step + size <= steps.stop else 1
        yield range(step, step + length)
        step += length


def training_batches(
    images: ImageSet, batch_size: int, seed: int, runs: Iterable[range], mesh: Mesh, resident_bytes: int
) -> Iterator[Batches]:
    """A small set lives on every device as uint8 and only indices are sent. A large one streams."""
    resident = None
    if images.nbytes <= resident_bytes:
        resident = cluster.replicate((images.images(slice(None)).reshape(len(images), -1), images.labels), mesh)

    def batches(steps: range) -> Batches:
        rows = np.stack([step_rows(len(images), batch_size, seed, step) for step in steps])
        if resident is not None:
            return Batches(resident[0], resident[1], cluster.shard_rows(np.asarray, rows, mesh))
        return Batches(*(cluster.shard_rows(read, rows, mesh) for read in (images.images, images.labels.take)))

    return prefetched(batches, runs)
