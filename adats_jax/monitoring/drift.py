"""The result of `monitor`, and its wording."""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np

from adats_jax.monitoring.batch import MIN_ROWS, Batch
from adats_jax.monitoring.detection import Detection, Kind
from adats_jax.monitoring.estimated_accuracy import AccuracyEstimate
from adats_jax.monitoring.labelled import accuracy_from_labels
from adats_jax.monitoring.reference import AnyReference
from adats_jax.runtime.chunks import chunk_slices

_NOVEL_FROM = 0.95  # The usual operating point in out-of-distribution detection.

_CHECK_FEATURES = "Check that the features come from the same encoder, in the same order of rows and columns."
_STALE = "Use adapt again, which starts from the original fit."
_ALREADY = {
    "adapted": "This calibrator is already adapted to rows like these. Its sets and thresholds promise nothing.",
    "tracked": "This calibrator follows a tracker's labels. Its history estimates accuracy better than this.",
}


class Judgement(NamedTuple):
    """How the calibrator that was given suits the rows."""

    fit: Literal["original", "adapted", "stale", "tracked"]
    is_contradicted: bool  # By the rows' labels.
    would_adapt: bool = False  # Whether `adapt` on these rows would change its probabilities.
    adapted_to: Kind = "none"  # What a stale calibrator takes to have moved.


@dataclasses.dataclass(frozen=True, eq=False)
class Drift:
    """What `Calibrator.monitor` found. Print it for an account in plain words.

    Attributes:
        kind: `none`; `classes` if only the class shares moved; `inputs` if the rows themselves did. It is
            `labels` if nothing moved, but the labels that were given contradict the calibrator, or show that it is
            behind the classifier's own probabilities.
        accuracy: the estimated accuracy of the classifier's own predictions on these rows; in a multi-label task,
            over cells.
        accuracy_interval: a 95% interval. If the inputs moved and there are no labels, it is a rule of thumb.
        class_shares: the share of each class: as given, or else estimated. If the inputs moved, the estimate is poor.
            In a multi-label task, each label's share of yeses.
        novel_share: the estimated share of novel rows: those whose novelty is over 0.95, net of the usual 5%.
        features_broken: whether the features no longer belong with the logits.
        input_drift: how far the inputs moved; above 1 is more than chance.
        class_drift: the same for the mean probabilities of the classes.
        calibration_accuracy: the accuracy on the calibration rows.
        rows: how many rows were given, leaving out those of weight 0.
        advice: what to do.
        labelled: how many rows had a label. If any did, the accuracy is estimated from them.
        has_estimate: False if the accuracy cannot be estimated. It is then only what the confidences say, and its
            interval is 0 to 1.
        is_stale: whether the calibrator was adapted to rows unlike these. `kind` is then never `none`.

    Examples:
        >>> drift = calibrator.monitor(logits, features=features)
        >>> drift.kind, drift.advice
        ('none', 'Keep using the calibrator as it is.')
    """

    kind: Kind | Literal["labels"]
    accuracy: float
    accuracy_interval: tuple[float, float]
    class_shares: np.ndarray
    novel_share: float
    features_broken: bool
    input_drift: float
    class_drift: float
    calibration_accuracy: float
    rows: int
    advice: str
    labelled: int = 0
    has_estimate: bool = True
    is_stale: bool = False

    @property
    def finding(self) -> str:
        """What moved, as a sentence."""
        if self.features_broken:
            return "The features no longer belong with the logits."
        if self.is_stale:
            return "These rows are unlike those that the calibrator was adapted to."
        return {
            "none": "Nothing has moved since calibration.",
            "classes": "The class shares have moved, and the rows of each class have not.",
            "inputs": "The inputs have moved since calibration.",
            "labels": "The inputs have not moved, but their labels contradict the calibrator.",
        }[self.kind]

    def __str__(self) -> str:
        low, high = self.accuracy_interval
        interval = "a rule of thumb:" if self.kind == "inputs" else "95% interval"
        interval = f"from {self.labelled:,} labels, 95% interval" if self.labelled else interval
        estimate = (
            f"Estimated accuracy on these {self.rows:,} rows: {self.accuracy:.1%} ({interval} {low:.1%} to {high:.1%})"
        )
        if not self.has_estimate:
            estimate = (
                f"Accuracy on these {self.rows:,} rows cannot be estimated without labels, since the classifier's "
                "confidence does not show what the move has cost"
            )
        return (
            f"{self.finding}\n{estimate}; it was {self.calibration_accuracy:.1%}.\n"
            f"About {self.novel_share:.0%} of the rows are novel.\n{self.advice}"
        )


def _novel_share(reference: AnyReference, batch: Batch, features_broken: bool) -> float:
    novelty = [
        reference.row_novelty(part.logits, None if features_broken else part.features, batch.has_raw_logits)
        for part in map(batch.sample.take, chunk_slices(len(batch.sample), 4096))  # Its distances and quantiles.
    ]
    novel = float(np.average(np.concatenate(novelty) > _NOVEL_FROM, weights=batch.sample.row_weights))
    return max(0.0, novel - (1 - _NOVEL_FROM)) / _NOVEL_FROM


def _advice(found: Detection, judged: Judgement) -> str:
    if judged.fit == "stale":
        return _STALE
    if found.features_broken:
        return _CHECK_FEATURES + " Until then, use adapt, which stops trusting them." * judged.would_adapt
    if judged.is_contradicted and (found.kind == "none" or judged.fit != "original"):
        return "Fit again on new labelled rows, or let a Tracker follow the labels."
    if judged.fit == "tracked" or (judged.fit == "adapted" and found.kind != "none"):
        return _ALREADY[judged.fit]
    if found.kind == "none" and (size := round(float(found.weights.sum()))) < MIN_ROWS:
        return f"But these rows are worth only {size} independent ones, too few to rule out drift. Give more groups."
    if found.kind == "none":
        return "Keep using the calibrator as it is."
    void = "Sets and thresholds no longer keep their promise; for that, fit again on new labelled rows."
    if not judged.would_adapt:
        return f"These rows alone give no ground to change the probabilities; more labels could. {void}"
    if found.kind == "classes":
        return f"Use adapt, which corrects for the new shares. {void}"
    better = "a few labels" if found.shares_are_known else "the class shares, if you know them, or a few labels"
    return f"Use adapt to bring confidence in line with accuracy; it does better with {better}. {void}"


def describe_drift(
    reference: AnyReference, found: Detection, estimate: AccuracyEstimate, batch: Batch, judged: Judgement
) -> Drift:
    """The rows of `batch` are preprocessed."""
    accuracy = estimate.value
    interval = (0.0, 1.0) if estimate.is_blind else estimate.interval
    if batch.labelled is not None:
        accuracy, interval = accuracy_from_labels(batch, reference)
    kind: Any = "inputs" if found.features_broken else found.kind
    if kind == "none" and judged.fit == "stale":
        kind = judged.adapted_to
    elif kind == "none" and judged.is_contradicted:
        kind = "labels"
    return Drift(
        kind=kind,
        accuracy=accuracy,
        accuracy_interval=interval,
        class_shares=found.class_shares,
        novel_share=_novel_share(reference, batch, found.features_broken),
        features_broken=found.features_broken,
        input_drift=found.input_drift,
        class_drift=found.class_drift,
        calibration_accuracy=float(reference.accuracy),
        rows=batch.rows,
        advice=_advice(found, judged),
        labelled=batch.labelled_rows,
        has_estimate=batch.labelled is not None or not estimate.is_blind,
        is_stale=judged.fit == "stale",
    )
