"""Prediction sets and thresholds, from the fit's out-of-fold probabilities."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from adats_jax.outputs.groups import effective_rows
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.outputs.softmax import Probabilities, at_labels, log_softmax
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.records import Numbers, namespace, single, weights_record
from adats_jax.runtime.sharding import pad_rows

# The lowest of many thresholds that pass is the luckiest, so each is held to 95% for the choice to hold at 90%.
_DOUBT = 0.05
_ROUNDING = 1e-6  # Probabilities this close are tied: a batch's size can move them by about as much.
_ALWAYS_IN = 2.0  # The score of a label that is the predicted class.


class HeldOut(NamedTuple):
    """Results on some `rows` of a set, from models that did not see them. Multi-label results have a second axis."""

    rows: np.ndarray
    log_probability: np.ndarray  # Of the label.
    confidence: np.ndarray
    predicted: np.ndarray

    @property
    def nll(self) -> np.ndarray:
        return -self.log_probability.reshape(len(self.rows), -1).mean(axis=1, dtype=np.float64)


def judge(logits: Callable[[slice], Any], parts: Sequence[slice], labels: np.ndarray, rows: np.ndarray) -> HeldOut:
    def results(part: slice) -> tuple:
        logs = log_softmax(logits(part))
        return at_labels(logs, labels[part]), np.exp(logs.max(axis=-1)), logs.argmax(axis=-1)

    return HeldOut(rows, *map(np.concatenate, zip(*map(results, with_progress(parts, "Scoring")), strict=True)))


@weights_record
class Decisions:
    """For each held-out row, what is promised if the cut is put at that row. Padding promises nothing."""

    score: Float[Numbers, " held_out"]  # The probability of the row's label.
    label: Float[Numbers, " held_out"]
    coverage: Float[Numbers, " held_out"]
    class_coverage: Float[Numbers, " held_out"]
    confidence: Float[Numbers, " held_out"]
    accuracy: Float[Numbers, " held_out"]  # A lower bound, for the rows that are at least as confident.
    temperature: Float[Numbers, ""] | None = None  # Set if these results are of one temperature, and not of the method.

    def set_threshold(self, coverage: Any, classes: int, per_class: bool) -> Any:
        """The least probability of a class in a set: one for all classes, or one for each."""
        scores = jnp.where((self.class_coverage if per_class else self.coverage) >= coverage - 1e-7, self.score, 0)
        cut = jnp.zeros(classes).at[self.label.astype("int32")].max(scores) if per_class else scores.max()
        return cut * (1 - 10 * _ROUNDING)

    def threshold(self, accuracy: Any) -> Any:
        """The least confidence of an accepted row; infinite if no threshold reaches the accuracy."""
        return jnp.where(self.accuracy >= accuracy, self.confidence - _ROUNDING, jnp.inf).min()


def as_sets(probabilities: Probabilities, threshold: Any) -> Bool[Numbers, "rows classes"]:
    """The predicted class is always in, so no set is empty."""
    is_predicted = namespace(probabilities).arange(probabilities.shape[-1]) == probabilities.argmax(axis=-1)[:, None]
    return is_predicted | (probabilities >= threshold)


def _coverage(weights: np.ndarray, independent_share: float) -> np.ndarray:
    """For rows in order of falling score: the weight down to each, over that of all rows and one new group."""
    return np.cumsum(weights) / (weights.sum() * (1 + 1 / (independent_share * effective_rows(weights))))


def _accuracy_bounds(confidence: np.ndarray, correct: np.ndarray, weights: np.ndarray, independent_share: float) -> Any:
    """Clopper and Pearson's bound, for rows in order of falling confidence. A cut never splits a tie."""
    from scipy.special import betaincinv

    total = np.cumsum(weights)
    count = independent_share * total**2 / np.cumsum(weights**2)
    right = count * np.minimum(np.cumsum(weights * correct) / total, 1)
    is_cut = np.append(np.diff(confidence) < -2 * _ROUNDING, True) & (right > 0)
    bounds = np.zeros(len(total))
    bounds[is_cut] = betaincinv(right[is_cut], (count - right)[is_cut] + 1, _DOUBT)
    return bounds


def fit_decisions(held_out: HeldOut, outputs: ClassifierOutputs, temperature: Any) -> Decisions:
    assert outputs.groups is not None
    rows, confidence = held_out.rows, held_out.confidence.ravel()
    labels, weights = outputs.labels[rows], outputs.row_weights[rows].astype(np.float64)
    independent_share, correct = len(np.unique(outputs.groups[rows])) / len(rows), held_out.predicted.ravel() == labels
    score = np.where(correct, _ALWAYS_IN, np.exp(held_out.log_probability.ravel()))
    by_score, by_confidence = np.argsort(-score), np.argsort(-confidence)
    score, labels, class_coverage = score[by_score], labels[by_score], np.zeros(len(rows))
    by_class = np.argsort(labels, kind="stable")
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        class_coverage[members] = _coverage(weights[by_score[members]], independent_share)
    bounds = _accuracy_bounds(
        confidence[by_confidence], correct[by_confidence], weights[by_confidence], independent_share
    )
    columns = (
        score,
        labels,
        _coverage(weights[by_score], independent_share),
        class_coverage,
        confidence[by_confidence],
        bounds,
    )
    length = max(1024, 2 ** (len(rows) - 1).bit_length())  # Fits on about as many rows get the same shapes.
    return Decisions(*(pad_rows(single(column), length) for column in columns), temperature=temperature)  # type: ignore[misc]
