"""Every method's predictions and decisions on one labelled set. Scores, intervals and figures are made from them."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.methods import BASELINE_METHOD
from adats_jax.calibrators.serving.inference import make_predictor
from adats_jax.errors import CalibrationWarning
from adats_jax.evaluation.score_table import RowScores, score_rows
from adats_jax.inputs.dependence.independence import independent_units
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import DEFAULT_BINS
from adats_jax.numerics.softmax import at_labels, softmax
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import float64
from adats_jax.statistics.bias import Bias

UNCALIBRATED = "none"
COVERAGE = 0.95  # Of the sets that a comparison shows: the default of `predict_set`.
_ROUND_ACCURACIES = (0.9, 0.95, 0.99, 0.999)  # The targets that people ask for.


class Prediction(NamedTuple):
    probabilities: np.ndarray  # Shaped like the logits of `ClassifierOutputs`.
    temperatures: np.ndarray


class Decisions(NamedTuple):
    """What a method decides for each row."""

    threshold: np.ndarray  # The confidence that `accept` needs. It differs between the folds of a cross-validation.
    accepted: np.ndarray
    set_size: np.ndarray
    covered: np.ndarray  # Whether the row's prediction set holds its true class.
    set_size_per_class: np.ndarray  # These two are for the sets that `per_class=True` gives.
    covered_per_class: np.ndarray


@dataclasses.dataclass(frozen=True)
class SetPredictions:
    """Every method's predictions on one labelled set, in dictionaries by method. A multi-label set has no decisions."""

    name: str
    outputs: ClassifierOutputs
    predictions: dict[str, Prediction]
    decisions: dict[str, Decisions] = dataclasses.field(default_factory=dict)
    decided_by: dict[str, str] = dataclasses.field(default_factory=dict)  # Whose probabilities each decision is on.

    @functools.cached_property
    def row_scores(self) -> dict[str, RowScores]:
        outputs = self.outputs
        scores = {}
        for name, prediction in self.predictions.items():
            read = prediction.probabilities.__getitem__
            scores[name], _ = score_rows(read, outputs.labels, outputs.weights, DEFAULT_BINS, outputs.positive)
        return scores

    @functools.cached_property
    def units(self) -> np.ndarray:
        """The independent unit of each entry of `row_scores`."""
        labels = self.outputs.labels
        cells_in_a_row = labels[0].size
        return self.row_units.repeat(cells_in_a_row)[labels.ravel() >= 0]

    @functools.cached_property
    def row_units(self) -> np.ndarray:
        return independent_units(self.outputs)

    @functools.cached_property
    def biases(self) -> dict[str, Bias]:
        outputs = self.outputs
        return {
            name: Bias.of(
                prediction.probabilities, outputs.labels, outputs.row_weights, self.row_units, outputs.positive
            )
            for name, prediction in self.predictions.items()
        }

    @property
    def has_positive(self) -> bool:
        """Whether there are two classes, and one is positive. A multi-label set counts: each cell is a yes or a no."""
        return self.outputs.logits.shape[-1] == 2 and not self.outputs.lacks_positive

    def actions(self, method: str, costs: np.ndarray) -> np.ndarray:
        """Each row's action of least expected cost, as from `decide`. Not for a multi-label set."""
        return (self.predictions[method].probabilities @ costs).argmin(axis=1)

    def mean_cost(self, method: str, costs: np.ndarray) -> float:
        paid = float64(costs[self.outputs.labels, self.actions(method, costs)])
        return float(np.average(paid, weights=self.outputs.row_weights))

    def class_name(self, label: int) -> str:
        return f"class {label}" if self.outputs.class_names is None else self.outputs.class_names[label]

    def as_single_label(self) -> "SetPredictions":
        """For figures: a multi-label set as one binary task, with a row for each known cell."""
        if not self.outputs.multilabel:
            return self
        cells = dataclasses.replace(self.outputs.as_cells(), groups=self.units, class_names=("no", "yes"))
        known = self.outputs.labels >= 0
        predictions = {
            name: Prediction(prediction.probabilities[known], prediction.temperatures[known])
            for name, prediction in self.predictions.items()
        }
        return SetPredictions(self.name, cells, predictions)


def predict_one(calibrator: Calibrator, outputs: ClassifierOutputs) -> Prediction:
    answers = make_predictor(calibrator.state, "probabilities", "temperature").on_checked(outputs)
    probabilities = answers["probabilities"]
    if outputs.multilabel:
        probabilities = np.stack([1 - probabilities, probabilities], axis=-1)
    return Prediction(probabilities, answers["temperature"])


def predict_all(calibrators: Mapping[str, Calibrator], outputs: ClassifierOutputs) -> dict[str, Prediction]:
    plain = Prediction(map_rows(softmax, outputs.logits), np.ones(outputs.labels.shape, np.float32))
    return {UNCALIBRATED: plain} | {label: predict_one(one, outputs) for label, one in calibrators.items()}


def changing_methods(calibrators: Mapping[str, Calibrator], predicted: SetPredictions) -> set[str]:
    """The methods that may change a predicted class. A user's function cannot say, so it counts if it ever did."""

    def may_change(method: str, calibrator: Calibrator) -> bool:
        if not calibrator.state.scaler.is_own_function:
            return not calibrator.keeps_class
        classes = predicted.predictions[method].probabilities.argmax(axis=-1)
        return bool(calibrator.summary.changed or (classes != predicted.outputs.logits.argmax(axis=-1)).any())

    return {method for method, calibrator in calibrators.items() if may_change(method, calibrator)}


def default_target(outputs: ClassifierOutputs) -> float:
    """The default target for `accept`: the lowest round accuracy with under half the classifier's errors."""
    is_known = outputs.labels >= 0  # A multi-label task may have cells that are not.
    errors = np.mean(outputs.logits.argmax(axis=-1) != outputs.labels, where=is_known)
    return next((value for value in _ROUND_ACCURACIES if 1 - value < errors / 2), _ROUND_ACCURACIES[-1])


def face_value_threshold(confidence: np.ndarray, target: float) -> float:
    """The lowest threshold whose kept rows would reach the target, if their confidences were true."""
    ordered = np.sort(confidence)[::-1].astype(np.float64)
    promised = np.cumsum(ordered) / np.arange(1, len(ordered) + 1)
    is_last_of_its_tie = np.append(ordered[1:] < ordered[:-1], True)
    enough = np.flatnonzero((promised >= target) & is_last_of_its_tie)
    return float(ordered[enough[-1]]) if len(enough) else np.inf


def _face_value_sets(probabilities: np.ndarray) -> np.ndarray:
    """The likeliest classes, until their probabilities add up to the coverage."""
    ordered = np.sort(probabilities, axis=1)[:, ::-1]
    last = (np.cumsum(ordered[:, :-1], axis=1) < COVERAGE).sum(axis=1)
    return probabilities >= at_labels(ordered, last)[:, None]


def _summarised(
    labels: np.ndarray, threshold: float, accepted: np.ndarray, sets: np.ndarray, per_class: np.ndarray
) -> Decisions:
    return Decisions(
        threshold=np.full(len(sets), threshold),
        accepted=accepted,
        set_size=sets.sum(axis=1),
        covered=np.asarray(at_labels(sets, labels)),
        set_size_per_class=per_class.sum(axis=1),
        covered_per_class=np.asarray(at_labels(per_class, labels)),
    )


def at_face_value(predicted: SetPredictions, more: Mapping[str, Prediction], target: float) -> SetPredictions:
    """Add `more` predictions. They have no calibration rows, so their decisions just trust their probabilities."""
    decisions = dict(predicted.decisions)
    outputs = predicted.outputs
    if not outputs.multilabel:
        for name, prediction in more.items():
            confidence = prediction.probabilities.max(axis=1)
            threshold = face_value_threshold(confidence, target)
            sets = _face_value_sets(prediction.probabilities)
            decisions[name] = _summarised(outputs.labels, threshold, confidence >= threshold, sets, per_class=sets)
    decided_by = {name: predicted.decided_by.get(name, name) for name in decisions}
    return SetPredictions(predicted.name, outputs, {**predicted.predictions, **more}, decisions, decided_by)


def predict_with_decisions(
    calibrator: Calibrator, outputs: ClassifierOutputs, target: float
) -> tuple[dict[str, np.ndarray], float]:
    """Every answer but novelty, from one compiled program; and the threshold of `accept`."""
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):  # The table shows the same.
        predictor = make_predictor(calibrator.state, "probabilities", "temperature", coverage=COVERAGE, accuracy=target)
    return predictor.on_checked(outputs), np.asarray(predictor.model.accept_threshold).item()


def _sets_per_class(calibrator: Calibrator, outputs: ClassifierOutputs) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
        predictor = make_predictor(calibrator.state, coverage=COVERAGE, per_class=True)
    return predictor.on_checked(outputs)["prediction_set"]


def predict_and_decide(
    name: str, calibrators: Mapping[str, Calibrator], outputs: ClassifierOutputs, target: float
) -> SetPredictions:
    """Each calibrator's probabilities, `accept` and `predict_set`, beside the uncalibrated ones at face value."""
    if outputs.multilabel:
        return SetPredictions(name, outputs, predict_all(calibrators, outputs))
    plain = at_face_value(SetPredictions(name, outputs, {}), predict_all({}, outputs), target)
    predictions = plain.predictions
    decisions = plain.decisions
    decided_by = plain.decided_by
    for method, calibrator in calibrators.items():
        answers, threshold = predict_with_decisions(calibrator, outputs, target)
        predictions[method] = Prediction(answers["probabilities"], answers["temperature"])
        per_class = _sets_per_class(calibrator, outputs)
        decisions[method] = _summarised(
            outputs.labels, threshold, answers["accepted"], answers["prediction_set"], per_class
        )
        has_own = method == UNCALIBRATED or calibrator.state.has_own_decisions
        decided_by[method] = method if has_own else BASELINE_METHOD
    return SetPredictions(name, outputs, predictions, decisions, decided_by)
