"""The record that joins experiments and users' files to the calibrators."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float, Int


@dataclasses.dataclass(frozen=True)
class ClassifierOutputs:
    """Checked rows, on the host. A logit of -inf marks a class that the row cannot be."""

    logits: Float[np.ndarray, "rows classes"]
    labels: Int[np.ndarray, " rows"]
    features: Float[np.ndarray, "rows width"] | None = None
    class_names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        return self.logits.shape[1]

    @property
    def feature_width(self) -> int | None:
        return None if self.features is None else self.features.shape[1]

    def take(self, rows: Any) -> "ClassifierOutputs":
        features = None if self.features is None else self.features[rows]
        return ClassifierOutputs(self.logits[rows], self.labels[rows], features, self.class_names)


@dataclasses.dataclass(frozen=True)
class CalibrationSet:
    """Rows to fit on, and any perturbed copies of them, row for row."""

    clean: ClassifierOutputs
    copies: tuple[ClassifierOutputs, ...] = ()

    def take(self, rows: Any) -> "CalibrationSet":
        return CalibrationSet(self.clean.take(rows), tuple(copy.take(rows) for copy in self.copies))
