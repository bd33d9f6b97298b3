"""The table of scores, and `evaluate`. A score added to `SCORES` appears in results, comparisons and commands."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import check_whole_number
from adats_jax.evaluation.confidence import Confidences
from adats_jax.limits import DEFAULT_BINS, IGNORE_LABEL, MAX_BINS
from adats_jax.metrics import PROBABILITY_FLOOR
from adats_jax.metrics.calibration import equal_width_index
from adats_jax.outputs.arrays import Values
from adats_jax.outputs.checks import label_rows, learn_schema
from adats_jax.outputs.softmax import at_labels, log_softmax
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.sharding import chunk_slices

SCORES_REVISION = 2  # Raise it when a score is added or corrected, so that experiments score again.


class Scored:
    """Rows to score, a chunk at a time. In a multi-label task, each row and label is a cell of two classes."""

    def __init__(self, read: Callable[[slice], Any], labels: np.ndarray, weights: Any, classes: int) -> None:
        self._read, self.labels, self._parts = read, labels, list(chunk_slices(len(labels), classes))
        self.weights = np.broadcast_to(
            np.float32(1) if weights is None else weights.reshape(-1, *[1] * (labels.ndim - 1)), labels.shape
        )

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        return ((self._read(at), self.labels[at], self.weights[at]) for at in with_progress(self._parts, "Scoring"))

    def each(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        return np.concatenate([function(probabilities, labels).ravel() for probabilities, labels, _ in self.chunks()])

    def mean(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float:
        total = sum((weights * function(values, labels)).sum(dtype="f8") for values, labels, weights in self.chunks())
        return float(total / self.weights.sum(dtype=np.float64))

    @functools.cached_property
    def top(self) -> Confidences:
        confidence = self.each(lambda probabilities, _: probabilities.max(axis=-1))
        correct = self.each(lambda probabilities, labels: probabilities.argmax(axis=-1) == labels)
        return Confidences(confidence, correct, self.weights.reshape(-1))


def row_nll(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(at_labels(probabilities, labels).astype(np.float64), PROBABILITY_FLOOR))


def _row_brier(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A multi-label cell has one squared error, and not one for each of its two classes."""
    errors = np.square(probabilities - (labels[..., None] == np.arange(probabilities.shape[-1])))
    return errors[..., 1] if labels.ndim == 2 else errors.sum(axis=-1)


def _negative_entropy(probabilities: np.ndarray, _: np.ndarray) -> np.ndarray:
    return (probabilities * np.log(np.maximum(probabilities, PROBABILITY_FLOOR))).sum(axis=-1)


def _classwise_ece(rows: Scored, bins: int) -> float:
    gaps: Any = 0
    for probabilities, labels, weights in rows.chunks():
        errors = (probabilities - (labels[..., None] == np.arange(probabilities.shape[-1]))) * weights[..., None]
        if labels.ndim == 2:
            probabilities, errors = probabilities[..., 1], errors[..., 1]
        cells = equal_width_index(probabilities.astype(np.float32, copy=False), bins) + bins * np.arange(
            errors.shape[1]
        )
        gaps += np.bincount(cells.ravel(), errors.ravel(), bins * errors.shape[1])
    return float(np.abs(gaps).sum() / rows.weights.sum(dtype="f8") / (1 if labels.ndim == 2 else errors.shape[1]))


class Score(NamedTuple):
    """A score needs only each row's confidence, or all its probabilities. Experiments add those with neither."""

    title: str
    of_confidences: Callable[[Confidences, int], float] | None = None
    of_probabilities: Callable[[Scored, int], float] | None = None
    is_percent: bool = True
    digits: int = 2


SCORES = {
    "accuracy": Score(
        "Accuracy", lambda top, _: top.weights[top.correct].sum(dtype="f8") / top.weights.sum(dtype="f8")
    ),
    "nll": Score("NLL", None, lambda rows, _: rows.mean(row_nll), False, 4),
    "brier": Score("Brier", None, lambda rows, _: rows.mean(_row_brier), False, 4),
    "ece": Score("ECE", lambda top, bins: top.equal_width(bins).expected_error),
    "ada_ece": Score("AdaECE", lambda top, bins: top.equal_count(bins).expected_error),
    "smooth_ece": Score("Smooth ECE", lambda top, _: top.smooth_ece()),
    "max_calibration_error": Score("Maximum calibration error", lambda top, bins: top.equal_width(bins).gaps.max()),
    "classwise_ece": Score("Class-wise ECE", None, _classwise_ece, digits=3),
    "aurra_confidence": Score("AURRA confidence", lambda top, _: top.aurra(top.confidence)),
    "aurra_dempster_shafer": Score("AURRA Dempster-Shafer"),
    "aurra_entropy": Score("AURRA entropy", None, lambda rows, _: rows.top.aurra(rows.each(_negative_entropy))),
    "mean_temperature": Score("Mean temperature", is_percent=False, digits=3),
}


def score_confidences(
    confidence: np.ndarray, correct: np.ndarray, weights: Any = None, bins: int = DEFAULT_BINS
) -> dict[str, float]:
    bins = check_whole_number(bins, "bins", 1, MAX_BINS)
    top = Confidences(confidence, correct, np.ones(len(correct), np.float32) if weights is None else weights)
    return {name: float(score.of_confidences(top, bins)) for name, score in SCORES.items() if score.of_confidences}


def _score(rows: Scored, bins: int) -> dict[str, float]:
    scores = score_confidences(*rows.top, bins)
    scores |= {name: score.of_probabilities(rows, bins) for name, score in SCORES.items() if score.of_probabilities}
    return {name: scores[name] for name in SCORES if name in scores}


def score_probabilities(
    probabilities: np.ndarray,
    labels: np.ndarray,
    weights: Any = None,
    bins: int = DEFAULT_BINS,
    scaled_logits: Any = None,
) -> dict[str, float]:
    """`evaluate` for rows that are already checked. The Dempster-Shafer score needs the logits."""
    rows = Scored(probabilities.__getitem__, labels, weights, probabilities.shape[1])
    if scaled_logits is None:
        return _score(rows, bins)
    log_evidence = scaled_logits.max(axis=1) - log_softmax(scaled_logits).max(axis=1)
    return _score(rows, bins) | {"aurra_dempster_shafer": rows.top.aurra(log_evidence)}


def evaluate(
    probabilities: Values,
    labels: Values,
    bins: int = DEFAULT_BINS,
    *,
    class_names: Values | None = None,
    ignore_label: int | str | None = IGNORE_LABEL,
    sample_weight: Values | None = None,
    multilabel: bool = False,
) -> dict[str, float]:
    """Score probabilities against labels. `adats_jax.metrics` has each score's formula and reference.

    Args:
        probabilities: `(..., classes)`, or one column with the probability of class 1.
        labels: class indices, one-hot rows, or names when the classes have names.
        bins: the number of bins in each calibration error.
        class_names: the classes, in column order. A DataFrame's columns are matched with them.
        ignore_label: rows with this label are left out.
        sample_weight: how much each row counts.
        multilabel: each column is a yes or no of its own, and `labels` is a matrix of 0 and 1. Scores are then
            for each cell.

    Returns:
        `accuracy`, `nll`, `brier`, `ece`, `ada_ece`, `smooth_ece`, `max_calibration_error`, `classwise_ece`,
        `aurra_confidence` and `aurra_entropy`, as fractions and not percentages.

    References:
        For `smooth_ece`, Blasiok and Nakkiran, Smooth ECE: Principled Reliability Diagrams via Kernel Smoothing.

    Examples:
        >>> scores = evaluate([[0.9, 0.1], [0.7, 0.3]], [0, 1])
        >>> scores["accuracy"], round(scores["ece"], 3)
        (0.5, 0.4)
    """
    rows, schema = learn_schema(None, probabilities, None, labels, class_names, ignore_label, multilabel)
    labelled = label_rows(rows, schema, labels, ignore_label, sample_weight=sample_weight)
    scored = Scored(
        lambda part: rows.probabilities(labelled.source(part)), labelled.labels, labelled.weights, rows.num_classes
    )
    return _score(scored, bins)
