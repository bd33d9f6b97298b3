"""The result of `monitor`, and its wording."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.reference.novelty import WIDTH_OF_NOVELTY
from adats_jax.drift.monitoring.batch import MIN_ROWS, Batch, Column
from adats_jax.drift.monitoring.detection import Detection, Kind
from adats_jax.drift.monitoring.estimated_accuracy import AccuracyEstimate
from adats_jax.drift.monitoring.labelled import accuracy_from_labels
from adats_jax.limits import NAMED_FINDINGS
from adats_jax.numerics.softmax import of_yes
from adats_jax.runtime.chunks import chunk_slices

_NOVEL_FROM = 0.95  # The usual operating point in out-of-distribution detection.

CHECK_FEATURES = (
    "If the classifier was trained again, fit a new calibrator. Otherwise check that the features come from the same "
    "encoder, in the same order of rows and columns."
)
REFIT = (
    "Fit a new calibrator, on labelled outputs of the classifier as it is now. If nobody changed it, look for a change "
    "in an input that is not among the features."
)
_NEEDS_SHARES = (
    "Give adapt the class shares or some labels: these rows alone do not show that only the shares have moved."
)
_STALE = "Use adapt again, on these rows. It starts afresh from the original fit."
_NO_GUARANTEE = (
    "Prediction sets and thresholds no longer keep their promised rates; to restore those, fit again on new labelled "
    "rows."
)
_ALREADY = {
    "adapted": f"Keep using this calibrator, which is already adapted to rows like these. {_NO_GUARANTEE}",
    "tracked": "Read the history of this calibrator's tracker, which has labels and so estimates accuracy better.",
}
_FINDINGS = {
    "none": "Nothing has moved more than it does in an ordinary period.",
    "classes": "The class shares have moved since calibration (label shift), but each class's rows look as they did.",
    "inputs": "The inputs have moved since calibration (covariate shift).",
    "scores": "The features are as they were, and the classifier's scores for them are not.",
    "labels": "The inputs have not moved, but their labels contradict the calibrator.",
}


def columns_in_words(columns: Sequence[Column]) -> str:
    """A sentence that names the columns that moved."""
    names = ", ".join(repr(column) for column in columns[:NAMED_FINDINGS])
    if len(columns) == 1:
        return f"The column that moved is {names}."
    more = f", and {len(columns) - NAMED_FINDINGS:,} more" if len(columns) > NAMED_FINDINGS else ""
    return f"The columns that moved, worst first, are {names}{more}."


def check_column(column: Column) -> str:
    """The advice when this column moved most."""
    return f"Check column {column!r} at its source, for other units, missing values or a changed meaning."


class Judgement(NamedTuple):
    """How the calibrator that was given suits the rows."""

    fit: Literal["original", "adapted", "stale", "tracked", "multilabel"]  # The last cannot be adapted or tracked.
    is_contradicted: bool  # Whether the rows' labels contradict its probabilities.
    would_adapt: bool = False  # Whether `adapt` on these rows would change its probabilities.
    adapted_to: Kind = "none"  # What a stale calibrator takes to have moved.


@dataclasses.dataclass(frozen=True, eq=False)
class Drift:
    """What `Calibrator.monitor` found. Print it for what to do next, and why.

    Attributes:
        kind: `none`; `classes` if only the class shares moved (label shift); `inputs` if the rows themselves did
            (covariate shift); `scores` if the features are as they were and the classifier's outputs are not. It is
            `labels` if nothing moved, but the labels that were given contradict the calibrator (concept drift), or show
            that it is behind the classifier's own probabilities.
        accuracy: the estimated accuracy of the classifier's own predictions on these rows; in a multi-label task,
            over cells.
        accuracy_interval: a 95% interval. If the inputs moved and there are no labels, it is a rule of thumb.
        class_shares: the share of each class: as given, or else estimated. It is None if the rows differ in more than
            their shares, which would mislead the estimate. In a multi-label task, each label's share of yeses.
        novel_share: the estimated share of novel rows: those whose novelty is over 0.95, net of the usual 5%.
        features_broken: whether the features no longer belong with the logits.
        input_drift: how far the inputs moved; above 1 is more than in an ordinary period.
        class_drift: the same for the mean probabilities of the classes.
        calibration_accuracy: the accuracy on the calibration rows.
        rows: how many rows were given, leaving out those of weight 0.
        advice: what to do.
        labelled: how many rows had a label. If any did, the accuracy is estimated from them.
        has_estimate: False if the accuracy cannot be estimated. It is then only what the confidences say, and its
            interval is 0 to 1.
        is_stale: whether the calibrator was adapted to rows unlike these. `kind` is then never `none`.
        column_drift: for each of `moved_columns`, how far it moved, in the unit of `input_drift`.

    Examples:
        >>> drift = calibrator.monitor(logits, features=features)
        >>> drift.kind, drift.advice
        ('none', 'Keep using the calibrator as it is.')
    """

    kind: Kind | Literal["labels"]
    accuracy: float
    accuracy_interval: tuple[float, float]
    class_shares: np.ndarray | None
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
    column_drift: dict[Column, float] = dataclasses.field(default_factory=dict)

    @property
    def moved_columns(self) -> list[Column]:
        """The columns of a table that moved, worst first: names, or indices for an array. An embedding has none."""
        return list(self.column_drift)

    @property
    def finding(self) -> str:
        """What moved, as a sentence."""
        if self.moved_columns:
            return f"{_FINDINGS['inputs']} {columns_in_words(self.moved_columns)}"
        if self.features_broken:
            return "The features no longer match the logits that they came with."
        if self.is_stale:
            return "These rows are unlike those that the calibrator was adapted to."
        return _FINDINGS[self.kind]

    def _accuracy_in_words(self) -> str:
        before = f"On the calibration rows it was {self.calibration_accuracy:.1%}."
        if not self.has_estimate:
            return (
                f"Accuracy on these {self.rows:,} rows cannot be estimated without labels, since the classifier may "
                f"be as confident as ever and yet wrong more often. {before}"
            )
        if self.labelled:
            basis = f"from {self.labelled:,} labels, 95% interval"
        elif self.kind == "inputs":
            basis = "a rule of thumb:"
        else:
            basis = "95% interval"
        low, high = self.accuracy_interval
        if self.labelled == self.rows and high - low < 1e-4:
            return f"Accuracy on these {self.rows:,} rows: {self.accuracy:.1%}. {before}"
        interval = f"{basis} {low:.1%} to {high:.1%}"
        return f"Estimated accuracy on these {self.rows:,} rows: {self.accuracy:.1%} ({interval}). {before}"

    def __str__(self) -> str:
        novel = f"About {self.novel_share:.0%} of the rows are novel, that is, unlike the calibration rows."
        return "\n".join([self.advice, self.finding, self._accuracy_in_words(), novel])


def _novel_share(reference: AnyReference, batch: Batch, features_broken: bool) -> float:
    """The estimated share of novel rows, net of the 5% of ordinary rows that pass the threshold by chance."""
    novelty = []
    for part in chunk_slices(len(batch.sample), WIDTH_OF_NOVELTY):
        rows = batch.sample.take(part)
        features = None if features_broken else rows.features
        novelty.append(reference.row_novelty(rows.logits, features, batch.has_raw_logits))
    novel = float(np.average(np.concatenate(novelty) > _NOVEL_FROM, weights=batch.sample.row_weights))
    return max(0.0, novel - (1 - _NOVEL_FROM)) / _NOVEL_FROM


def _advice(found: Detection, judged: Judgement) -> str:
    if found.kind == "scores":
        return REFIT
    if found.moved_columns:
        check = check_column(next(iter(found.moved_columns)))
        return f"{check} If nothing is wrong there: {_remedy(found, judged)}"
    return _remedy(found, judged)


def _remedy(found: Detection, judged: Judgement) -> str:
    """What would bring the calibrator into line with the rows."""
    if judged.fit == "stale":
        return _STALE
    if found.features_broken:
        if judged.would_adapt:
            return f"{CHECK_FEATURES} Until then, use adapt, which stops trusting them."
        return CHECK_FEATURES
    if judged.fit == "multilabel" and (judged.is_contradicted or found.kind != "none"):
        return "Fit again on new labelled rows. Until then, prediction sets and flags do not keep their promised rates."
    if judged.is_contradicted and (found.kind == "none" or judged.fit != "original"):
        return "Fit again on new labelled rows, or let a Tracker follow the labels."
    if judged.fit == "tracked" or (judged.fit == "adapted" and found.kind != "none"):
        return _ALREADY[judged.fit]
    if found.kind == "none":
        size = round(float(found.weights.sum()))
        if size < MIN_ROWS:
            return f"Give more groups: these rows are worth only {size} independent ones, too few to rule out drift."
        return "Keep using the calibrator as it is."
    if not judged.would_adapt and found.kind == "classes":
        return f"{_NEEDS_SHARES} {_NO_GUARANTEE}"
    if not judged.would_adapt:
        return f"Get more labels: these rows alone give no reason to change the probabilities. {_NO_GUARANTEE}"
    if found.kind == "classes":
        return f"Use adapt, which corrects for the new class shares. {_NO_GUARANTEE}"
    better = "a few labels" if found.shares_are_known else "the class shares, if you know them, or a few labels"
    return f"Use adapt to bring confidence in line with accuracy; it does better with {better}. {_NO_GUARANTEE}"


def describe_drift(
    reference: AnyReference, found: Detection, estimate: AccuracyEstimate, batch: Batch, judged: Judgement
) -> Drift:
    """Gather the tests, the estimate of accuracy and the advice. The rows of `batch` are already preprocessed."""
    accuracy = estimate.value
    interval = (0.0, 1.0) if estimate.is_blind else estimate.interval
    if batch.labelled is not None:
        accuracy, interval = accuracy_from_labels(batch, reference)
    has_shares = found.shares_are_known or (found.shares_explain and not found.features_broken)
    kind: Any = found.alarm
    if kind == "none" and judged.fit == "stale":
        kind = judged.adapted_to
    elif kind == "none" and judged.is_contradicted:
        kind = "labels"
    return Drift(
        kind=kind,
        accuracy=accuracy,
        accuracy_interval=interval,
        class_shares=of_yes(found.class_shares[None])[0] if has_shares else None,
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
        column_drift=found.moved_columns,
    )
