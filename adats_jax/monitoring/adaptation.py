"""Adapting to drift: a bias for each class and one more temperature, on top of a fitted calibrator."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from adats_jax.inputs.per_class import ABSENT_SHARE
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring.batch import Batch
from adats_jax.monitoring.detection import KINDS, Detection
from adats_jax.monitoring.estimated_accuracy import AccuracyEstimate, estimate_accuracy
from adats_jax.monitoring.experts import ANCHOR_WEIGHT, Examples, ExpertFamily
from adats_jax.monitoring.label_shift import restoring_weights
from adats_jax.monitoring.labelled import accuracy_from_labels, labels_show_harm, representation
from adats_jax.monitoring.periods import Periods
from adats_jax.monitoring.reference import Reference
from adats_jax.numerics.effective_size import effective_weights
from adats_jax.numerics.nearest_softmax import matching_factor
from adats_jax.numerics.softmax import FAR, Logits, PerRow, at_labels, log_softmax, scale, softmax
from adats_jax.runtime.records import Stored, float32, weights_record

_TEMPERATURES = (0.25, 16.0)  # The range that is searched.
_BISECTIONS = 12  # Enough to find T to 0.1%.
# Standard deviations of the priors that the labels choose among, from next to no change to a large one.
_SLOPE_DEVIATIONS = (0.03, 0.15, 0.5)
_BIAS_DEVIATIONS = (0.001, 0.3, 1.0, 2.5)
_TRUSTED_WIDTH = 0.1  # An accuracy whose interval is this wide counts as much as the confidence that was learnt.
_ABSENT_BIAS = -1e4  # For a class whose share is given as 0. No logit outweighs it, and files hold finite numbers only.


@weights_record
class Adjustment:
    """Turns logits s into (s + bias) / temperature.

    A calibrator that must keep the predicted class cannot add a bias, so it uses the s / T that is nearest to that.
    """

    temperature: Float[Stored, ""]
    bias: Float[Stored, " classes"] | None = None
    temperature_without_features: Float[Stored, ""] | None = None  # If set, it takes the place of the method.
    labelled_kind: Float[Stored, ""] | None = None  # If it learnt from labels: what had moved, as an index of KINDS.
    changes_class: Float[Stored, ""] | None = None  # 1 if `temperature_without_features` takes a true bias.

    @property
    def changes_nothing(self) -> bool:
        return bool(self.temperature == 1) and self.bias is None and self.temperature_without_features is None

    def __call__(self, logits: Logits, temperature: PerRow, correction: Logits | None) -> tuple[PerRow, Logits | None]:
        if correction is not None:
            biased = correction if self.bias is None else correction + self.bias
            return temperature * self.temperature, biased / self.temperature
        if self.bias is not None:
            scaled = scale(logits, temperature)
            temperature = temperature / matching_factor(scaled, softmax(scaled + self.bias))
        return temperature * self.temperature, None


def _label_shift_bias(reference: Reference, found: Detection) -> np.ndarray:
    """log(new share / old share) for each class, shrunk towards 0 by its sampling variance (empirical Bayes)."""
    old_shares = np.asarray(reference.class_shares)
    ratios = np.log(found.class_shares / old_shares)
    noise = 1 / (reference.effective_size * old_shares)
    if not found.shares_are_known:
        # A probability that varies less than the label would carries that much less information about the share.
        information = np.clip(reference.variances / (old_shares * (1 - old_shares) + 1e-9), 0.05, 1)
        noise = (noise + 1 / (found.weights.sum() * np.maximum(found.class_shares, old_shares))) / information
    signal = max(0.0, float(np.average(ratios**2 - noise, weights=old_shares)))
    return float32(ratios * signal / (signal + noise))


def _biased(logs: Logits, bias: np.ndarray | None, keeps_class: bool) -> Logits:
    """Log-probabilities with the bias added; or, to keep the predicted class, rescaled to come nearest to that."""
    if bias is None:
        return logs
    if keeps_class:
        return logs * matching_factor(logs, softmax(logs + bias))[:, None]
    return logs + bias


def _mean_confidence(logs: Logits, rows: ClassifierOutputs) -> float:
    """The mean probability that `logs` give to the class that the classifier itself predicted."""
    return float(np.average(at_labels(softmax(logs), rows.logits.argmax(axis=1)), weights=rows.row_weights))


def _temperature_for(logs: Logits, rows: ClassifierOutputs, accuracy: float) -> float:
    """The temperature at which the mean confidence is `accuracy`."""
    low, high = _TEMPERATURES
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        if _mean_confidence(logs / middle, rows) > accuracy:
            low = middle
        else:
            high = middle
    return (low * high) ** 0.5


def _temperature_without_labels(logs: Logits, rows: ClassifierOutputs, estimate: AccuracyEstimate) -> float:
    """The temperature that lowers the mean confidence towards the estimated accuracy.

    It never raises confidence, and it leaves a gap of under one standard error alone.
    """
    gap = _mean_confidence(logs, rows) - estimate.value
    variance = (estimate.sampling_error / 2) ** 2
    if gap > variance**0.5:
        return _temperature_for(logs, rows, estimate.value + variance / gap)
    return 1.0


def _shows_damage(reference: Reference) -> bool:
    """Whether moved inputs should be taken to lower accuracy.

    A network's inputs that move are usually degraded ones. A table's rows have mostly just moved.
    """
    if len(reference.class_shares) == 2:  # Damage then looks just like other shares, or like a harder segment.
        return False
    return reference.projection is None or reference.projection.is_embedding


def can_trust_shares(found: Detection) -> bool:
    """Whether the class shares are sure enough to correct for.

    The scores of two classes, with no features, are much the same under other shares and in another segment of the
    rows. Correcting a segment's probabilities for shares that have not moved can double its NLL.
    """
    can_tell = len(found.class_shares) > 2 or (found.has_features and not found.features_broken)
    return found.shares_are_known or (found.shares_explain and can_tell)


def _without_absent_classes(bias: np.ndarray | None, found: Detection) -> np.ndarray | None:
    """The bias, changed to rule out each class whose share the user gave as 0."""
    is_absent = found.shares_are_known & (found.class_shares <= ABSENT_SHARE)
    if not is_absent.any():
        return bias
    of_present = 0 if bias is None else bias
    return float32(np.where(is_absent, _ABSENT_BIAS, of_present))


def distrusts_features(batch: Batch, found: Detection) -> bool:
    """Whether one temperature should take the place of the method."""
    return found.features_broken or (found.kind == "scores" and batch.mismatched is not None)


def _learn_from_labels(
    reference: Reference, batch: Batch, logs_of: Callable[[ClassifierOutputs], np.ndarray], keeps_class: bool
) -> tuple[float, np.ndarray]:
    """A further temperature, and the bias to add before it.

    One softmax regression is fitted for each prior, and they are averaged by their marginal likelihood.
    """
    assert batch.labelled is not None
    labelled = batch.labelled
    found = representation(batch, reference)
    logs = logs_of(labelled)
    weights = effective_weights(found.weights[:, 0], labelled.groups)
    targets = float32(labelled.labels[:, None] == np.arange(labelled.num_classes))
    left_out = np.flatnonzero(found.is_left_out)
    if len(left_out):  # Rows unlike any labelled one are held near the probabilities that they have.
        anchors = logs_of(batch.sample.take(left_out))
        shares = batch.sample.row_weights[left_out]
        logs = np.r_[logs, anchors]
        targets = np.r_[targets, softmax(anchors)]
        weights = np.r_[weights, ANCHOR_WEIGHT * weights.sum() * shares / shares.sum()]
    bias_deviations = _BIAS_DEVIATIONS[:1] if keeps_class else _BIAS_DEVIATIONS
    priors = np.array(list(itertools.product(_SLOPE_DEVIATIONS, bias_deviations)))
    family = ExpertFamily(np.asarray(reference.class_shares), width=1, deviations=priors)
    examples = Examples(logs=logs, covariates=np.ones((len(logs), 1), np.float32), targets=targets, weights=weights)
    belief, evidence = family.update(family.prior, examples)
    parameters = np.asarray(softmax(evidence)) @ belief.means
    temperature = 1 / np.clip(1 + parameters[0], 1 / _TEMPERATURES[1], 1 / _TEMPERATURES[0])
    return temperature, temperature * family.coefficients(parameters[None], 1)[0, 0]


def fit_adjustment(
    reference: Reference,
    batch: Batch,
    found: Detection,
    predict: Callable[[ClassifierOutputs], np.ndarray],
    keeps_class: bool,
) -> Adjustment | None:
    """The correction for the drift that was `found`, or None if nothing needs to change.

    It first corrects what can be corrected without labels, and then refines that with any labels that the batch has.
    `predict` gives the probabilities that are to be adjusted.
    """
    kind = found.kind
    sample = batch.sample
    fallback = reference.temperature if distrusts_features(batch, found) else None
    bias = _label_shift_bias(reference, found) if kind == "classes" and can_trust_shares(found) else None
    bias = _without_absent_classes(bias, found)
    temperature = 1.0

    def logs_of(rows: ClassifierOutputs) -> np.ndarray:
        """The rows' log-probabilities, with the bias and the temperature that have been found so far."""
        logs = np.log(np.maximum(predict(rows), np.exp(float32(-FAR))))
        return float32(np.maximum(log_softmax(_biased(logs, bias, keeps_class)), -FAR) / temperature)

    if kind in ("inputs", "scores") and found.shares_are_known and not keeps_class:
        restoring = restoring_weights(predict(sample), sample.row_weights, found.class_shares)
        bias = _without_absent_classes(float32(np.log(restoring)), found)
    elif kind == "inputs" and (found.shares_are_known or _shows_damage(reference)):
        temperature = _temperature_without_labels(logs_of(sample), sample, estimate_accuracy(reference, found))

    # Labels are learnt from even where they are no alarm, since an ordinary period may be some way off too.
    strict = dataclasses.replace(reference, periods=Periods())
    if batch.labelled is None or (kind == "none" and not labels_show_harm(batch, predict(batch.labelled), strict)):
        is_needless = kind == "none" and bias is None and fallback is None
        if is_needless:
            return None
        return Adjustment(temperature=float32(temperature), bias=bias, temperature_without_features=fallback)

    learnt_temperature, learnt_bias = _learn_from_labels(reference, batch, logs_of, keeps_class)
    if not keeps_class:
        bias = float32(temperature * learnt_bias + (0 if bias is None else bias))
    temperature *= learnt_temperature
    if keeps_class:  # The likeliest temperature can leave confidence off accuracy, with no bias to make up for it.
        logs = logs_of(sample)
        accuracy, (low, high) = accuracy_from_labels(batch, reference)
        trust = 1 / (1 + ((high - low) / _TRUSTED_WIDTH) ** 2)
        wanted_confidence = trust * accuracy + (1 - trust) * _mean_confidence(logs, sample)
        temperature *= _temperature_for(logs, sample, wanted_confidence)
    return Adjustment(
        temperature=float32(temperature),
        bias=bias,
        temperature_without_features=fallback,
        labelled_kind=float32(KINDS.index(kind)),
    )
