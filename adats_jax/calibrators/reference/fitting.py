"""Step 4 of a fit: record what later rows will be compared with. It is the same for every method."""

import dataclasses

import numpy as np

from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.reference.multilabel import fit_label_reference
from adats_jax.calibrators.reference.period_fitting import fit_periods
from adats_jax.calibrators.reference.reference import fit_reference
from adats_jax.calibrators.serving.linear_head import LinearHead, fit_linear_head, unchecked
from adats_jax.calibrators.task import Stream, Task
from adats_jax.limits import MAX_FLAGGED_CLASSES

_WIDEST_ARRAY = 256  # Of unnamed columns that `monitor` names. Few tables are wider, and most embeddings are.


def _head(task: Task) -> LinearHead | None:
    if task.projection is None:
        return None
    encoding = task.preprocessing.encoding
    if encoding is not None and not encoding.keeps_every_value:  # The classifier saw what the calibrator does not.
        return unchecked(task.sample.clean, task.temperature)
    clean = dataclasses.replace(task.sample.clean, logits=task.uncalibrated.logits)
    augmented = task.sample.augmented if task.preprocessing.floor is None else ()  # A floor is not linear.
    rng = np.random.default_rng([task.seed, Stream.HEAD])
    return fit_linear_head(clean, augmented, task.temperature, not task.is_table, rng)


def _reference(task: Task, head: LinearHead | None) -> AnyReference | None:
    rows = task.unmasked_sample
    if rows.multilabel and rows.num_classes > MAX_FLAGGED_CLASSES:
        return None
    rng = np.random.default_rng([task.seed, Stream.REFERENCE])
    reference = fit_label_reference(task, rng) if rows.multilabel else fit_reference(task, rng)
    if not task.will_monitor:
        return reference
    # A plain array of many similar columns may still be a table. What no linear head reads is taken for one.
    may_be_table = head is not None and not head.is_linear and len(head.weights) <= _WIDEST_ARRAY
    return dataclasses.replace(reference, periods=fit_periods(reference, task, task.is_table or may_be_table, rng))


def head_and_reference(task: Task) -> tuple[LinearHead | None, AnyReference | None]:
    """The check that a later row's features belong with its logits, and what `monitor` compares later rows with."""
    if "reference" not in task.cache:
        head = _head(task)
        task.cache["reference"] = head, _reference(task, head)
    return task.cache["reference"]
