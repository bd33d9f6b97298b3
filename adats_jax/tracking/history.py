"""The records that `Tracker.history` gives."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.inputs.columns import category_key
from adats_jax.inputs.periods import Period
from adats_jax.inputs.schema import Schema
from adats_jax.limits import POOLED_PERIODS
from adats_jax.monitoring.ordinary import FALSE_ALARMS
from adats_jax.monitoring.rates import interval
from adats_jax.monitoring.segments import CONFIDENCE, judge_segments
from adats_jax.monitoring.selection import WELL_REPRESENTED
from adats_jax.numerics.tally import Tally, errors_by_chance
from adats_jax.tracking.period_accuracy import estimate_accuracies
from adats_jax.tracking.period_summary import PeriodSummary, tested_columns, whole_period

_SHOWN = ("confidence_before", "confidence_after", "nll_before", "nll_after", "ece_before", "ece_after")
_ENOUGH_LABELS = 300  # Pooling more would keep the alarm on for long after one bad day.
_FIT_ERROR = 0.03  # A fit on a thousand rows may miss their accuracy by this much, with no drift.


class StoredPeriod(NamedTuple):
    period: Period
    summary: dict[str, Any]  # From `stored_summary`.
    drift: dict[str, Any] | None  # From `drift_of`.
    waiting: str | None  # What its labels are held back for, in words.


def _coverage(summary: PeriodSummary) -> dict[str, Any]:
    """The sets' coverage and its interval.

    Both are None where labels stand for few rows, since the estimate would be mostly the calibrator's own claim.
    """
    if summary.coverage is None or summary.represented < WELL_REPRESENTED:
        return {"coverage": None, "coverage_interval": None}
    ends = interval(summary.coverage, summary.coverage_noise, summary.represented)
    return {"coverage": min(1.0, max(0.0, summary.coverage)), "coverage_interval": ends}


def _are_contradicted(recent: Sequence[PeriodSummary]) -> bool:
    """Whether the last period's labels contradict the frozen calibrator.

    If they are few, their accuracy is pooled with that of the periods before.
    """
    if recent[-1].residual is None or recent[-1].is_contradicted:
        return recent[-1].is_contradicted
    labels = 0.0  # The number of independent labels that these periods' are worth.
    surplus = 0.0  # Right answers among those, beyond what the confidences expect.
    for one in reversed(recent):
        if one.residual is not None and labels < _ENOUGH_LABELS:
            size = 1 / (one.noise + 4 * one.outcome_variance + 1e-9)
            labels += size
            surplus += size * one.residual
    standard_error = (4 * labels) ** -0.5  # At an accuracy of 50%, where it is largest.
    return abs(surplus / labels) > errors_by_chance(FALSE_ALARMS, 1) * standard_error + _FIT_ERROR


def _kind(recent: Sequence[PeriodSummary], drift: dict[str, Any] | None) -> str | None:
    kind = None if drift is None else drift["kind"]
    return "labels" if kind in (None, "none") and _are_contradicted(recent) else kind


def _records(summaries: Sequence[PeriodSummary]) -> list[dict[str, Any]]:
    """A record for each of a series of whole periods, or of one segment's parts of them."""
    if not summaries:
        return []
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
        for summary, (accuracy, ends) in zip(summaries, estimate_accuracies(summaries), strict=True)
    ]


def _judged(recent: Sequence[dict[str, Any]], schema: Schema) -> list[dict[str, Any]]:
    """Test each segment of the last of the `recent` periods, on its labels in all of those periods."""
    classes = np.array([schema.positive_column, CONFIDENCE])[tested_columns(schema.num_classes)]
    totals = np.zeros((len(recent[-1]), len(Tally._fields), len(classes)))
    for place, name in enumerate(recent[-1]):
        tallies = [period[name]["tally"] for period in recent if name in period]
        totals[place] += sum(np.array(one) for one in tallies if one)
    return judge_segments(classes, Tally(*totals.transpose(1, 0, 2)), schema.class_names)


def _respelled(periods: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The periods' segments, each renamed to the spelling that it had when it first came.

    Two spellings that one stored period holds as separate segments stay separate in that period.
    """
    first: dict[str, str] = {}
    respelled: list[dict[str, Any]] = []
    for segments in periods:
        own: dict[str, Any] = {}
        for name, stored in segments.items():
            usual = first.setdefault(category_key(name), name)
            is_taken = usual in segments or usual in own
            own[name if is_taken else usual] = stored
        respelled.append(own)
    return respelled


def _segment_records(periods: Sequence[dict[str, Any]], schema: Schema) -> list[dict[str, Any]]:
    """For each period, its segments' records by name, from what is stored of them."""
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


def period_records(periods: Sequence[StoredPeriod], schema: Schema) -> list[dict[str, Any]]:
    """A tracker's history: one record for each period, earliest first."""
    summaries = [whole_period(stored.summary) for stored in periods]
    figures = _records(summaries)
    segments = _segment_records(_respelled([stored.summary.get("segments", {}) for stored in periods]), schema)
    records = []
    for index, stored in enumerate(periods):
        recent = summaries[max(0, index + 1 - 2 * POOLED_PERIODS) : index + 1]
        record = {
            "period": stored.period,
            **figures[index],
            "waiting": stored.waiting,
            "drift": _kind(recent, stored.drift),
            "input_drift": None if stored.drift is None else stored.drift["inputs"],
            "class_drift": None if stored.drift is None else stored.drift["classes"],
        }
        if segments[index]:
            record["segments"] = segments[index]
        records.append(record)
    return records
