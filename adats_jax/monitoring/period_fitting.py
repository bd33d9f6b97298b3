"""Learning what ordinary periods are like, for tasks of one label a row and of several."""

import numpy as np

from adats_jax.inputs.anonymity import blurred_weights, capped_weights, without_rare_classes
from adats_jax.inputs.owners import Owners
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring.attribution import fit_attribution
from adats_jax.monitoring.columns import VIEWS
from adats_jax.monitoring.covariate_shift import feature_measurements
from adats_jax.monitoring.ordinary import Timeline
from adats_jax.monitoring.periods import Periods
from adats_jax.monitoring.reference import MAX_ROWS, AnyReference, sample_size
from adats_jax.numerics.projection import Projected
from adats_jax.numerics.softmax import at_labels, one_hot, softmax


def _of_yes(values: np.ndarray) -> np.ndarray:
    """A column for each class; or in a multi-label task, for the yes of each label."""
    return values[..., 1] if values.ndim == 3 else values


def _mean_of_known(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, the mean over its cells that have a label."""
    is_known = (labels >= 0).reshape(len(labels), -1)
    return (values.reshape(is_known.shape) * is_known).sum(axis=1) / is_known.sum(axis=1).clip(1)


def _surprises(rows: ClassifierOutputs, corrected: np.ndarray) -> np.ndarray:
    """What happened less what was expected, in the order of `Periods.outcomes`."""
    hits = one_hot(rows.labels, corrected.shape[-1])
    of_classes = _of_yes((hits - corrected) * (rows.labels >= 0)[..., None])
    is_correct = corrected.argmax(axis=-1) == rows.labels
    return np.column_stack([of_classes, _mean_of_known(is_correct - corrected.max(axis=-1), rows.labels)])


def _gains(rows: ClassifierOutputs, corrected: np.ndarray) -> np.ndarray:
    """How much likelier each row's label is after calibration than before, in nats."""
    labels = rows.labels.clip(0)
    ratios = (at_labels(corrected, labels) + 1e-6) / (at_labels(softmax(rows.logits), labels) + 1e-6)
    return (np.log(ratios) * (rows.labels >= 0)).reshape(len(labels), -1).sum(axis=1, keepdims=True)


def fit_periods(
    reference: AnyReference,
    outputs: ClassifierOutputs,
    projected: Projected | None,
    owners: Owners,
    rng: np.random.Generator,
    *,
    calibration_rows: int,
    is_table: bool,
) -> Periods:
    """Learn how periods vary. `outputs` are the `calibration_rows` or a sample of them, in their own order."""
    values_in_a_row = outputs.logits[0].size + VIEWS * is_table * (outputs.feature_width or 0)
    timeline = Timeline.of(outputs, sample_size(values_in_a_row, MAX_ROWS), calibration_rows, rng)
    rows = outputs.take(timeline.rows)
    corrected = reference.corrected(rows.logits)
    posterior = _of_yes(corrected)
    scores = reference.score_measurements(rows.logits)
    found = {
        "logits": timeline.variation(reference.logit_test.residuals(scores, posterior)),
        "classes": timeline.variation(posterior),
        "outcomes": timeline.variation(_surprises(rows, corrected)),
        "gain": timeline.variation(_gains(rows, corrected)),
    }
    if projected is None or reference.feature_test is None or rows.features is None:
        return Periods(**found, attribution=None)

    projected = projected.take(timeline.rows)
    residuals = reference.feature_test.residuals(feature_measurements(*projected), posterior)
    owners = owners.take(timeline.rows)
    shown = without_rare_classes(rows.labels, corrected.shape[-1], owners)
    first_label = shown.reshape(len(shown), -1)[:, 0]
    weights = blurred_weights(capped_weights(rows.row_weights, first_label, owners), first_label, owners)
    classes = _of_yes(one_hot(shown, corrected.shape[-1]))
    attribution = fit_attribution(rows.features, projected, scores, classes, weights, timeline, is_table, rng)
    return Periods(**found, features=timeline.variation(residuals), attribution=attribution)
