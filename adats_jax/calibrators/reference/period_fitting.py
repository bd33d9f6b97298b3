"""Learning what ordinary periods are like, for tasks of one label a row and of several."""

import numpy as np

from adats_jax.calibrators.privacy.anonymity import storable_weights, without_rare_classes
from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.reference.periods import Periods
from adats_jax.calibrators.reference.reference import MAX_ROWS, sample_size
from adats_jax.calibrators.task import Task
from adats_jax.inputs.dependence.row_order import in_order_of_time
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import at_labels, of_yes, one_hot, softmax
from adats_jax.runtime.records import float64
from adats_jax.statistics.attribution import fit_attribution
from adats_jax.statistics.column_views import VIEWS
from adats_jax.statistics.covariate_shift import feature_measurements
from adats_jax.statistics.ordinary_periods import Timeline


def _mean_of_known(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, the mean over its cells that have a label."""
    is_known = (labels >= 0).reshape(len(labels), -1)
    return (values.reshape(is_known.shape) * is_known).sum(axis=1) / is_known.sum(axis=1).clip(1)


def _surprises(rows: ClassifierOutputs, corrected: np.ndarray) -> np.ndarray:
    """What happened less what was expected, in the order of `Periods.outcomes`."""
    hits = one_hot(rows.labels, corrected.shape[-1])
    of_classes = of_yes((hits - corrected) * (rows.labels >= 0)[..., None])
    is_correct = corrected.argmax(axis=-1) == rows.labels
    return np.column_stack([of_classes, _mean_of_known(is_correct - corrected.max(axis=-1), rows.labels)])


def _gains(rows: ClassifierOutputs, corrected: np.ndarray) -> np.ndarray:
    """How much likelier each row's label is after calibration than before, in nats."""
    labels = rows.labels.clip(0)
    ratios = (at_labels(corrected, labels) + 1e-6) / (at_labels(softmax(rows.logits), labels) + 1e-6)
    return (np.log(ratios) * (rows.labels >= 0)).reshape(len(labels), -1).sum(axis=1, keepdims=True)


def fit_periods(reference: AnyReference, task: Task, is_table: bool, rng: np.random.Generator) -> Periods:
    """Learn how periods vary, from consecutive stretches of the task's rows."""
    outputs = task.unmasked_sample
    values_in_a_row = outputs.logits[0].size + VIEWS * is_table * (outputs.feature_width or 0)
    drawn = np.sort(rng.permutation(len(outputs))[: sample_size(values_in_a_row, MAX_ROWS)])
    chosen = in_order_of_time(outputs.labels)[drawn]
    rows = outputs.take(chosen)
    assert rows.groups is not None
    timeline = Timeline(float64(rows.row_weights), rows.groups, task.rows.clean.rows_before_sampling)
    _, corrected, scores = reference.measure(rows.logits)
    posterior = of_yes(corrected)
    found = {
        "logits": timeline.variation(reference.logit_test.residuals(scores, posterior)),
        "classes": timeline.variation(posterior),
        "outcomes": timeline.variation(_surprises(rows, corrected)),
        "gain": timeline.variation(_gains(rows, corrected)),
    }
    if task.projected is None or reference.feature_test is None or rows.features is None:
        return Periods(**found, attribution=None)

    projected = task.projected.take(chosen)
    residuals = reference.feature_test.residuals(feature_measurements(*projected), posterior)
    owners = task.owners.take(chosen)
    shown = without_rare_classes(rows.labels, corrected.shape[-1], owners)
    weights = storable_weights(rows.row_weights, shown, owners)
    classes = of_yes(one_hot(shown, corrected.shape[-1]))
    attribution = fit_attribution(rows.features, projected, scores, classes, weights, timeline, is_table, rng)
    return Periods(**found, features=timeline.variation(residuals), attribution=attribution)
