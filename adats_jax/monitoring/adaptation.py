"""Adapting to drift: a bias for each class and one more temperature, on top of a fitted calibrator."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.inputs.class_shares import ABSENT_SHARE
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring.accuracy import AccuracyEstimate, estimate_accuracy
from adats_jax.monitoring.batch import Batch
from adats_jax.monitoring.detection import KINDS, Detection
from adats_jax.monitoring.label_shift import balancing_weights, restoring_weights
from adats_jax.monitoring.labelled import representation
from adats_jax.monitoring.reference import Reference
from adats_jax.numerics.matching import matching_factor
from adats_jax.numerics.softmax import FAR, Logits, PerRow, at_labels, log_softmax, scale, softmax
from adats_jax.runtime.records import AnyArray, float32, weights_record

_TEMPERATURES, _BISECTIONS = (0.25, 16.0), 12  # The range searched, and enough steps to find T to 0.1%.
_SIGNIFICANT_ERRORS = 3.0  # Labels this many standard errors from what was expected overrule the unlabelled rows.
# The prior on a bias learnt from labels, in rows a class. Under label shift a good bias is in place already.
_PRIOR_ROWS = {"inputs": 3.0, "classes": 30.0, "none": 3.0}
_ABSENT_BIAS = -1e4  # For a class whose share is given as 0. No logit outweighs it, and files hold finite numbers only.


@weights_record
class Adjustment:
    """Makes logits s into (s + bias) / temperature. A calibrator that keeps the class takes the nearest s / T."""

    temperature: Float[AnyArray, ""]
    bias: Float[AnyArray, " classes"] | None = None
    temperature_without_features: Float[AnyArray, ""] | None = None  # If set, it takes the place of the method.
    labelled_kind: Float[AnyArray, ""] | None = None  # If it learnt from labels: what had moved, as an index of KINDS.
    changes_class: Float[AnyArray, ""] | None = None  # 1 if `temperature_without_features` takes a true bias.

    @property
    def changes_nothing(self) -> bool:
        return bool(self.temperature == 1) and self.bias is None and self.temperature_without_features is None

    def __call__(self, logits: Logits, temperature: PerRow, correction: Logits | None) -> tuple[PerRow, Logits | None]:
        if correction is not None:
            biased = correction if self.bias is None else correction + self.bias
            return temperature * self.temperature, biased / self.temperature
        if self.bias is not None:
            scaled = scale(logits, temperature)
            temperature = temperature / matching_factor(scaled, softmax(scaled + self.bias))
        return temperature * self.temperature, None


def _label_shift_bias(reference: Reference, found: Detection) -> np.ndarray:
    """log(new share / old share) for each class, shrunk towards 0 by its sampling variance (empirical Bayes)."""
    old_shares = np.asarray(reference.class_shares)
    ratios, noise = np.log(found.class_shares / old_shares), 1 / (reference.effective_size * old_shares)
    if not found.shares_are_known:
        # A probability that varies less than the label would carries that much less information about the share.
        information = np.clip(reference.variances / (old_shares * (1 - old_shares) + 1e-9), 0.05, 1)
        noise = (noise + 1 / (found.weights.sum() * np.maximum(found.class_shares, old_shares))) / information
    signal = max(0.0, float(np.average(ratios**2 - noise, weights=old_shares)))
    return float32(ratios * signal / (signal + noise))


def _biased(logs: Logits, bias: np.ndarray | None, keeps_class: bool) -> Logits:
    if bias is None:
        return logs
    return logs * matching_factor(logs, softmax(logs + bias))[:, None] if keeps_class else logs + bias


def _confidence(logs: Logits, rows: ClassifierOutputs) -> np.ndarray:
    """The probability of the classifier's own prediction."""
    return np.asarray(at_labels(softmax(logs), rows.logits.argmax(axis=1)))


def _mean_confidence(logs: Logits, rows: ClassifierOutputs) -> float:
    return float(np.average(_confidence(logs, rows), weights=rows.row_weights))


def _temperature_for(logs: Logits, rows: ClassifierOutputs, accuracy: float) -> float:
    """The temperature at which the mean confidence is `accuracy`."""
    low, high = _TEMPERATURES
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if _mean_confidence(logs / middle, rows) > accuracy else (low, middle)
    return (low * high) ** 0.5


def _temperature_without_labels(logs: Logits, rows: ClassifierOutputs, estimate: AccuracyEstimate) -> float:
    """It never raises confidence, and leaves a gap alone if that is within one standard error."""
    gap, variance = _mean_confidence(logs, rows) - estimate.value, (estimate.sampling_error / 2) ** 2
    return _temperature_for(logs, rows, estimate.value + variance / gap) if gap > variance**0.5 else 1.0


def _label_residual(logs: Logits, labelled: ClassifierOutputs) -> tuple[float, float]:
    """How much more accurate the labelled rows are than their confidence says, and the variance of that."""
    confidence, weights = _confidence(logs, labelled), labelled.row_weights
    residual = np.average((labelled.logits.argmax(axis=1) == labelled.labels) - confidence, weights=weights)
    return float(residual), float((weights @ (confidence * (1 - confidence)) + 1) / weights.sum() ** 2)


def _class_counts_differ(logs: Logits, labelled: ClassifierOutputs) -> bool:
    """Whether some class has more or fewer labels than chance allows. With two classes, accuracy can hide that."""
    probabilities, weights = np.asarray(softmax(logs), np.float64), labelled.row_weights
    surplus = np.bincount(labelled.labels, weights, labelled.num_classes) - weights @ probabilities
    squared_errors = np.square(surplus) / (weights @ (probabilities * (1 - probabilities)) + 1)
    # The second term allows for the number of classes that are looked at.
    return bool(squared_errors.max() > _SIGNIFICANT_ERRORS**2 + 2 * np.log(labelled.num_classes))


def _without_absent_classes(bias: np.ndarray | None, found: Detection) -> np.ndarray | None:
    is_absent = found.shares_are_known & (found.class_shares <= ABSENT_SHARE)
    return float32(np.where(is_absent, _ABSENT_BIAS, 0 if bias is None else bias)) if is_absent.any() else bias


def _fit_with_anchors(logs: Logits, targets: np.ndarray, weights: np.ndarray, keeps_class: bool) -> tuple[float, Any]:
    """The temperature and the bias that are likeliest for these soft targets."""
    from scipy.optimize import minimize_scalar

    def bias_at(temperature: float) -> np.ndarray:
        probabilities = np.asarray(softmax(logs / temperature))
        return np.log(balancing_weights(probabilities, weights, weights @ targets, _PRIOR_ROWS["none"]))

    def nll(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        scaled = logs / temperature + (0 if keeps_class else bias_at(temperature))
        return float(-weights @ (targets * log_softmax(scaled)).sum(axis=1))

    temperature = float(np.exp(minimize_scalar(nll, bounds=np.log(_TEMPERATURES), options={"xatol": 1e-3}).x))
    return temperature, None if keeps_class else bias_at(temperature)


def fit_adjustment(
    reference: Reference,
    batch: Batch,
    found: Detection,
    predict: Callable[[ClassifierOutputs], np.ndarray],
    keeps_class: bool,
) -> Adjustment | None:
    """None if nothing needs to change. `predict` gives the probabilities that are to be adjusted."""
    kind, sample, labelled = found.kind, batch.sample, batch.labelled
    fallback = reference.temperature if found.features_broken else None
    unchanged = None if fallback is None else Adjustment(float32(1), None, fallback)
    bias, temperature = _label_shift_bias(reference, found) if kind == "classes" else None, 1.0
    bias = _without_absent_classes(bias, found)
    if kind != "inputs" and labelled is None:
        return unchanged if bias is None else Adjustment(float32(1), bias, fallback)

    def log_probabilities(rows: ClassifierOutputs) -> np.ndarray:
        return np.log(np.maximum(predict(rows), np.exp(float32(-FAR))))

    logs, estimate = log_probabilities(sample), estimate_accuracy(reference, found)
    if kind == "inputs" and found.shares_are_known and not keeps_class:
        bias = float32(np.log(restoring_weights(np.asarray(softmax(logs)), sample.row_weights, found.class_shares)))
        bias = _without_absent_classes(bias, found)
    elif kind == "inputs":
        temperature = _temperature_without_labels(_biased(logs, bias, keeps_class), sample, estimate)
    if labelled is None:
        return Adjustment(float32(temperature), bias, fallback)

    represented = representation(batch, reference.temperature)
    labelled = dataclasses.replace(labelled, weights=represented.weights)
    labelled_logs = _biased(log_probabilities(labelled), bias, keeps_class) / temperature
    residual, variance = _label_residual(labelled_logs, labelled)
    is_significant = abs(residual) > _SIGNIFICANT_ERRORS * np.sqrt(variance + (estimate.sampling_error / 2) ** 2)
    if kind == "none" and not is_significant and (keeps_class or not _class_counts_differ(labelled_logs, labelled)):
        return unchanged if bias is None else Adjustment(float32(1), bias, fallback)
    if represented.share < 1:
        # What holds for the highest scores need not hold for the rest. Those keep their probabilities as targets.
        anchors = (_biased(logs, bias, keeps_class) / temperature)[represented.is_left_out]
        weights = sample.row_weights[represented.is_left_out]
        weights = weights / weights.sum() * labelled.row_weights.sum() * (1 / represented.share - 1)
        targets = np.r_[labelled.labels[:, None] == np.arange(labelled.num_classes), softmax(anchors)]
        more, learnt = _fit_with_anchors(
            np.r_[labelled_logs, anchors], targets, np.r_[labelled.row_weights, weights], keeps_class
        )
        bias = bias if learnt is None else float32(temperature * more * learnt + (0 if bias is None else bias))
        return Adjustment(float32(temperature * more), bias, fallback, float32(KINDS.index(kind)))
    # Average the estimates with and without labels, each weighted by its precision.
    prior_variance = max(((estimate.sampling_error + estimate.heuristic_error) / 2) ** 2, is_significant * residual**2)
    accuracy = _mean_confidence(_biased(logs, bias, keeps_class) / temperature, sample)
    accuracy += residual * prior_variance / (prior_variance + variance)
    if not keeps_class:
        weights = labelled.row_weights
        counts = np.bincount(labelled.labels, weights, labelled.num_classes)
        learnt = np.log(balancing_weights(np.asarray(softmax(labelled_logs)), weights, counts, _PRIOR_ROWS[kind]))
        bias = float32(temperature * learnt + (0 if bias is None else bias))
    temperature = _temperature_for(_biased(logs, bias, keeps_class), sample, accuracy)
    return Adjustment(float32(temperature), bias, fallback, float32(KINDS.index(kind)))
