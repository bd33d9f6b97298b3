"""Putting a tracker's labels through the check that all labels pass.

It reads all the labels of the periods that changed, and not only the new ones: corrections are all mistakes, and alone
they would look like labels of the wrong class.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from adats_jax.inputs.agreement import Reading, check_agreement
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.refutation import sample_by_class
from adats_jax.tracking.label_weights import LabelWeights
from adats_jax.tracking.period_rows import PeriodRows, unit_codes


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
        stands_for = weights.sample.stands_for
        columns = rows.frozen_logs, rows.labels[labelled], rows.predicted[labelled], rows.groups[labelled], stands_for
        counted = np.flatnonzero(stands_for)
        chosen = counted[sample_by_class(rows.labels[labelled][counted], rows.frozen_logs.shape[1])]
        return cls(*(column[chosen] for column in columns))


def check_periods_labels(periods: Mapping[int, PeriodLabels], waiting: Collection[int], reading: Reading) -> None:
    """Refuse the labels of these periods, taken together. Those that wait are no fair sample, and teach nothing yet."""
    trusted = [labels for period, labels in periods.items() if period not in waiting and len(labels.labels)]
    if trusted:
        logs, labels, predicted, groups, weights = map(np.concatenate, zip(*trusted, strict=True))
        outputs = ClassifierOutputs(logs.astype(np.float32), labels, groups=unit_codes(groups), weights=weights)
        check_agreement(outputs, reading, predicted)
