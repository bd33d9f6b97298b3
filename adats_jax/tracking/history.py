"""The records that `Tracker.history` gives."""

import math
from collections.abc import Sequence
from typing import Any

from adats_jax.inputs.periods import Period
from adats_jax.monitoring.selection import CONTRADICTING_ERRORS, WELL_REPRESENTED
from adats_jax.tracking.accuracy import estimate_accuracies
from adats_jax.tracking.summary import PeriodSummary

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


def period_records(
    periods: Sequence[Period], summaries: Sequence[PeriodSummary], drifts: Sequence[dict[str, Any] | None]
) -> list[dict[str, Any]]:
    accuracies = estimate_accuracies(summaries) if summaries else []
    return [
        {
            "period": period,
            "rows": summary.rows,
            "labelled": summary.labelled,
            "represented": summary.represented,
            "accuracy": accuracy,
            "accuracy_interval": interval,
            **{name: getattr(summary, name) for name in _SHOWN},
            "coverage": _coverage(summary),
            "set_size": summary.set_size,
            "class_shares": summary.class_shares,
            "drift": _kind(summary, drift),
            "input_drift": drift and drift["inputs"],
            "class_drift": drift and drift["classes"],
        }
        for period, summary, drift, (accuracy, interval) in zip(periods, summaries, drifts, accuracies, strict=True)
    ]
