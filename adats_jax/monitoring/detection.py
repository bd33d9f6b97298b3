"""Has anything moved since calibration: the class shares, the inputs, or the features alone?"""

from typing import Literal, NamedTuple, get_args

import numpy as np
from jax.tree_util import Partial

from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring import covariate_shift
from adats_jax.monitoring.label_shift import estimate_shares, reweighted
from adats_jax.monitoring.reference import AnyReference, Reference
from adats_jax.numerics.projection import project
from adats_jax.runtime.chunks import map_rows

Kind = Literal["none", "classes", "inputs"]
KINDS = get_args(Kind)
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
    class_shares: np.ndarray
    weights: np.ndarray  # The rows' weights, which add up to the effective sample size.
    # The rest are not set in a multi-label task.
    shares_are_known: bool = False
    has_embedding: bool = False  # Whether the rows came with features that are a network's, and not a table's.
    plain: np.ndarray = np.zeros(0)  # The probabilities after temperature scaling.
    entropy: np.ndarray = np.zeros(0)  # The entropy of `plain`.
    corrected: np.ndarray = np.zeros(0)  # `plain`, reweighted by the reference's class weights.
    reference_variance: float = 0.0  # What the reference's own noise adds to the variance of a standardised mean.


def kind_of_drift(inputs_moved: bool, class_drift: float) -> Kind:
    """Moved inputs come first, since they also move the mean probabilities that `class_drift` tests."""
    if inputs_moved:
        return "inputs"
    return "classes" if class_drift > 1 else "none"


def _variance_inflation(reference: Reference, shares: np.ndarray) -> float:
    """By how much reweighting the calibration rows to these shares raises the variance of their means."""
    return float((shares**2 / (reference.class_shares + 1 / reference.effective_size)).sum())


def _class_drift(reference: Reference, probabilities: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> float:
    """A chi-squared statistic of the mean probabilities against `shares`, divided by its critical value."""
    size = weights.sum()
    reference_size = float(reference.effective_size)
    difference = np.average(probabilities, axis=0, weights=weights) - shares
    # Half a row is added to each variance, since a rare class's mean is far from Gaussian.
    variances = (reference.variances + 0.5 / min(size, reference_size)) * (1 / size + 1 / reference_size)
    return float(np.mean(difference**2 / variances) / covariate_shift.chi_squared_limit(len(difference) - 1))


def feature_drift(
    reference: AnyReference,
    sample: ClassifierOutputs,
    posterior: np.ndarray,
    reference_variance: float,
    logit_drift: float,
    class_drift: float,
) -> tuple[float, bool]:
    """How far the features have moved, and whether they no longer belong with the logits."""
    assert sample.groups is not None
    weights = sample.row_weights
    test = reference.feature_test
    if sample.features is None or reference.projection is None or test is None:
        return 0.0, False
    measurements = covariate_shift.feature_measurements(*project(reference.projection, sample.features))
    residual_drift = test.drift(measurements, posterior, weights, reference_variance)
    # With nothing broken, a table's rows may move to where its columns are far off, or relate differently to the
    # logits. But then the logits move too.
    is_table = not reference.projection.is_embedding
    is_broken = False
    if logit_drift < 1 or not is_table:
        is_broken = test.has_lost_correlation(measurements, posterior, weights, sample.groups)
    score_drift = max(logit_drift, class_drift) if is_table else logit_drift
    if score_drift < 1 and residual_drift > _FEATURES_ALONE:
        is_broken |= test.distance(measurements, posterior, weights) > _FEATURES_ALONE_DISTANCE
    constant_drift = covariate_shift.constant_column_drift(
        reference.projection, sample.features, weights, float(reference.effective_size)
    )
    return max(residual_drift, constant_drift), is_broken


def detect_drift(reference: Reference, sample: ClassifierOutputs, known_shares: np.ndarray | None) -> Detection:
    """Test a sample against the reference, for moved inputs, moved class shares and broken features.

    `sample` is a `Batch`'s, already preprocessed. Both it and the reference hold NumPy arrays.
    """
    weights = sample.row_weights
    old_shares = np.asarray(reference.class_shares, np.float64)
    plain, entropy = map_rows(Partial(covariate_shift.probabilities_and_entropy, reference.temperature), sample.logits)
    corrected = reweighted(plain, np.asarray(reference.class_weights))
    shares = estimate_shares(corrected, weights, old_shares)
    posterior = reweighted(corrected, shares / old_shares)
    reference_size = float(reference.effective_size)
    reference_variance = _variance_inflation(reference, shares) / reference_size

    of_logits = covariate_shift.logit_measurements(plain, entropy, reference.columns)
    logit_drift = reference.logit_test.drift(of_logits, posterior, weights, reference_variance)
    unexplained = 0.0
    if known_shares is not None:  # If the known shares do not explain the probabilities, the inputs must have moved.
        shares = known_shares
        explained = reweighted(corrected, known_shares / old_shares)
        inflation = max(1, _variance_inflation(reference, shares))
        unexplained = _class_drift(reference, explained, weights, shares) / inflation
    class_drift = _class_drift(reference, corrected, weights, old_shares)
    of_features, features_broken = feature_drift(
        reference, sample, posterior, reference_variance, logit_drift, class_drift
    )

    inputs_moved = max(logit_drift, unexplained, 0 if features_broken else of_features) > 1
    return Detection(
        kind=kind_of_drift(inputs_moved, class_drift),
        features_broken=features_broken,
        input_drift=max(logit_drift, unexplained, of_features),
        class_drift=class_drift,
        class_shares=shares / shares.sum(),
        shares_are_known=known_shares is not None,
        has_embedding=sample.features is not None and bool(reference.projection and reference.projection.is_embedding),
        plain=plain,
        entropy=entropy,
        corrected=corrected,
        weights=weights,
        reference_variance=reference_variance,
    )
