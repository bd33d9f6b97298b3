"""Per-row predictions of every method on a set, from which figures and intervals are made."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from adats_jax.calibrators.calibrator import Calibrator, predict_checked
from adats_jax.outputs.record import ClassifierOutputs

UNCALIBRATED = "none"


class Prediction(NamedTuple):
    probabilities: np.ndarray
    temperatures: np.ndarray


@dataclasses.dataclass(frozen=True)
class Evidence:
    name: str
    outputs: ClassifierOutputs
    predictions: dict[str, Prediction]

    def correct(self, method: str) -> np.ndarray:
        return self.predictions[method].probabilities.argmax(axis=1) == self.outputs.labels

    def confidence(self, method: str) -> np.ndarray:
        return self.predictions[method].probabilities.max(axis=1)

    def class_name(self, label: int) -> str:
        return f"class {label}" if self.outputs.class_names is None else self.outputs.class_names[label]


def predict_all(calibrators: Mapping[str, Calibrator], outputs: ClassifierOutputs) -> dict[str, Prediction]:
    predictions = {UNCALIBRATED: Prediction(softmax(outputs.logits, axis=1), np.ones(len(outputs), np.float32))}
    for label, calibrator in calibrators.items():
        predictions[label] = Prediction(*predict_checked(calibrator, outputs.logits, outputs.features))
    return predictions
