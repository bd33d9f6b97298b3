"""Checking that a tracker's labels have their classes in the order of the scores.

It reads all the labels of the periods that changed, and not only the new ones: corrections are all mistakes, and alone
they would look like labels of the wrong class.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from adats_jax.drift.tracking.learning.label_weights import LabelWeights
from adats_jax.drift.tracking.storage.period_rows import PeriodRows, unit_codes
from adats_jax.inputs.meaning.agreement import Reading, check_class_order
from adats_jax.inputs.meaning.refutation import sample_by_class
from adats_jax.inputs.record import ClassifierOutputs

_ENOUGH_LABELS = 2000  # Labels that more would be needed to refute are hardly better in another order.


class PeriodLabels(NamedTuple):
    """A bounded sample of a period's labelled rows."""

    logs: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    groups: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, rows: PeriodRows, weights: LabelWeights) -> "PeriodLabels":
        labelled = rows.is_labelled
        sampling_weights = weights.sample.sampling_weights
        columns = (
            rows.frozen_logs,
            rows.labels[labelled],
            rows.predicted[labelled],
            rows.groups[labelled],
            sampling_weights,
        )
        counted = np.flatnonzero(sampling_weights)
        chosen = counted[sample_by_class(rows.labels[labelled][counted], rows.frozen_logs.shape[1])]
        return cls(*(column[chosen] for column in columns))


def _look_misread(labels: PeriodLabels) -> bool:
    """Whether these are mostly mistakes."""
    return bool(np.mean(labels.labels == labels.predicted) < 0.5)


def _joined(parts: Iterable[PeriodLabels]) -> PeriodLabels:
    return PeriodLabels(*map(np.concatenate, zip(*parts, strict=True)))


def check_periods_labels(changed: list[PeriodLabels], others: Iterable[PeriodLabels], reading: Reading) -> None:
    """Refuse the labels of the `changed` periods, taken together.

    A few labels a day prove nothing alone. So for as long as they look misread, those of `others` are added.
    """
    if not any(len(part.labels) for part in changed):
        return
    pooled = _joined(changed)
    remaining = iter(others)
    while len(pooled.labels) < _ENOUGH_LABELS and _look_misread(pooled) and (more := next(remaining, None)):
        pooled = _joined([pooled, more])
    logs, labels, _, groups, weights = pooled
    outputs = ClassifierOutputs(logs.astype(np.float32), labels, groups=unit_codes(groups), weights=weights)
    check_class_order(outputs, reading)
