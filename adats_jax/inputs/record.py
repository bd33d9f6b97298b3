"""The record that joins experiments and users' files to the calibrators."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from adats_jax.inputs.schema import Schema

_PER_ROW = ("logits", "labels", "features", "groups", "weights", "segments", "sampling_weights")


@dataclasses.dataclass(frozen=True)
class ClassifierOutputs:
    """Checked rows, on the host. Rows of one group are not independent. A row that has no label has -1.

    In a multi-label task each label is a choice between two classes, no and yes: `logits` is then shaped
    (rows, labels, 2) and `labels` (rows, labels), with -1 in a cell that is not known.
    Whatever works along the last axis serves both kinds of task.
    """

    logits: Float[np.ndarray, "rows *labels classes"]
    labels: Int[np.ndarray, "rows *labels"]
    features: Float[np.ndarray, "rows width"] | None = None
    class_names: tuple[str, ...] | None = None
    groups: Int[np.ndarray, " rows"] | None = None
    weights: Float[np.ndarray, " rows"] | None = None
    segments: Int[np.ndarray, " rows"] | None = None  # Indices of `segment_names`.
    segment_names: tuple[Any, ...] = ()
    positive: int = 1  # The column of the positive class in a binary task.
    lacks_positive: bool = False  # Then `positive` serves only where either class would do.
    # If these are a sample of a file's rows, how many of those each stands for. It is part of `weights` already.
    sampling_weights: Float[np.ndarray, " rows"] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        return self.logits.shape[1]

    @property
    def multilabel(self) -> bool:
        return self.logits.ndim == 3

    @property
    def positive_label(self) -> int | str:
        return self.positive if self.class_names is None else self.class_names[self.positive]

    @property
    def feature_width(self) -> int | None:
        return None if self.features is None else self.features.shape[1]

    @property
    def row_weights(self) -> Float[np.ndarray, " rows"]:
        return np.ones(len(self), np.float32) if self.weights is None else self.weights

    @property
    def rows_before_sampling(self) -> int:
        return len(self) if self.sampling_weights is None else round(self.sampling_weights.sum())

    def as_cells(self) -> "ClassifierOutputs":
        """A multi-label task as one binary task, with a row for each known cell. Features are dropped."""
        labels_per_row = self.labels[0].size
        groups = None if self.groups is None else self.groups.repeat(labels_per_row)
        weights = None if self.weights is None else self.weights.repeat(labels_per_row)
        logits = self.logits.reshape(-1, self.logits.shape[-1])
        cells = ClassifierOutputs(logits, self.labels.ravel(), groups=groups, weights=weights)
        return cells if cells.labels.min() >= 0 else cells.take(cells.labels >= 0)

    def with_unknown_cells_masked(self) -> "ClassifierOutputs":
        """For fitting: label each unknown cell no, with a logit of -inf for yes.

        The cell then has no loss and no gradient under any model.
        """
        if not self.multilabel:
            return self
        is_unknown = self.labels < 0
        if not is_unknown.any():
            return self
        logits = np.where(is_unknown[..., None], np.array([0, -np.inf], np.float32), self.logits)
        return dataclasses.replace(self, logits=logits, labels=self.labels.clip(0))

    @property
    def known_labels(self) -> Int[np.ndarray, "rows *labels"]:
        """The labels with -1 in each masked cell, for counting. This undoes `with_unknown_cells_masked`."""
        return np.where(self.logits[..., 1] == -np.inf, -1, self.labels) if self.multilabel else self.labels

    def take(self, rows: Any) -> "ClassifierOutputs":
        arrays = {name: getattr(self, name) for name in _PER_ROW}
        present = {name: array for name, array in arrays.items() if array is not None}
        return dataclasses.replace(self, **{name: array[rows] for name, array in present.items()})


@dataclasses.dataclass(frozen=True)
class CalibrationSet:
    """Rows to fit on, any augmented sets of them, row for row, and the form that they came in."""

    clean: ClassifierOutputs
    augmented: tuple[ClassifierOutputs, ...]
    schema: Schema
    ignored_columns: tuple[int, ...] = ()  # Features that only say when or where in the file a row came.
    sort_columns: tuple[int, ...] = ()  # Other numeric features that the rows came sorted by.

    @classmethod
    def of(cls, clean: ClassifierOutputs, *augmented: ClassifierOutputs) -> "CalibrationSet":
        """For rows that came as plain arrays of logits."""
        positive = clean.positive if clean.num_classes == 2 and not clean.multilabel else None
        schema = Schema(clean.num_classes, clean.feature_width, clean.class_names, positive=positive)
        return cls(clean, augmented, schema)

    def take(self, rows: Any) -> "CalibrationSet":
        return self.map(lambda outputs: outputs.take(rows))

    def map(self, change: Callable[[ClassifierOutputs], ClassifierOutputs]) -> "CalibrationSet":
        return dataclasses.replace(self, clean=change(self.clean), augmented=tuple(map(change, self.augmented)))

    def without_augmented(self) -> "CalibrationSet":
        return dataclasses.replace(self, augmented=())
