"""The record that joins experiments and users' files to the calibrators."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from adats_jax.inputs.schema import Schema

_PER_ROW = ("logits", "labels", "features", "groups", "weights")


@dataclasses.dataclass(frozen=True)
class ClassifierOutputs:
    """Checked rows, on the host. Rows of one group are not independent. A row that has no label has -1.

    In a multi-label task each label is a choice between two classes, no and yes: `logits` is then shaped
    (rows, labels, 2) and `labels` (rows, labels). Whatever works along the last axis serves both kinds of task.
    """

    logits: Float[np.ndarray, "rows *labels classes"]
    labels: Int[np.ndarray, "rows *labels"]
    features: Float[np.ndarray, "rows width"] | None = None
    class_names: tuple[str, ...] | None = None
    groups: Int[np.ndarray, " rows"] | None = None
    weights: Float[np.ndarray, " rows"] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        return self.logits.shape[1]

    @property
    def multilabel(self) -> bool:
        return self.logits.ndim == 3

    @property
    def feature_width(self) -> int | None:
        return None if self.features is None else self.features.shape[1]

    @property
    def row_weights(self) -> Float[np.ndarray, " rows"]:
        return np.ones(len(self), np.float32) if self.weights is None else self.weights

    def as_cells(self) -> "ClassifierOutputs":
        """A multi-label task as one binary task, with a row for each row and label. Features are dropped."""
        groups, weights = (
            None if one is None else one.repeat(self.labels[0].size) for one in (self.groups, self.weights)
        )
        logits = self.logits.reshape(-1, self.logits.shape[-1])
        return ClassifierOutputs(logits, self.labels.ravel(), groups=groups, weights=weights)

    def take(self, rows: Any) -> "ClassifierOutputs":
        present = {name: array for name in _PER_ROW if (array := getattr(self, name)) is not None}
        return dataclasses.replace(self, **{name: array[rows] for name, array in present.items()})


@dataclasses.dataclass(frozen=True)
class CalibrationSet:
    """Rows to fit on, any perturbed copies of them, row for row, and the form that they came in."""

    clean: ClassifierOutputs
    copies: tuple[ClassifierOutputs, ...]
    schema: Schema

    @classmethod
    def of(cls, clean: ClassifierOutputs, *copies: ClassifierOutputs) -> "CalibrationSet":
        """For rows that came as plain arrays of logits."""
        return cls(clean, copies, Schema(clean.num_classes, clean.feature_width, clean.class_names))

    def take(self, rows: Any) -> "CalibrationSet":
        return CalibrationSet(self.clean.take(rows), tuple(copy.take(rows) for copy in self.copies), self.schema)

    def without_copies(self) -> "CalibrationSet":
        return dataclasses.replace(self, copies=())
