"""A bounded sample of a labelled table, drawn in one pass as it is read. It keeps the rows' order, and rare classes.

Each row gets a random key, and stays while that is under the chance of its class. The chances only fall as more rows
are read, so the order of the file makes no difference to a row's chance.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.files.table_source import join_pieces
from adats_jax.inputs.arrays import is_text_array
from adats_jax.inputs.columns import Columns
from adats_jax.inputs.labels import read_labels
from adats_jax.inputs.per_row import given_weights
from adats_jax.inputs.rows import arrange
from adats_jax.inputs.schema import Schema
from adats_jax.limits import MAX_COLUMNS, RARE_PART
from adats_jax.names import as_text
from adats_jax.runtime.progress import with_progress

_MOST_ROWS = 2**20  # They place one temperature within a few parts in a thousand.
_FEWEST_ROWS = 2**17  # Twice the sample that a fit goes on to draw.
_MOST_VALUES = 2**24  # Between those two, this bounds the memory of a wide table.
_SLACK = 1.5  # Times the size, which may be held before pruning. Rare classes add at most a quarter.
_LEFT_OUT = -1  # The class of a row that is ignored, or has no weight.


@contextlib.contextmanager
def numbering_rows(numbers: Sequence[int] | np.ndarray | None) -> Iterator[None]:
    """Make an error about some of a file's rows count them as the file does. They have these `numbers` there."""
    try:
        yield
    except InputError as error:
        if numbers is not None:
            error.args = (re.sub(r"\brow (\d+)", lambda row: f"row {numbers[int(row[1])]}", str(error), count=1),)
        raise


def _chances(counts: np.ndarray, size: int) -> np.ndarray:
    """The chance of a row of each class. All have the same, but that a rare class gets more, until it is not rare."""
    least_rows = RARE_PART * size / max(1, int(np.count_nonzero(counts)))
    chances = np.maximum(size / max(1, counts.sum()), least_rows / counts.clip(1))
    return chances.clip(max=1)


def _take(piece: Arrays, rows: np.ndarray) -> Arrays:
    taken: Arrays = {}
    for role, values in piece.items():
        if isinstance(values, Columns):
            text = {index: column[rows] for index, column in values.text.items()}
            taken[role] = Columns(values.names, values.numbers[rows], text)
        else:
            taken[role] = values[rows]
    return taken


def _check_values(piece: Arrays, counted: np.ndarray, multilabel: bool) -> None:
    """A bad row is an error whether or not it is drawn."""
    features = piece.get("features")
    names = None
    if isinstance(features, Columns):
        names = features.names
        features = features.numbers
    rows = arrange(piece.get("logits"), piece.get("probabilities"), features, multilabel=multilabel)
    rows = dataclasses.replace(rows, feature_names=names)
    part = slice(None) if counted.all() else np.flatnonzero(counted)
    check_scores = rows.probabilities if rows.are_probabilities else rows.logits
    check_scores(part)
    rows.checked_features(part)


class _Sampler:
    def __init__(self, size: int, multilabel: bool, ignore_label: Any, seed: int) -> None:
        self._size = size
        self._multilabel = multilabel
        self._ignore_label = ignore_label
        self._rng = np.random.default_rng(seed)
        # Which class a label names is settled later, so each new text just gets the next code.
        self._codes = collections.defaultdict(itertools.count().__next__, {as_text(ignore_label): _LEFT_OUT})
        self._counts = np.zeros(1, np.int64)
        self._pieces: list[Arrays] = []
        self._rows_read = 0

    def _classes(self, labels: np.ndarray) -> np.ndarray:
        if is_text_array(labels):
            classes = np.fromiter(map(self._codes.__getitem__, labels.tolist()), np.int32, len(labels))
            if len(self._codes) > MAX_COLUMNS:
                raise InputError(f"there are over {MAX_COLUMNS:,} different labels; is that the right column?")
            return classes
        schema = Schema(labels.shape[1], multilabel=self._multilabel)
        indices, _ = read_labels(labels, (len(labels),), schema, self._ignore_label, "the scores")
        if self._multilabel:  # Such rows have no one class, so they all have the same chance.
            return np.where((indices >= 0).any(axis=1), 0, _LEFT_OUT)
        return indices

    def _survivors(self, piece: Arrays, chances: np.ndarray) -> Arrays:
        is_kept = (piece["classes"] != _LEFT_OUT) & (piece["keys"] < chances[piece["classes"]])
        return _take(piece, is_kept)

    def _prune(self, chances: np.ndarray) -> None:
        for index, piece in enumerate(self._pieces):  # In place, so that the sample is never held twice.
            self._pieces[index] = self._survivors(piece, chances)

    def add(self, piece: Arrays) -> None:
        count = len(piece["labels"])
        numbers = self._rows_read + np.arange(count)
        self._rows_read += count
        with numbering_rows(numbers):
            classes = self._classes(piece["labels"])
            if (weights := given_weights(piece.get("sample_weight"), (count,))) is not None:
                classes[weights == 0] = _LEFT_OUT
            _check_values(piece, classes != _LEFT_OUT, self._multilabel)

        counts = np.bincount(classes[classes != _LEFT_OUT], minlength=len(self._counts))
        counts[: len(self._counts)] += self._counts
        self._counts = counts
        chances = _chances(self._counts, self._size)
        piece = piece | {"classes": classes, "keys": self._rng.random(count), "row_numbers": numbers}
        self._pieces.append(self._survivors(piece, chances))
        if sum(len(one["keys"]) for one in self._pieces) > _SLACK * self._size:
            self._prune(chances)

    def sample(self, roles: Sequence[str]) -> Arrays:
        if not self._counts.any():
            raise InputError(f"every label is the ignored label, {self._ignore_label!r}, or has no weight")
        chances = _chances(self._counts, self._size)
        self._prune(chances)
        arrays = join_pieces(self._pieces, [*roles, "classes", "row_numbers"])
        return arrays | {"sampling_weights": 1 / chances[arrays.pop("classes")]}


def read_sample(file: OutputsFile, roles: Sequence[str], ignore_label: Any, seed: int) -> Arrays:
    """As `file.read`, but of a large table only a sample.

    That also has `row_numbers`, which count the file's rows, and `sampling_weights`: how many each row stands for.
    """
    in_file = with_progress(file.pieces(roles), f"Reading {file.name}")
    pieces = ({role: piece[role] for role in roles} for piece in in_file)
    first: list[Arrays] = []
    for piece in pieces:
        first.append(piece)
        width = sum(math.prod(values.shape[1:]) for values in piece.values())
        size = int(np.clip(_MOST_VALUES // width, _FEWEST_ROWS, _MOST_ROWS))
        if sum(len(one["labels"]) for one in first) > size:
            break
    else:
        return join_pieces(first, roles)

    sampler = _Sampler(size, file.multilabel, ignore_label, seed)
    while first:
        sampler.add(first.pop(0))
    for piece in pieces:
        sampler.add(piece)
    return sampler.sample(roles)
