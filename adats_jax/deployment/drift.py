"""Has anything moved, and how accurate is the classifier now? Answered from unlabelled rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from adats_jax.deployment import views
from adats_jax.deployment.batch import Batch
from adats_jax.deployment.reference import Reference
from adats_jax.deployment.shares import estimate_shares, restoring_weights, reweighted
from adats_jax.errors import InputError
from adats_jax.outputs.arrays import as_numbers
from adats_jax.outputs.names import as_text, mismatch, positions
from adats_jax.outputs.projection import project
from adats_jax.outputs.softmax import centre, scale, softmax

Kind = Literal["none", "classes", "inputs"]
_NOVEL_FROM = 0.95
_FEATURES_ALONE = 10.0  # Features this far past the limit, under logits that have not moved, are not the same features.
# Under moved inputs the estimate is a heuristic. Its error grows with the accuracy lost, by about these shares.
_ERROR_PER_LOSS = {"unknown": 0.5, "told": 0.2}
_ENTROPY_OPTIMISM = 0.15
_LEAST_ERROR = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class Drift:
    """What `Calibrator.monitor` found. Print it for an account in plain words.

    Attributes:
        kind: `none`; `classes` if only the class shares moved; `inputs` if the rows themselves did.
        accuracy: the estimated accuracy of the classifier's own predictions on these rows.
        accuracy_interval: a 95% interval. If the inputs moved it is a rule of thumb, and no guarantee.
        class_shares: the share of each class: as told, or else estimated. If the inputs moved, the estimate is poor.
        novel_share: the share of rows beyond the usual 5% whose novelty is over 0.95.
        features_broken: whether the features no longer belong with the logits.
        input_drift: how far the inputs moved; above 1 is more than chance.
        class_drift: the same for the mean probabilities of the classes.
        calibration_accuracy: the accuracy on the calibration rows.
        rows: how many rows were given.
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


class Findings(NamedTuple):
    """`kind` leaves broken features aside: it is what the trustworthy evidence says."""

    kind: Kind
    features_broken: bool
    input_drift: float
    class_drift: float
    shares: np.ndarray
    shares_were_told: bool
    accuracy: float
    sampling_error: float
    heuristic_error: float
    independent_rows: int
    accuracy_if_shares_held: float


def check_shares(class_shares: Any, reference: Reference, class_names: tuple[str, ...] | None) -> np.ndarray | None:
    if class_shares is None or isinstance(class_shares, str):
        if class_shares not in (None, "same"):
            raise InputError(f"class_shares must be None, 'same' or one share for each class, not {class_shares!r}")
        return None if class_shares is None else np.asarray(reference.shares, np.float64)
    names = class_names or tuple(map(str, range(len(reference.shares))))
    if isinstance(class_shares, Mapping) or hasattr(class_shares, "iloc"):  # As from value_counts(), in any order.
        found, values = zip(*((as_text(name), share) for name, share in class_shares.items()), strict=True)
        order = positions(found, names) or positions(found, list(map(str, range(len(names)))))
        if order is None or len(found) != len(names):
            raise mismatch("classes of class_shares", found, names)
        class_shares = np.array(values)[order]
    shares = as_numbers(class_shares, "class_shares").astype(np.float64)
    if shares.shape != (len(names),) or not (shares.min() >= 0 and abs(shares.sum() - 1) < 0.02):
        raise InputError(f"class_shares must be {len(names)} shares, one for each class, that sum to 1")
    return np.maximum(shares / shares.sum(), 1e-9)


def _class_drift(reference: Reference, difference: np.ndarray, rows: float) -> float:
    """The squared differences in the classes' mean probabilities, as a multiple of what chance seldom exceeds."""
    # The added term spares a rare class, whose mean is far from Gaussian.
    noise = (reference.variances + 0.5 / min(rows, reference.rows)) * (1 / rows + 1 / reference.rows)
    return float(np.mean(difference**2 / noise) / views.chance_limit(len(difference) - 1))


def examine(reference: Reference, batch: Batch, told: np.ndarray | None) -> Findings:
    """The batch has been prepared, and the reference is on the host."""
    sample, rows, usual = batch.sample, batch.independent_rows, np.asarray(reference.shares, np.float64)
    plain = softmax(scale(centre(sample.logits), reference.temperature))
    corrected, top = reweighted(plain, reference.class_weights), (np.arange(len(sample)), plain.argmax(axis=1))
    shares = estimate_shares(corrected, usual)
    posterior = reweighted(corrected, shares / usual)
    noise = rows, float((shares**2 / (usual + 1 / reference.rows)).sum() / reference.rows)
    drift = of_logits = reference.logit_view.drift(
        views.logit_measurements(plain, reference.columns), posterior, *noise
    )
    features_broken = False
    if sample.features is not None and reference.projection is not None and reference.feature_view is not None:
        measurements = views.feature_measurements(*project(reference.projection, sample.features))
        of_features = reference.feature_view.drift(measurements, posterior, *noise)
        has_parted = reference.feature_view.has_parted_from_logits(measurements, posterior)
        features_broken = has_parted or (of_logits < 1 and of_features > _FEATURES_ALONE)
        drift = max(of_logits, of_features)
    class_drift = _class_drift(reference, corrected.mean(axis=0) - usual, rows)
    inputs_moved = (of_logits if features_broken else drift) > 1
    if told is not None:  # If the told shares do not explain the probabilities, the inputs must.
        posterior, shares = reweighted(corrected, told / usual), told
        amplified = max(1.0, float((told**2 / (usual + 1 / reference.rows)).sum()))
        unexplained = _class_drift(reference, posterior.mean(axis=0) - told, rows) / amplified
        inputs_moved, drift = inputs_moved or unexplained > 1, max(drift, unexplained)
    kind: Kind = "inputs" if inputs_moved else "classes" if class_drift > 1 else "none"
    confidence = (corrected if kind == "none" else posterior)[top]
    accuracy, heuristic_error = confidence.mean() + reference.accuracy_offset, 0.0
    if_shares_held = accuracy
    if inputs_moved:
        accuracy = (
            reweighted(corrected, restoring_weights(corrected, usual if told is None else told))[top].mean()
            + reference.accuracy_offset
        )
        if_shares_held = accuracy
        if told is None:
            # Restoring the old shares is too gloomy if they moved, and a cut on entropy (Garg et al.) sometimes is.
            by_entropy = (
                reference.accuracy + np.mean(views.entropy(plain) <= reference.entropy_cut) - reference.below_cut
            )
            by_entropy -= _ENTROPY_OPTIMISM * max(0, plain[top].mean() - by_entropy)
            accuracy = min(max(accuracy, by_entropy), plain[top].mean())
        loss = abs(reference.accuracy - accuracy)
        heuristic_error = _LEAST_ERROR + loss * _ERROR_PER_LOSS["unknown" if told is None else "told"]
    variance = accuracy * (1 - min(accuracy, 1)) * (len(sample) / (rows * batch.rows) + noise[1]) + 1 / rows**2
    errors = float(np.clip(accuracy, 0, 1)), 1.96 * float(np.sqrt(variance)), float(heuristic_error)
    return Findings(
        kind, features_broken, drift, class_drift, shares, told is not None, *errors, rows, float(if_shares_held)
    )


def _advice(findings: Findings) -> str:
    if findings.features_broken:
        return (
            "Check that the features come from the same encoder, in the same order of rows and columns. Until then, "
            "use adapt, which stops trusting them."
        )
    if findings.kind == "none":
        return "Keep using the calibrator as it is."
    void = "Sets and thresholds no longer keep their promise; for that, fit again on new labelled rows."
    if findings.kind == "classes":
        return f"Use adapt, which corrects for the new shares. {void}"
    better = "a few labels" if findings.shares_were_told else "the class shares, if you know them, or a few labels"
    return f"Use adapt to bring confidence in line with accuracy; it does better with {better}. {void}"


def describe_drift(reference: Reference, batch: Batch, findings: Findings, novelty: np.ndarray) -> Drift:
    reach = findings.sampling_error + findings.heuristic_error
    # Rows that all lean to one class may be sure and wrong, or the shares may have moved. The interval allows both.
    lowest = min(
        findings.accuracy - reach,
        findings.accuracy_if_shares_held - findings.sampling_error - _LEAST_ERROR * (findings.kind == "inputs"),
    )
    return Drift(
        kind="inputs" if findings.features_broken else findings.kind,
        accuracy=findings.accuracy,
        accuracy_interval=(max(0.0, lowest), min(1.0, findings.accuracy + reach)),
        class_shares=findings.shares / findings.shares.sum(),
        novel_share=max(0.0, float(np.mean(novelty > _NOVEL_FROM) - (1 - _NOVEL_FROM)) / _NOVEL_FROM),
        features_broken=findings.features_broken,
        input_drift=findings.input_drift,
        class_drift=findings.class_drift,
        calibration_accuracy=float(reference.accuracy),
        rows=batch.rows,
        advice=_advice(findings),
    )
