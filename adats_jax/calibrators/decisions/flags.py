"""The thresholds behind `flag`: Learn then Test for a precision, and exact binomial bounds for a recall or a budget."""

from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.cross_validation.out_of_fold import AllClasses
from adats_jax.calibrators.decisions.thresholds import cuts_between, learn_then_test, lower_bound, sizes_when_kept
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, float64, namespace, weights_record
from adats_jax.statistics.effective_size import effective_size

TARGETS = ("precision", "recall", "share")
# Recall and share need one test. At this level, a new batch as large as the first meets them 92 times in 100.
_LEVEL = 0.025
# Precision has three sequences of tests. Two start where this many rows are flagged for each positive one; see
# `learn_then_test` for the third.
_STARTS = (0.25, 0.75)
_MAX_VALUES = 2**14  # A table takes 64 KiB, up to 512 classes.
_MIN_CANDIDATES = 32
_MAX_CANDIDATES = 1024
# For a class under this share, candidates stop where 95% of the rows are flagged (log-odds of 3): nobody flags more.
_RARE_SHARE = 0.1
_RARE_REACH = 3.0


@weights_record
class Flags:
    """For each class: falling thresholds on its probability, and the bounds that each is certified for."""

    threshold: Float[Stored, "classes candidates"]
    precision: Float[Stored, "classes candidates"]
    recall: Float[Stored, "classes candidates"]
    share: Float[Stored, "classes candidates"]

    def for_precision(self, target: Any) -> NumpyOrJax:
        """Each class's lowest threshold that promises this precision. With none it is infinite, and flags nothing."""
        xp = namespace(self.threshold, target)
        return xp.where(self.precision >= xp.float32(target), self.threshold, np.inf).min(axis=-1)

    def for_recall(self, target: Any) -> NumpyOrJax:
        """Each class's highest threshold that promises this recall. With none it is 0, and flags every row."""
        xp = namespace(self.threshold, target)
        return xp.where(self.recall >= xp.float32(target), self.threshold, 0).max(axis=-1)

    def for_share(self, target: Any) -> NumpyOrJax:
        """Each class's lowest threshold that flags at most this share of rows. With none it is infinite."""
        xp = namespace(self.threshold, target)
        return xp.where(self.share <= xp.float32(target), self.threshold, np.inf).min(axis=-1)

    def best(self, name: str, label: int) -> float:
        """The hardest target that a class can meet, short of flagging every row for a recall."""
        bounds = np.asarray(getattr(self, name))[label]
        if name == "share":
            return float(bounds.min())
        if name == "recall":
            bounds = bounds[np.asarray(self.threshold)[label] > 0]
        return float(bounds.max(initial=0))


def candidate_count(classes: int) -> int:
    """How many thresholds each class's table has."""
    return int(np.clip(_MAX_VALUES // classes, _MIN_CANDIDATES, _MAX_CANDIDATES))


def _candidates(score: np.ndarray, units: np.ndarray, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds, evenly spaced in the log-odds of the share flagged; and the last row that each flags."""
    thresholds, ends = cuts_between(score, units, size)
    if len(ends) <= count:
        return thresholds, ends
    reach = np.log(len(score))
    log_odds = np.linspace(-reach, _RARE_REACH if score.mean() < _RARE_SHARE else reach, count - 1)
    wanted_ends = (len(score) - 1) / (1 + np.exp(-log_odds)) - 1
    chosen = np.unique([*np.searchsorted(ends, wanted_ends), len(ends) - 1])
    return thresholds[chosen], ends[chosen]


def _class_table(
    score: np.ndarray,
    final_score: np.ndarray | None,
    is_class: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    count: int,
    size: int,
) -> np.ndarray:
    """One class's thresholds, and the precision, recall and share that each promises, shaped (4, count).

    `score` is the class's out-of-fold probability in each row, and `final_score` is as `final` in `fit_flags`.
    """
    if not len(score):
        return np.repeat([[0], [0], [0], [1]], count, axis=1)
    order = np.argsort(-score)
    score = score[order]
    is_class = is_class[order]
    weights = float64(weights[order])
    units = units[order]
    threshold, ends = _candidates(score, units, count, size)
    flagged = np.cumsum(weights)[ends]
    hits = np.cumsum(weights * is_class)[ends]
    expected = np.cumsum(weights * score)[ends]
    sizes = sizes_when_kept(is_class, weights, units, ends)

    starts = np.searchsorted(flagged, np.multiply(_STARTS, hits[-1])).tolist()
    precision = learn_then_test(hits / flagged, expected / flagged, sizes, starts)

    recall = np.zeros_like(hits)
    if hits[-1]:
        positives = effective_size(weights * is_class, units)
        recall = lower_bound(hits / hits[-1], positives, _LEVEL)
    shares = flagged / flagged[-1]
    most_flagged = shares
    if final_score is not None:
        rising = np.argsort(final_score[order])
        rows_below = np.searchsorted(final_score[order][rising], threshold)
        weight_below = np.append(0, np.cumsum(weights[rising]))[rows_below]
        most_flagged = np.maximum(shares, 1 - weight_below / flagged[-1])
    share = 1 - lower_bound(1 - most_flagged, sizes / shares, _LEVEL)
    return np.pad([threshold, precision, recall, share], ((0, 0), (0, count - len(ends))), "edge")


def fit_flags(rows: AllClasses, inputs: np.ndarray, size: int, final: np.ndarray | None = None) -> Flags:
    """The thresholds of `flag` for every class and every target, from out-of-fold probabilities.

    `inputs` has a code for each row, shared by equal rows. For privacy, a threshold is a mean of `size` rows or more.

    `final` are the final model's probabilities, for a model that has steps, as isotonic regression does. A step can tie
    rows that the folds kept apart, and all of them would then count against a budget.
    """
    is_multilabel = rows.labels.ndim == 2
    classes = rows.probabilities.shape[1]
    count = candidate_count(classes)
    repeats = np.bincount(inputs)[inputs]
    tables = []
    for label in range(classes):
        score = rows.probabilities[:, label, 1] if is_multilabel else rows.probabilities[:, label]
        outcome = rows.labels[:, label] if is_multilabel else rows.labels == label
        # Equal rows from different folds differ a little, but the final model flags all of them or none.
        score = np.bincount(inputs, score)[inputs] / repeats
        known = outcome >= 0
        final_score = None if final is None else final[:, label]
        is_class = outcome[known] > 0
        table = _class_table(score[known], final_score, is_class, rows.weights[known], rows.units[known], count, size)
        tables.append(table)
    return Flags(*float32(np.stack(tables, axis=1)))
