"""Adapting to drift: a bias for each class and one more temperature, on top of a fitted calibrator."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from adats_jax.calibrators.methods import DEFAULT_METHOD, may_change_class
from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.reference.periods import Periods
from adats_jax.calibrators.reference.reference import Reference
from adats_jax.calibrators.scaling import FreeTemperature, OneTemperature
from adats_jax.calibrators.serving.corrections import Adjustment
from adats_jax.calibrators.serving.inference import make_predictor
from adats_jax.calibrators.state import State
from adats_jax.drift.experts import ANCHOR_WEIGHT, Examples, ExpertFamily
from adats_jax.drift.monitoring.batch import Batch
from adats_jax.drift.monitoring.detection import KINDS, Detection, detect
from adats_jax.drift.monitoring.estimated_accuracy import AccuracyEstimate, estimate_accuracy
from adats_jax.drift.monitoring.labelled import accuracy_from_labels, labels_show_harm
from adats_jax.errors import warn
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import ABSENT_SHARE
from adats_jax.numerics.nearest_softmax import matching_factor
from adats_jax.numerics.softmax import FAR, Logits, at_labels, log_softmax, softmax
from adats_jax.runtime.records import float32
from adats_jax.statistics.bias import class_phrase, gap_sizes
from adats_jax.statistics.effective_size import effective_weights
from adats_jax.statistics.label_shift import restoring_weights
from adats_jax.statistics.tally import SIGNIFICANCE, errors_by_chance

_WHAT_MOVED = {
    "none": "no drift in their logits",
    "classes": "other class shares",
    "inputs": "moved inputs",
    "scores": "another classifier's scores",
}
_NEEDS_SHARES = (
    "adapt changed nothing: it cannot tell other class shares from another segment of the rows. Give it "
    "class_shares (--class-shares), or some labels"
)
_TEMPERATURES = (0.25, 16.0)  # The range that is searched.
_BISECTIONS = 12  # Enough to find T to 0.1%.
# Standard deviations of the priors that the labels choose among, from next to no change to a large one.
_SLOPE_DEVIATIONS = (0.03, 0.15, 0.5)
_BIAS_DEVIATIONS = (0.001, 0.3, 1.0, 2.5)
_TRUSTED_WIDTH = 0.1  # An accuracy whose interval is this wide counts as much as the confidence that was learnt.
_ABSENT_BIAS = -1e4  # For a class whose share is given as 0. No logit outweighs it, and files hold finite numbers only.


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
    found = batch.representation
    assert found is not None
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


def served_probabilities(state: State, rows: ClassifierOutputs) -> np.ndarray:
    """Shaped like the logits. The head is left out: the rows are preprocessed, and what it finds is in their batch."""
    served = make_predictor(dataclasses.replace(state, head=None), "probabilities").on_checked(rows)["probabilities"]
    return np.stack([1 - served, served], axis=-1) if rows.multilabel else served


def adjustment_for(state: State, reference: Reference, batch: Batch, found: Detection) -> Adjustment | None:
    """The correction for this drift, on top of the original fit; None if none is due. `batch` is preprocessed."""
    scaler = OneTemperature(reference.temperature) if distrusts_features(batch, found) else state.scaler
    predict = functools.partial(served_probabilities, State(scaler, state.summary, state.schema))
    adjustment = fit_adjustment(reference, batch, found, predict, state.scaler.keeps_class)
    if adjustment is None or state.scaler.keeps_class or adjustment.temperature_without_features is None:
        return adjustment
    return dataclasses.replace(adjustment, changes_class=float32(1))


def _free_to_change_class(state: State) -> State:
    """If the method may change the predicted class, let `adapt` do so, even if the fit was one temperature."""
    if may_change_class(state.summary.method) and type(state.scaler) is OneTemperature:
        return dataclasses.replace(state, scaler=FreeTemperature(state.scaler.temperature))
    return state


def _unreached_shares(adapted: State, batch: Batch, found: Detection) -> str:
    """A warning if the given class shares cannot be reached without changing a predicted class; otherwise ""."""
    if not (found.shares_are_known and adapted.model.keeps_class):
        return ""
    probabilities = served_probabilities(dataclasses.replace(adapted, preprocessing=Preprocessing()), batch.sample)
    means = np.average(probabilities, axis=0, weights=found.weights)
    shares = found.class_shares
    errors = np.sqrt(np.maximum(means, shares) / found.weights.sum())
    is_off = np.abs(means - shares) > errors_by_chance(SIGNIFICANCE, len(means)) * errors
    sizes = gap_sizes(shares, means) * is_off
    if sizes.max() <= 1:
        return ""
    label = int(np.argmax(np.where(sizes > 1, means / shares, 0)))
    return (
        f"It keeps the predicted class, so {class_phrase(label, adapted.schema.class_names)} still gets a "
        f"mean probability of {means[label]:.3g}, and not {shares[label]:.3g}; {DEFAULT_METHOD} can reach that."
    )


def _describe_adaptation(batch: Batch, found: Detection, adjustment: Adjustment) -> str:
    labels = "no" if batch.labelled is None else f"{len(batch.labelled):,}"
    sentences = [f"Adapted to {batch.rows:,} rows with {_WHAT_MOVED[found.kind]}, using {labels} labels."]
    if adjustment.changes_nothing:
        sentences.append("They give no ground for a change, so its probabilities stay as they were.")
    if found.shares_are_known:
        sentences.append("The class shares were given.")
    if adjustment.temperature_without_features is not None:
        sentences.append("Their features look broken, so it no longer reads features.")
    return " ".join(sentences)


def adapt_to_batch(state: State, batch: Batch, class_shares: Any) -> State:
    """The state adapted to a batch. It starts from the original fit, whatever `adapt` or a tracker had added."""
    if state.tracked is not None:
        warn("adapt starts from the original fit, so the result has nothing of what the tracker learnt")
    state = _free_to_change_class(state)
    reference, batch, found = detect(state, batch, class_shares)
    assert isinstance(reference, Reference)
    adjustment = adjustment_for(state, reference, batch, found)
    adapted = dataclasses.replace(state, adjustment=adjustment, tracked=None)

    if found.kind == "classes" and batch.labelled is None and not can_trust_shares(found):
        warn(_NEEDS_SHARES)
    account = ""
    if adjustment is not None:
        account = _describe_adaptation(batch, found, adjustment)
        if shortfall := _unreached_shares(adapted, batch, found):
            warn(shortfall)
            account += f" {shortfall}"
    return adapted.with_account(account).as_stored()
