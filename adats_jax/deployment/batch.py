"""A bounded random sample of the rows to monitor or adapt to, which may come a chunk at a time."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from adats_jax.deployment.reference import affordable_rows
from adats_jax.errors import InputError
from adats_jax.outputs.groups import check_groups, independent_groups
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.outputs.rows import Rows
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.sharding import chunk_slices

MIN_ROWS = 50
MAX_ROWS = 10_000  # More would add little: the reference has noise of its own.


class Batch(NamedTuple):
    sample: ClassifierOutputs  # Its labels are not used.
    labelled: ClassifierOutputs | None
    rows: int
    have_size: bool = True  # Whether the scores came as logits.

    @property
    def independent_rows(self) -> int:
        return int(independent_groups(self.sample).max()) + 1


class _Reservoir:
    """Keeps the rows with the lowest random keys."""

    def __init__(self, size: int) -> None:
        self._size, self._rng, self._cut = size, np.random.default_rng(0), 1.0
        self._pieces: list[list[Any]] = []

    def add(self, arrays: list[Any], wanted: np.ndarray | bool = True) -> None:
        keys = self._rng.random(len(arrays[0]))
        if (taken := (keys < self._cut) & wanted).any():
            self._pieces.append([None if array is None else array[taken] for array in (keys, *arrays)])
        if sum(len(piece[0]) for piece in self._pieces) > 2 * self._size:
            self._prune()

    def _prune(self) -> None:
        joined = [None if parts[0] is None else np.concatenate(parts) for parts in zip(*self._pieces, strict=True)]
        keys: Any = joined[0]
        if len(keys) > self._size:
            self._cut = np.partition(keys, self._size)[self._size]
        self._pieces = [[None if array is None else array[keys < self._cut] for array in joined]]

    def outputs(self) -> ClassifierOutputs | None:
        if not self._pieces:
            return None
        self._prune()
        _, logits, labels, features, groups = self._pieces[0]
        return ClassifierOutputs(logits, labels, features, groups=groups)


def sample_batch(chunks: Iterable[tuple[Rows, np.ndarray | None]], classes: int) -> Batch:
    """Each chunk comes with its class indices, -1 where unknown, or None. Every row is checked."""
    everything, labelled = (_Reservoir(affordable_rows(classes, MAX_ROWS)) for _ in range(2))
    count, have_size = 0, True
    for rows, labels in chunks:
        groups, have_size = check_groups(None, rows.leading), not rows.are_probabilities
        groups = count + (np.arange(len(rows)) if groups is None else groups.astype(np.int64))
        known = np.full(len(rows), -1) if labels is None else labels
        for part in with_progress(list(chunk_slices(len(rows), classes + (rows.feature_width or 0))), "Sampling"):
            arrays = [rows.logits(part), known[part], rows.checked_features(part), groups[part]]
            everything.add(arrays)
            if labels is not None:
                labelled.add(arrays, labels[part] >= 0)
        count += len(rows)
    sample = everything.outputs()
    if sample is None or count < MIN_ROWS:
        raise InputError(f"{count} rows are too few to say anything about drift; give at least {MIN_ROWS}")
    return Batch(sample, labelled.outputs(), count, have_size)
