"""The report of `adats track`: a tracker's history in words, as a table and as a page."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.limits import POOLED_PERIODS
from adats_jax.monitoring.segments import large_enough_to_show, segments_verdict, worst_first
from adats_jax.monitoring.selection import WELL_REPRESENTED
from adats_jax.report.table import Cell, Number, Table

History = Sequence[dict[str, Any]]
_MOVED = {
    None: "It has too few rows to test for drift.",
    "none": "Its rows are like the calibration rows.",
    "classes": "Its class shares have moved since calibration.",
    "inputs": "Its inputs have moved since calibration.",
    "labels": "The labels up to it contradict the original fit.",
}


def has_drifted(history: History, last_begun: Any) -> bool:
    """In the last period that could be tested, or by the newest trusted labels.

    The period that was begun last counts too, so that one with a mistaken later date cannot hide it.
    """
    tested = [one for one in history if one["drift"] is not None]
    newest = tested[-1:] + [one for one in tested if one["period"] == last_begun]
    labelled = [one for one in history if one["represented"]][-1:]
    return any(one["drift"] != "none" for one in newest) or any(one["drift"] == "labels" for one in labelled)


def _coverage_so_far(history: History, target: float) -> str:
    """The mean over periods, whose errors are independent, as a sentence."""
    known = [one for one in history if one["coverage"] is not None]
    if not known:
        return ""
    shares = np.array([one["rows"] for one in known]) / sum(one["rows"] for one in known)
    covered = shares @ [one["coverage"] for one in known]
    ends = np.array([one["coverage_interval"] for one in known])
    reach = np.linalg.norm(shares * np.abs(ends.T - [one["coverage"] for one in known]).max(axis=0))
    low = max(0, covered - reach)
    high = min(1, covered + reach)
    return f" {target * 100:g}% sets covered {covered:.1%} (95% interval {low:.1%} to {high:.1%})."


def _waiting(history: History) -> list[str]:
    held = [one for one in history if one["waiting"]]
    if not held:
        return []
    count = f"{len(held):,} periods are" if len(held) > 1 else "1 period is"
    return [
        f"{count} held back, as the labels so far may be no fair sample. Period {held[-1]['period']} waits for "
        f"{held[-1]['waiting']}. Rows from --ask count at once."
    ]


def _mean(history: History, field: str) -> float | None:
    known = [one for one in history if one[field] is not None]
    return float(np.average([one[field] for one in known], weights=[one["rows"] for one in known])) if known else None


def _newest_with_segments(history: History) -> dict[str, Any] | None:
    """The newest period that has segments and trusted labels, or else just segments. Tiny segments are left out."""
    shown = [one | {"segments": large_enough_to_show(one["segments"])} for one in history if "segments" in one]
    having = [one for one in shown if one["segments"]]
    return next(reversed([one for one in having if one["represented"]] or having), None)


def history_verdict(history: History, coverage: float) -> list[str]:
    if not history:
        return ["No rows have been observed yet."]
    last = history[-1]
    scored = [one for one in history if one["nll_after"] is not None]
    low, high = last["accuracy_interval"]
    labels = sum(one["labelled"] for one in history)
    if not scored:
        first = "No usable labels have arrived, so the calibrator is the original fit, and accuracy is only a guess."
        return [first, f"The last period is {last['period']}. {_MOVED[last['drift']]}", *_waiting(history)]
    before = _mean(history, "nll_before")
    after = _mean(history, "nll_after")
    verdict = [
        f"In period {last['period']} the classifier's accuracy was about {last['accuracy']:.1%} (95% interval "
        f"{low:.1%} to {high:.1%}). {_MOVED[last['drift']]}",
        f"{len(scored):,} of {len(history):,} periods have labels that count; {labels:,} have come in all. "
        f"By those that count, NLL as served was {after:.3f}, against {before:.3f} for the original fit."
        + _coverage_so_far(history, coverage),
        *_waiting(history),
    ]
    if scored[-1] is not last and scored[-1]["drift"] == "labels":
        verdict.append(f"The newest labels that count are of period {scored[-1]['period']}. {_MOVED['labels']}")
    if (represented := np.mean([one["represented"] for one in scored])) < WELL_REPRESENTED:
        verdict.append(
            f"The labels stand for only {represented:.0%} of the rows, so little is known of the rest. Label some "
            "rows from --ask too."
        )
    if judged := _newest_with_segments(history):
        about = (
            f"That is by the labels of up to {POOLED_PERIODS} periods to {judged['period']}, as their rows were served."
        )
        verdict.append(f"{segments_verdict(judged['segments'])} {about}")
    return verdict


def _number(value: float | None, digits: int, factor: float = 1) -> Number | None:
    return None if value is None else Number(factor * value, digits)


def _labels(record: dict[str, Any]) -> str:
    return f"{record['labelled']:,}" + ", held" * bool(record.get("waiting"))


def _interval(ends: tuple[float, float] | None) -> str | None:
    return ends and f"{100 * ends[0]:.1f} to {100 * ends[1]:.1f}"


def history_table(history: History, has_ece: bool = False) -> Table:
    rows: list[list[Cell]] = [
        [
            *(str(one["period"]), f"{one['rows']:,}", _labels(one), _number(one["accuracy"], 1, 100)),
            _interval(one["accuracy_interval"]),
            *(_number(one[name], 3) for name in ("nll_before", "nll_after")),
            *(_number(one[name], 1, 100) for name in (*("ece_before", "ece_after") * has_ece, "coverage")),
            _interval(one["coverage_interval"]),
            one["drift"],
        ]
        for one in history
    ]
    columns = ["Period", "Rows", "Labels", "Accuracy %", "Interval", "NLL before", "after"]
    columns += [*("ECE % before", "after") * has_ece, "Coverage %", "Interval", "Moved"]
    guide = "Before is the original fit, and after is what was served. Scores from a few labels are noisy."
    return Table("history", "History", guide, columns, rows, text_columns=1)


def segment_tables(history: History) -> list[Table]:
    if (period := _newest_with_segments(history)) is None:
        return []
    segments = period["segments"]
    table = history_table(
        [
            segments[name] | {"period": name, "drift": "yes" if segments[name]["is_off"] else "no"}
            for name in worst_first(segments)
        ]
    )
    guide = f"The worst come first. Off is beyond chance, by the labels of up to {POOLED_PERIODS} periods."
    return [
        Table(
            "segments",
            f"Segments in period {period['period']}",
            guide,
            ["Segment", *table.columns[1:-1], "Off"],
            table.rows,
            1,
        )
    ]


def history_page(history: History, calibrator: Calibrator, coverage: float, folder: str) -> bytes:
    from adats_jax.report.history_plots import history_plots
    from adats_jax.report.page import Report, render_page

    names = calibrator.class_names or [f"class {index}" for index in range(calibrator.num_classes)]
    report = Report(
        title="Calibration over time",
        verdict=history_verdict(history, coverage),
        cautions=[],
        tables=[*segment_tables(history), history_table(history[::-1], has_ece=True)] if history else [],
        plots=history_plots(history, names, coverage) if history else [],
        plots_are_of="Each point is a period. The newest ones are estimates that will move as their labels arrive.",
        summaries={calibrator.method: str(calibrator.summary)},
        config={"folder": folder, "coverage": coverage},
        tables_guide="The newest period comes first. With few labels, noise alone gives an ECE of several points.",
        figures_first=True,
    )
    return render_page(report)
