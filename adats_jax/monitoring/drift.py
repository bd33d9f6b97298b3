"""The result of `monitor`, and its wording."""

import dataclasses

import numpy as np

from adats_jax.monitoring.accuracy import estimate_accuracy
from adats_jax.monitoring.batch import MIN_ROWS
from adats_jax.monitoring.detection import Detection, Kind
from adats_jax.monitoring.reference import Reference

_NOVEL_FROM = 0.95  # The usual operating point in out-of-distribution detection.


@dataclasses.dataclass(frozen=True, eq=False)
class Drift:
    """What `Calibrator.monitor` found. Print it for an account in plain words.

    Attributes:
        kind: `none`; `classes` if only the class shares moved; `inputs` if the rows themselves did.
        accuracy: the estimated accuracy of the classifier's own predictions on these rows.
        accuracy_interval: a 95% interval. If the inputs moved it is a rule of thumb, and no guarantee.
        class_shares: the share of each class: as given, or else estimated. If the inputs moved, the estimate is poor.
        novel_share: the estimated share of novel rows: those whose novelty is over 0.95, net of the usual 5%.
        features_broken: whether the features no longer belong with the logits.
        input_drift: how far the inputs moved; above 1 is more than chance.
        class_drift: the same for the mean probabilities of the classes.
        calibration_accuracy: the accuracy on the calibration rows.
        rows: how many rows were given, leaving out those of weight 0.
        advice: what to do.

    Examples:
        >>> drift = calibrator.monitor(logits, features=features)
        >>> drift.kind, drift.advice
        ('none', 'Keep using the calibrator as it is.')
    """

    kind: Kind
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

    @property
    def finding(self) -> str:
        """What moved, as a sentence."""
        if self.features_broken:
            return "The features no longer belong with the logits."
        return {
            "none": "Nothing has moved since calibration.",
            "classes": "The class shares have moved, and the rows of each class have not.",
            "inputs": "The inputs have moved since calibration.",
        }[self.kind]

    def __str__(self) -> str:
        (low, high), interval = self.accuracy_interval, "a rule of thumb:" if self.kind == "inputs" else "95% interval"
        return (
            f"{self.finding}\nEstimated accuracy on these {self.rows:,} rows: {self.accuracy:.1%} ({interval} "
            f"{low:.1%} to {high:.1%}); it was {self.calibration_accuracy:.1%}.\n"
            f"About {self.novel_share:.0%} of the rows are novel.\n{self.advice}"
        )


def _advice(found: Detection) -> str:
    if found.features_broken:
        return (
            "Check that the features come from the same encoder, in the same order of rows and columns. Until then, "
            "use adapt, which stops trusting them."
        )
    if found.kind == "none" and (size := round(float(found.weights.sum()))) < MIN_ROWS:
        return f"But these rows are worth only {size} independent ones, too few to rule out drift. Give more groups."
    if found.kind == "none":
        return "Keep using the calibrator as it is."
    void = "Sets and thresholds no longer keep their promise; for that, fit again on new labelled rows."
    if found.kind == "classes":
        return f"Use adapt, which corrects for the new shares. {void}"
    better = "a few labels" if found.shares_are_known else "the class shares, if you know them, or a few labels"
    return f"Use adapt to bring confidence in line with accuracy; it does better with {better}. {void}"


def describe_drift(reference: Reference, found: Detection, novelty: np.ndarray, rows: int) -> Drift:
    estimate = estimate_accuracy(reference, found)
    novel = float(np.average(novelty > _NOVEL_FROM, weights=found.weights))
    return Drift(
        kind="inputs" if found.features_broken else found.kind,
        accuracy=estimate.value,
        accuracy_interval=estimate.interval,
        class_shares=found.class_shares / found.class_shares.sum(),
        novel_share=max(0.0, novel - (1 - _NOVEL_FROM)) / _NOVEL_FROM,
        features_broken=found.features_broken,
        input_drift=found.input_drift,
        class_drift=found.class_drift,
        calibration_accuracy=float(reference.accuracy),
        rows=rows,
        advice=_advice(found),
    )
