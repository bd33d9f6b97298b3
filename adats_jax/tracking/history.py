"""The records that `Tracker.history` gives."""

from collections.abc import Sequence
from typing import Any

from adats_jax.inputs.periods import Period
from adats_jax.tracking.accuracy import estimate_accuracies
from adats_jax.tracking.summary import PeriodSummary

_SHOWN = ("confidence_before", "confidence_after", "nll_before", "nll_after", "ece_before", "ece_after")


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
            "coverage": None if summary.coverage is None else min(1.0, max(0.0, summary.coverage)),
            "set_size": summary.set_size,
            "class_shares": summary.class_shares,
            "drift": drift and drift["kind"],
            "input_drift": drift and drift["inputs"],
            "class_drift": drift and drift["classes"],
        }
        for period, summary, drift, (accuracy, interval) in zip(periods, summaries, drifts, accuracies, strict=True)
    ]
