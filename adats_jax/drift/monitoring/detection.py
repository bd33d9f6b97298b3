"""Has anything moved since calibration: the class shares, the inputs, or the classifier's scores alone?"""

from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.reference.reference import Measured
from adats_jax.calibrators.state import State
from adats_jax.drift.monitoring.batch import Batch, Column, preprocessed
from adats_jax.errors import InputError
from adats_jax.inputs.per_class import check_class_shares
from adats_jax.numerics.projection import project
from adats_jax.numerics.softmax import of_yes
from adats_jax.statistics import covariate_shift
from adats_jax.statistics.attribution import Attributed, Change, JudgedPeriod
from adats_jax.statistics.covariate_shift import ResidualTest
from adats_jax.statistics.label_shift import estimate_shares, reweighted
from adats_jax.statistics.ordinary_periods import Variation

Kind = Literal["none", "classes", "inputs", "scores"]
KINDS = get_args(Kind)  # An adapted calibrator stores an index into these.
# Features are taken to come from another encoder if the logits have not moved, and yet the features' test statistic and
# effect size pass these two limits. On the development data of docs/results.md corruption moves the logits too, and a
# table's ordinary drift has an effect size of 0.5 at most.
_FEATURES_ALONE = 10.0
_FEATURES_ALONE_DISTANCE = 0.75


class Detection(NamedTuple):
    """What the tests found. If the features are broken, `kind` rests on the logits alone."""

    kind: Kind
    features_broken: bool
    input_drift: float
    class_drift: float
    moved_columns: dict[Column, float]  # Worst first, each with its drift.
    class_shares: np.ndarray
    shares_explain: bool  # Whether those shares explain the rows but for noise. If not, they are not to be trusted.
    weights: np.ndarray  # The rows' weights, which add up to the effective sample size.
    rows: int
    shares_are_known: bool
    has_features: bool
    has_embedding: bool  # Whether the rows came with features that are a network's, and not a table's.
    measured: Measured
    reference_variance: float  # What the reference's own noise adds to the variance of a standardised mean.

    @property
    def alarm(self) -> Kind:
        """The kind that users are told."""
        return "inputs" if self.features_broken else self.kind


class _ResidualDrift(NamedTuple):
    beyond_ordinary: float
    beyond_noise: float  # With no allowance for the variation between periods.


def _residual_drift(
    test: ResidualTest, variation: Variation, measurements: np.ndarray, posterior: np.ndarray, period: JudgedPeriod
) -> _ResidualDrift:
    """How far the measurements have moved, beyond what other class shares explain."""
    arguments = period.weights, period.reference_variance, period.rows
    residuals = test.residuals(measurements, posterior)
    return _ResidualDrift(test.drift(residuals, variation, *arguments), test.drift(residuals, Variation(), *arguments))


def _moved_columns(change: Change | None, columns: tuple[Column, ...]) -> dict[Column, float]:
    """The columns that moved, by the size of their change. A category has several encoded columns, and counts once."""
    moved: dict[Column, float] = {}
    if change is not None:
        for index in np.argsort(-change.effect, kind="stable")[: np.count_nonzero(change.drift > 1)].tolist():
            moved[columns[index]] = max(moved.get(columns[index], 0), float(change.drift[index]))
    return moved


class _FeatureFindings(NamedTuple):
    drift: _ResidualDrift = _ResidualDrift(0.0, 0.0)
    attributed: Attributed = Attributed(None, 0.0, 0.0)
    look_broken: bool = False


def _test_features(
    reference: AnyReference,
    batch: Batch,
    scores: np.ndarray,
    posterior: np.ndarray,
    period: JudgedPeriod,
    logits_are_as_before: bool,
) -> _FeatureFindings:
    """How far the features have moved, and whether they no longer belong with the logits."""
    sample = batch.sample
    assert sample.groups is not None
    test = reference.feature_test
    if sample.features is None or reference.projection is None or test is None:
        return _FeatureFindings()
    periods = reference.periods
    projected = project(reference.projection, sample.features)
    measurements = covariate_shift.feature_measurements(*projected)
    drift = _residual_drift(test, periods.features, measurements, posterior, period)
    attributed = Attributed(None, 0.0, 0.0)
    if periods.attribution is not None:
        attributed = periods.attribution(sample.features, projected, scores, period, batch.gaps)

    # With nothing broken, a table's rows may move to where its columns are far off, or relate differently to the
    # logits. But then the logits move too. Where each row can be checked, that is surer than a correlation.
    look_broken = False
    if batch.mismatched is None and (logits_are_as_before or reference.projection.is_embedding):
        look_broken = test.has_lost_correlation(measurements, posterior, period.weights, sample.groups)
    if logits_are_as_before and drift.beyond_ordinary > _FEATURES_ALONE:
        look_broken |= test.distance(measurements, posterior, period.weights) > _FEATURES_ALONE_DISTANCE
    return _FeatureFindings(drift, attributed, look_broken)


def _what_moved(
    findings: _FeatureFindings, mismatched: float | None, score_drift: float, feature_drift: float, class_drift: float
) -> tuple[Kind, bool]:
    """The kind of drift, and whether the features are broken. A drift above 1 is more than ordinary."""
    # Where the classifier's head is linear, the check of each row says whether it is still the same classifier.
    is_mismatched = mismatched is not None and mismatched > 0.5
    is_same_classifier = mismatched is not None and not is_mismatched
    if findings.attributed.score_drift > 1 >= findings.attributed.feature_drift and not is_same_classifier:
        return "scores", False
    features_broken = is_mismatched or findings.look_broken
    # This comes before the classes, since moved inputs also move the mean probabilities.
    if score_drift > 1 or (feature_drift > 1 and not features_broken):
        return "inputs", features_broken
    return "classes" if class_drift > 1 else "none", features_broken


def _variance_inflation(reference: AnyReference, shares: np.ndarray) -> float:
    """By how much reweighting the calibration rows to these shares raises the variance of their means."""
    return float((shares**2 / (reference.prior + 1 / reference.effective_size)).sum(axis=-1).mean())


def detect_drift(reference: AnyReference, batch: Batch, known_shares: np.ndarray | None) -> Detection:
    """Test a preprocessed batch for label shift and covariate shift. It and the reference hold NumPy arrays."""
    weights = batch.sample.row_weights
    measured = reference.measure(batch.sample.logits)
    corrected = measured.corrected

    # Label shift: estimate the class shares, and test the mean probabilities.
    shares = estimate_shares(corrected, weights, reference.prior)
    class_drift = reference.class_drift(corrected, reference.prior, weights, batch.rows)
    posterior = of_yes(reweighted(corrected, shares / reference.prior))
    reference_variance = _variance_inflation(reference, shares) / float(reference.effective_size)
    (share_changes,) = of_yes((shares - reference.prior)[None])
    period = JudgedPeriod(weights, batch.rows, share_changes, reference_variance)

    # Covariate shift: test the scores and the features for what those shares do not explain.
    scores = measured.measurements
    of_logits = _residual_drift(reference.logit_test, reference.periods.logits, scores, posterior, period)
    score_drift = of_logits.beyond_ordinary
    if known_shares is not None:  # If the known shares do not explain the probabilities, the inputs must have moved.
        shares = known_shares
        explained = reweighted(corrected, shares / reference.prior)
        unexplained = reference.class_drift(explained, shares, weights, batch.rows)
        score_drift = max(score_drift, unexplained / max(1, _variance_inflation(reference, shares)))
    findings = _test_features(reference, batch, scores, posterior, period, of_logits.beyond_noise < 1)
    moved_columns = _moved_columns(findings.attributed.columns, batch.columns)
    feature_drift = max([findings.drift.beyond_ordinary, *moved_columns.values()])

    kind, features_broken = _what_moved(findings, batch.mismatched, score_drift, feature_drift, class_drift)
    beyond_noise = max(of_logits.beyond_noise, 0 if features_broken else findings.drift.beyond_noise)
    projection = None if batch.sample.features is None else reference.projection
    return Detection(
        kind=kind,
        features_broken=features_broken,
        input_drift=max(score_drift, feature_drift, findings.attributed.score_drift if kind == "scores" else 0),
        class_drift=class_drift,
        moved_columns=moved_columns,
        class_shares=shares / shares.sum(axis=-1, keepdims=True),
        shares_explain=beyond_noise <= 1 and kind in ("none", "classes"),
        weights=weights,
        rows=batch.rows,
        shares_are_known=known_shares is not None,
        has_features=projection is not None,
        has_embedding=projection is not None and projection.is_embedding,
        measured=measured,
        reference_variance=reference_variance,
    )


def detect(state: State, batch: Batch, shares: Any) -> tuple[AnyReference, Batch, Detection]:
    """Test a batch for drift. Returns the reference in NumPy, the preprocessed batch, and what the tests found."""
    if shares is not None and state.schema.multilabel:
        raise InputError("class_shares are for one label a row, and this calibrator is multi-label")
    reference = jax.device_get(state.require_reference("monitor"))
    batch = preprocessed(state, reference, batch)
    known = check_class_shares(shares, reference.prior, state.schema.class_names)
    return reference, batch, detect_drift(reference, batch, known)
