"""The records that `Tracker.history` gives."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.drift.tracking.history.binary_figures import UNKNOWN
from adats_jax.drift.tracking.history.period_accuracy import estimate_accuracies
from adats_jax.drift.tracking.history.period_summary import PeriodSummary, tested_columns, whole_period
from adats_jax.inputs.columns import category_key
from adats_jax.inputs.periods import Period
from adats_jax.inputs.schema import Schema
from adats_jax.limits import POOLED_PERIODS
from adats_jax.statistics.bias import class_phrase
from adats_jax.statistics.ordinary_periods import FALSE_ALARMS, usual_gap
from adats_jax.statistics.rates import interval
from adats_jax.statistics.segments import CONFIDENCE, judge_segments
from adats_jax.statistics.selection_bias import WELL_REPRESENTED
from adats_jax.statistics.tally import Tally, errors_by_chance

_SHOWN = ("confidence_before", "confidence_after", "nll_before", "nll_after", "ece_before", "ece_after")
_ENOUGH_LABELS = 300  # Pooling more would keep the alarm on for long after one bad day.
_FIT_ERROR = 0.03  # A fit on a thousand rows may miss their accuracy by this much, with no drift.
_TOO_FEW = 0.6  # Below this share of what was expected, the user is asked whether the labels are final.


class StoredPeriod(NamedTuple):
    period: Period
    model: int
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


def _binary(summary: PeriodSummary) -> dict[str, Any]:
    if len(summary.class_shares) != 2:
        return {}
    figures = summary.binary or {}
    return UNKNOWN | {name: tuple(value) if name.endswith("_interval") else value for name, value in figures.items()}


def _worth(summary: PeriodSummary) -> float:
    """The number of independent labels that a period's are worth."""
    return 1 / (summary.noise + 4 * summary.outcome_variance + 1e-9)


def _doubt(recent: Sequence[PeriodSummary], schema: Schema) -> str | None:
    """In words, what the recent labels have far too few of. Drift can do that, and so can labels that are not final."""
    usable = [one for one in recent if one.residual is not None and one.label_shares]
    if not usable or usable[-1] is not recent[-1]:
        return None
    # A column for each class, and a last one for the classifier's mistakes.
    seen = np.array([[*one.label_shares, 1 - one.confidence_before - (one.residual or 0)] for one in usable])
    expected = np.array([[*one.frozen_shares, 1 - one.confidence_before] for one in usable])
    labels = np.array([min(_worth(one), one.labelled) for one in usable])
    seen, expected = labels @ seen, labels @ expected + 1e-9
    errors = (expected - seen) / np.sqrt(expected) * (seen < _TOO_FEW * expected)
    worst = int(errors.argmax())
    if errors[worst] < errors_by_chance(FALSE_ALARMS, len(errors)):
        return None
    what = "mistakes" if worst == schema.num_classes else f"rows of {class_phrase(worst, schema.class_names)}"
    return f"the labels show only {max(0, seen[worst]) / expected[worst]:.0%} of the {what} that the scores expect"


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
            labels += _worth(one)
            surplus += _worth(one) * one.residual
    noise = 1 / (4 * labels)  # At an accuracy of 50%, where it is largest.
    return bool(abs(surplus / labels) > usual_gap(noise, recent[-1].ordinary_variance, tests=1) + _FIT_ERROR)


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
            **_binary(summary),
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


def _drift_fields(drift: dict[str, Any] | None) -> dict[str, Any]:
    drift = drift or {}
    columns = dict(drift.get("columns", ()))
    return {
        "input_drift": drift.get("inputs"),
        "class_drift": drift.get("classes"),
        "features_broken": drift.get("features_broken", False),
        "moved_columns": list(columns),
        "column_drift": columns,
    }


def _records_of_one_model(periods: Sequence[StoredPeriod], schema: Schema, are_final: bool) -> list[dict[str, Any]]:
    summaries = [whole_period(stored.summary) for stored in periods]
    figures = _records(summaries)
    segments = _segment_records([stored.summary["segments"] for stored in periods], schema)
    records = []
    for index, stored in enumerate(periods):
        # A period with few labels pools them with those of up to four weeks of days.
        recent = summaries[max(0, index + 1 - 2 * POOLED_PERIODS) : index + 1]
        record = {
            "period": stored.period,
            "model": stored.model,
            **figures[index],
            "waiting": stored.waiting,
            "doubt": None if are_final else _doubt(recent[-POOLED_PERIODS:], schema),
            "drift": _kind(recent, stored.drift),
            **_drift_fields(stored.drift),
        }
        if segments[index]:
            record["segments"] = segments[index]
        records.append(record)
    return records


def period_records(periods: Sequence[StoredPeriod], schema: Schema, are_final: bool) -> list[dict[str, Any]]:
    """A tracker's history: one record for each period, earliest first. No period borrows from another model's.

    `are_final` says whether the user has stated when labels are.
    """
    segments = _respelled([stored.summary.get("segments", {}) for stored in periods])
    respelled = [
        stored._replace(summary=stored.summary | {"segments": own})
        for stored, own in zip(periods, segments, strict=True)
    ]
    runs = (list(run) for _, run in itertools.groupby(respelled, lambda stored: stored.model))
    return [record for run in runs for record in _records_of_one_model(run, schema, are_final)]
