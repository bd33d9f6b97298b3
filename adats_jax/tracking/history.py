"""The records that `Tracker.history` gives."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.inputs.columns import category_key
from adats_jax.inputs.periods import Period
from adats_jax.inputs.schema import Schema
from adats_jax.limits import POOLED_PERIODS
from adats_jax.monitoring.covariate_shift import FALSE_ALARMS
from adats_jax.monitoring.rates import interval
from adats_jax.monitoring.segments import CONFIDENCE, judge_segments
from adats_jax.monitoring.selection import WELL_REPRESENTED
from adats_jax.numerics.tally import Tally, errors_by_chance
from adats_jax.tracking.period_accuracy import estimate_accuracies
from adats_jax.tracking.period_summary import PeriodSummary, tested_columns, whole_period

_SHOWN = ("confidence_before", "confidence_after", "nll_before", "nll_after", "ece_before", "ece_after")
_ENOUGH_LABELS = 300  # Pooling more would keep the alarm on for long after one bad day.
_FIT_ERROR = 0.03  # A fit on a thousand rows may miss their accuracy by this much, with no drift.


def _coverage(summary: PeriodSummary) -> dict[str, Any]:
    """Where labels stand for few rows, the estimate is mostly the calibrator's own claim."""
    if summary.coverage is None or summary.represented < WELL_REPRESENTED:
        return {"coverage": None, "coverage_interval": None}
    ends = interval(summary.coverage, summary.coverage_noise, summary.represented)
    return {"coverage": min(1.0, max(0.0, summary.coverage)), "coverage_interval": ends}


def _are_contradicted(recent: Sequence[PeriodSummary]) -> bool:
    """By the last period's labels; or, if those are few, by their accuracy together with that of the ones before."""
    if recent[-1].residual is None or recent[-1].is_contradicted:
        return recent[-1].is_contradicted
    labels = surplus = 0.0
    for one in reversed(recent):
        if one.residual is not None and labels < _ENOUGH_LABELS:
            size = 1 / (one.noise + 4 * one.outcome_variance + 1e-9)
            labels = labels + size
            surplus = surplus + size * one.residual
    return abs(surplus / labels) > errors_by_chance(FALSE_ALARMS, 1) * (4 * labels) ** -0.5 + _FIT_ERROR


def _kind(recent: Sequence[PeriodSummary], drift: dict[str, Any] | None) -> str | None:
    kind = None if drift is None else drift["kind"]
    return "labels" if kind in (None, "none") and _are_contradicted(recent) else kind


def _records(summaries: Sequence[PeriodSummary]) -> list[dict[str, Any]]:
    """For a series of whole periods, or of one segment's parts of them."""
    return [
        {
            "rows": summary.rows,
            "labelled": summary.labelled + summary.held_back,
            "represented": summary.represented,
            "accuracy": accuracy,
            "accuracy_interval": ends,
            **{name: getattr(summary, name) for name in _SHOWN},
            **_coverage(summary),
            "set_size": summary.set_size,
            "class_shares": summary.class_shares,
        }
        for summary, (accuracy, ends) in zip(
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


def _respelled(periods: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each segment under its first spelling. Two that a stored period holds apart stay so there."""
    first: dict[str, str] = {}
    respelled: list[dict[str, Any]] = []
    for segments in periods:
        respelled.append({})
        for name, stored in segments.items():
            usual = first.setdefault(category_key(name), name)
            respelled[-1][name if usual in segments or usual in respelled[-1] else usual] = stored
    return respelled


def _segment_records(periods: Sequence[dict[str, Any]], schema: Schema) -> list[dict[str, Any]]:
    """From what is stored of each period's segments, by name."""
    summaries = collections.defaultdict(list)
    for segments in periods:
        for name, stored in segments.items():
            summaries[name].append(PeriodSummary(**stored["summary"]))
    series = {name: iter(_records(own)) for name, own in summaries.items()}
    records = []
    for end, segments in enumerate(periods, 1):
        judged = _judged(periods[max(0, end - POOLED_PERIODS) : end], schema) if segments else []
        records.append({name: next(series[name]) | one for name, one in zip(segments, judged, strict=True)})
    return records


def period_records(periods: Sequence[tuple[Period, Any, Any, str | None]], schema: Schema) -> list[dict[str, Any]]:
    """From each period, its stored summary, its drift and what it waits for."""
    summaries = [whole_period(stored) for _, stored, _, _ in periods]
    records = _records(summaries)
    segments = _segment_records(_respelled([stored.get("segments", {}) for _, stored, _, _ in periods]), schema)
    return [
        {
            "period": period,
            **record,
            "waiting": waiting,
            "drift": _kind(summaries[max(0, end - 2 * POOLED_PERIODS) : end], drift),
            "input_drift": drift and drift["inputs"],
            "class_drift": drift and drift["classes"],
            **({"segments": own} if own else {}),
        }
        for end, ((period, _, drift, waiting), record, own) in enumerate(
            zip(periods, records, segments, strict=True), 1
        )
    ]
