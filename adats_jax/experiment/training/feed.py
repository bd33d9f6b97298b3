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
    """The row indices of a step's batch. Each epoch leaves out a different few rows, which do not fill a batch."""
    epoch, position = divmod(step, rows // batch_size)
    return _epoch_order(rows, seed, epoch)[position * batch_size : (position + 1) * batch_size]


def dispatches(steps: range, size: int) -> Iterator[range]:
    """Group the steps into runs, each of which is sent to the devices in one call.

    A run has `size` steps and starts at a multiple of `size`, or is a single step. So only two programs are compiled.
    """
    step = steps.start
    while step < steps.stop:
        length = size if step % size == 0 and step + size <= steps.stop else 1
        yield range(step, step + length)
        step += length


def training_batches(
    images: ImageSet, batch_size: int, seed: int, runs: Iterable[range], mesh: Mesh, resident_bytes: int
) -> Iterator[Batches]:
    """The batches of each run of steps, on the devices.

    A set of up to `resident_bytes` is kept on every device as uint8, and only indices are sent. A larger one streams.
    """
    resident = None
    if images.nbytes <= resident_bytes:
        flat_images = images.images(slice(None)).reshape(len(images), -1)
        resident = cluster.replicate((flat_images, images.labels), mesh)

    def batches(steps: range) -> Batches:
        rows = np.stack([step_rows(len(images), batch_size, seed, step) for step in steps])
        if resident is not None:
            all_images, all_labels = resident
            return Batches(all_images, all_labels, indices=cluster.shard_rows(np.asarray, rows, mesh))
        return Batches(
            images=cluster.shard_rows(images.images, rows, mesh),
            labels=cluster.shard_rows(images.labels.take, rows, mesh),
        )

    return prefetched(batches, runs)
