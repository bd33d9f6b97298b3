"""The records that `Tracker.history` gives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.inputs.periods import Period
from adats_jax.inputs.schema import Schema
from adats_jax.limits import POOLED_PERIODS
from adats_jax.monitoring.segments import CONFIDENCE, judge_segments
from adats_jax.monitoring.selection import CONTRADICTING_ERRORS, WELL_REPRESENTED
from adats_jax.numerics.tally import Tally
from adats_jax.tracking.accuracy import estimate_accuracies
from adats_jax.tracking.summary import PeriodSummary, tested_columns, whole_period

_SHOWN = ("confidence_before", "confidence_after", "nll_before", "nll_after", "ece_before", "ece_after")
_FIT_ERROR = 0.02  # A fit on a thousand rows may miss their accuracy by this much, with no drift.


def _coverage(summary: PeriodSummary) -> float | None:
    """Where labels stand for few rows, the estimate is mostly the calibrator's own claim."""
    if summary.coverage is None or summary.represented < WELL_REPRESENTED:
        return None
    return min(1.0, max(0.0, summary.coverage))


def _kind(summary: PeriodSummary, drift: dict[str, Any] | None) -> str | None:
    kind = None if drift is None else drift["kind"]
    if kind in (None, "none") and summary.residual is not None and summary.residual_variance is not None:
        error = math.sqrt(summary.residual_variance + summary.outcome_variance / summary.represented)
        return "labels" if abs(summary.residual) > CONTRADICTING_ERRORS * error + _FIT_ERROR else kind
    return kind


def _records(summaries: Sequence[PeriodSummary]) -> list[dict[str, Any]]:
    """For a series of whole periods, or of one segment's parts of them."""
    return [
        {
            "rows": summary.rows,
            "labelled": summary.labelled,
            "represented": summary.represented,
            "accuracy": accuracy,
            "accuracy_interval": interval,
            **{name: getattr(summary, name) for name in _SHOWN},
            "coverage": _coverage(summary),
            "set_size": summary.set_size,
            "class_shares": summary.class_shares,
        }
        for summary, (accuracy, interval) in zip(
            summaries, estimate_accuracies(summaries) if summaries else [], strict=True
        )
    ]


def _judged(recent: Sequence[dict[str, Any]], schema: Schema) -> list[dict[str, Any]]:
    """The segments of the last of the `recent` periods, by their labels in all of those."""
    classes = np.array([schema.positive_column, CONFIDENCE])[tested_columns(schema.num_classes)]
    totals = np.zeros((len(recent[-1]), len(Tally._fields), len(classes)))
    for place, name in enumerate(recent[-1]):
        totals[place] += sum(np.array(one[name]["tally"] or 0) for one in recent if name in one)
    return judge_segments(classes, Tally(*totals.transpose(1, 0, 2)), schema.class_names)


def _segment_records(periods: Sequence[dict[str, Any]], schema: Schema) -> list[dict[str, Any]]:
    """From what is stored of each period's segments, by name."""
    series = {
        name: iter(_records([PeriodSummary(**one[name]["summary"]) for one in periods if name in one]))
        for name in {name for one in periods for name in one}
    }
    return [
        {
            name: next(series[name]) | judged
            for name, judged in zip(
                one, _judged(periods[max(0, end - POOLED_PERIODS) : end], schema) if one else [], strict=True
            )
        }
        for end, one in enumerate(periods, 1)
    ]


def period_records(
    periods: Sequence[Period], stored: Sequence[dict[str, Any]], drifts: Sequence[dict[str, Any] | None], schema: Schema
) -> list[dict[str, Any]]:
    summaries = list(map(whole_period, stored))
    segments = _segment_records([one.get("segments", {}) for one in stored], schema)
    return [
        {
            "period": period,
            **record,
            "drift": _kind(summary, drift),
            "input_drift": drift and drift["inputs"],
            "class_drift": drift and drift["classes"],
            **({"segments": own} if own else {}),
        }
        for period, summary, drift, record, own in zip(
            periods, summaries, drifts, _records(summaries), segments, strict=True
        )
    ]
