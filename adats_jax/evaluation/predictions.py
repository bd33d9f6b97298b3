"""Per-row predictions of every method on a set, from which figures and intervals are made."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from adats_jax.calibrators import watching
from adats_jax.calibrators.best_temperature import as_cells
from adats_jax.calibrators.calibrator import Calibrator, contents_of
from adats_jax.calibrators.running import predict_checked
from adats_jax.deployment.decisions import as_sets
from adats_jax.errors import CalibrationWarning
from adats_jax.evaluation.confidence import Confidences
from adats_jax.outputs.groups import independent_groups
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.outputs.softmax import at_labels

UNCALIBRATED = "none"
COVERAGE = 0.95
_TARGETS = (0.9, 0.95, 0.99, 0.999)


class Prediction(NamedTuple):
    probabilities: np.ndarray  # Shaped like the logits of `ClassifierOutputs`.
    temperatures: np.ndarray


class Choices(NamedTuple):
    """What a method decides for each row."""

    threshold: np.ndarray  # It differs between the folds of a cross-validation.
    accepted: np.ndarray
    set_size: np.ndarray
    covered: np.ndarray


@dataclasses.dataclass(frozen=True)
class Evidence:
    name: str
    outputs: ClassifierOutputs
    predictions: dict[str, Prediction]
    choices: dict[str, Choices] = dataclasses.field(default_factory=dict)

    def correct(self, method: str) -> np.ndarray:
        return self.predictions[method].probabilities.argmax(axis=1) == self.outputs.labels

    def confidence(self, method: str) -> np.ndarray:
        return self.predictions[method].probabilities.max(axis=1)

    def top(self, method: str) -> Confidences:
        return Confidences(self.confidence(method), self.correct(method), self.outputs.row_weights)

    def class_name(self, label: int) -> str:
        return f"class {label}" if self.outputs.class_names is None else self.outputs.class_names[label]

    def as_rows(self) -> "Evidence":
        """With its independent groups filled in; and a multi-label set as one binary task, with a row for each cell."""
        groups = independent_groups(self.outputs)
        if not self.outputs.multilabel:
            return dataclasses.replace(self, outputs=dataclasses.replace(self.outputs, groups=groups))
        groups = np.repeat(groups, self.outputs.num_classes)
        cells = dataclasses.replace(as_cells(self.outputs), groups=groups, class_names=("no", "yes"))
        each = self.predictions.items()
        return Evidence(
            self.name, cells, {name: Prediction(one[0].reshape(-1, 2), one[1].ravel()) for name, one in each}
        )


def predict_one(calibrator: Calibrator, outputs: ClassifierOutputs) -> Prediction:
    probabilities, temperatures = predict_checked(contents_of(calibrator), contents_of(calibrator).model, outputs)
    return Prediction(
        np.stack([1 - probabilities, probabilities], -1) if outputs.multilabel else probabilities, temperatures
    )


def predict_all(calibrators: Mapping[str, Calibrator], outputs: ClassifierOutputs) -> dict[str, Prediction]:
    plain = Prediction(softmax(outputs.logits, axis=-1), np.ones(outputs.labels.shape, np.float32))
    return {UNCALIBRATED: plain} | {
        label: predict_one(calibrator, outputs) for label, calibrator in calibrators.items()
    }


def usual_target(outputs: ClassifierOutputs) -> float:
    """A round accuracy that halves the errors, or better."""
    errors = np.mean(outputs.logits.argmax(axis=-1) != outputs.labels)
    return next((value for value in _TARGETS if 1 - value < errors / 2), _TARGETS[-1])


def face_value_threshold(confidence: np.ndarray, target: float) -> float:
    """The lowest threshold whose kept rows would reach the target, if their confidences were true."""
    ordered = np.sort(confidence)[::-1].astype(np.float64)
    promised = np.cumsum(ordered) / np.arange(1, len(ordered) + 1)
    enough = np.flatnonzero((promised >= target) & np.append(ordered[1:] < ordered[:-1], True))
    return float(ordered[enough[-1]]) if len(enough) else np.inf


def _face_value_sets(probabilities: np.ndarray) -> np.ndarray:
    """The likeliest classes, until their probabilities add up to the coverage."""
    ordered = np.sort(probabilities, axis=1)[:, ::-1]
    last = (np.cumsum(ordered[:, :-1], axis=1) < COVERAGE).sum(axis=1)
    return probabilities >= at_labels(ordered, last)[:, None]


def choose_all(
    calibrators: Mapping[str, Calibrator],
    outputs: ClassifierOutputs,
    predictions: Mapping[str, Prediction],
    target: float,
) -> dict[str, Choices]:
    """Each calibrator's `accept` and `predict_set`. The uncalibrated classifier is taken at its word."""
    choices = {}
    for method, (probabilities, _) in () if outputs.multilabel else predictions.items():
        if method == UNCALIBRATED:
            threshold, sets = face_value_threshold(probabilities.max(axis=1), target), _face_value_sets(probabilities)
        else:
            contents = contents_of(calibrators[method])
            if contents.deciding_model.scaler is not contents.scaler:
                probabilities, _ = predict_checked(contents, contents.deciding_model, outputs)
            with warnings.catch_warnings(action="ignore", category=CalibrationWarning):  # The table shows the same.
                threshold = watching.confidence_threshold(contents, target)
                sets = np.asarray(as_sets(probabilities, watching.set_threshold(contents, COVERAGE, False)))
        accepted, covered = probabilities.max(axis=1) >= threshold, sets[np.arange(len(sets)), outputs.labels]
        choices[method] = Choices(np.full(len(sets), threshold), accepted, sets.sum(axis=1), covered)
    return choices


def observe(name: str, calibrators: Mapping[str, Calibrator], outputs: ClassifierOutputs, target: float) -> Evidence:
    predictions = predict_all(calibrators, outputs)
    return Evidence(name, outputs, predictions, choose_all(calibrators, outputs, predictions, target))
