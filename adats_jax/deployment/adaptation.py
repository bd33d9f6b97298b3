"""Adapting to drift: a bias for each class and one more temperature, on top of a fitted calibrator."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.deployment.batch import Batch
from adats_jax.deployment.drift import Findings
from adats_jax.deployment.reference import Reference
from adats_jax.deployment.shares import balancing_weights, restoring_weights
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.outputs.softmax import FAR, Logits, PerRow, at_labels, matching_factor, scale, softmax
from adats_jax.runtime.records import Numbers, single, weights_record

_TEMPERATURES = (0.25, 16.0)
_STEPS = 12
_SURPRISE = 3.0  # Labels this many standard errors from what was expected overrule the unlabelled rows.
_PRIOR_ROWS = {"inputs": 3.0, "classes": 30.0, "none": 3.0}


@weights_record
class Adjustment:
    """Makes logits s into (s + bias) / temperature. A calibrator that keeps the class takes the nearest s / T."""

    temperature: Float[Numbers, ""]
    bias: Float[Numbers, " classes"] | None = None
    temperature_without_features: Float[Numbers, ""] | None = None  # If set, it takes the place of the method.

    def __call__(self, logits: Logits, temperature: PerRow, correction: Logits | None) -> tuple[PerRow, Logits | None]:
        if correction is not None:
            biased = correction if self.bias is None else correction + self.bias
            return temperature * self.temperature, biased / self.temperature
        if self.bias is not None:
            scaled = scale(logits, temperature)
            temperature = temperature / matching_factor(scaled, softmax(scaled + self.bias))
        return temperature * self.temperature, None


def _share_bias(reference: Reference, findings: Findings) -> np.ndarray:
    """log(new share / old share), each shrunk towards 0 by as much as it may be noise."""
    ratios = np.log(findings.shares / reference.shares)
    noise = 1 / (reference.rows * reference.shares)
    if not findings.shares_were_told:
        # Confusable classes tell less about their shares than labels would.
        clarity = np.clip(reference.variances / (reference.shares * (1 - reference.shares) + 1e-9), 0.05, 1)
        noise = (noise + 1 / (findings.independent_rows * np.maximum(findings.shares, reference.shares))) / clarity
    signal = max(0.0, float(np.average(ratios**2 - noise, weights=reference.shares)))
    return ratios * signal / (signal + noise)


def _biased(logs: np.ndarray, bias: Any, keeps_class: bool) -> Any:
    if bias is None:
        return logs
    if not keeps_class:
        return logs + single(bias)
    return logs * matching_factor(logs, softmax(logs + single(bias)))[:, None]


def _temperature_for(logs: np.ndarray, predicted: np.ndarray, accuracy: float) -> float:
    """The one at which the mean probability of the classifier's own predictions is `accuracy`."""
    low, high = _TEMPERATURES
    for _ in range(_STEPS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if at_labels(softmax(logs / middle), predicted).mean() > accuracy else (low, middle)
    return (low * high) ** 0.5


def _label_surprise(logs: np.ndarray, labelled: ClassifierOutputs) -> tuple[float, float]:
    """How much more accurate the labelled rows are than their probabilities say, and the variance of that."""
    predicted = labelled.logits.argmax(axis=1)
    confidence = at_labels(softmax(logs), predicted)
    variance = (np.sum(confidence * (1 - confidence)) + 1) / len(labelled) ** 2
    return float(np.mean((predicted == labelled.labels) - confidence)), float(variance)


def fit_adjustment(
    reference: Reference,
    batch: Batch,
    findings: Findings,
    predict: Callable[[ClassifierOutputs], Any],
    keeps_class: bool,
) -> Adjustment | None:
    """None if nothing needs to change. `predict` gives the probabilities that are to be adjusted."""
    kind, labelled = findings.kind, batch.labelled
    fallback = reference.temperature if findings.features_broken else None
    unchanged = None if fallback is None else Adjustment(single(1), None, fallback)
    if kind == "none" and labelled is None:
        return unchanged

    def logs_of(outputs: ClassifierOutputs) -> np.ndarray:
        return np.log(np.maximum(predict(outputs), np.exp(single(-FAR))))

    bias, temperature = _share_bias(reference, findings) if kind == "classes" else None, 1.0
    if kind == "classes" and labelled is None:
        return Adjustment(single(1), single(bias), fallback)
    logs, predicted = logs_of(batch.sample), batch.sample.logits.argmax(axis=1)
    if kind == "inputs" and findings.shares_were_told and not keeps_class:
        bias = np.log(restoring_weights(softmax(logs), findings.shares))
    elif kind == "inputs":
        # A gap that sampling alone could explain is let be, and without labels confidence is never raised.
        gap = float(at_labels(softmax(logs), predicted).mean()) - findings.accuracy
        doubted = findings.accuracy + min(gap, findings.sampling_error**2 / (4 * max(gap, 1e-9)))
        temperature = _temperature_for(logs, predicted, doubted) if doubted < findings.accuracy + gap else 1.0
    if labelled is not None:
        own = logs_of(labelled)
        surprise, noise = _label_surprise(_biased(own, bias, keeps_class) / temperature, labelled)
        is_surprising = abs(surprise) > _SURPRISE * np.sqrt(noise + (findings.sampling_error / 2) ** 2)
        if kind == "none" and not is_surprising:
            return unchanged
        prior = max(((findings.sampling_error + findings.heuristic_error) / 2) ** 2, is_surprising * surprise**2)
        expected = at_labels(softmax(_biased(logs, bias, keeps_class) / temperature), predicted).mean()
        accuracy = expected + surprise * prior / (prior + noise)
        if not keeps_class:
            probabilities = softmax(_biased(own, bias, False) / temperature)
            counts = np.bincount(labelled.labels, minlength=own.shape[1])
            learnt = temperature * np.log(balancing_weights(probabilities, counts, _PRIOR_ROWS[kind]))
            bias = learnt if bias is None else bias + learnt
        temperature = _temperature_for(_biased(logs, bias, keeps_class), predicted, accuracy)
    return Adjustment(single(temperature), None if bias is None else single(bias), fallback)
