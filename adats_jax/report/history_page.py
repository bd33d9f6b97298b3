"""The report of `adats track`: a tracker's history in words, as a table and as a page."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.limits import POOLED_PERIODS
from adats_jax.monitoring.segments import large_enough_to_show, segments_verdict, worst_first
from adats_jax.monitoring.selection import WELL_REPRESENTED
from adats_jax.report.table import Cell, Number, Table, percent_cell

History = Sequence[dict[str, Any]]
_MOVED = {
    None: "That period has too few rows to test for drift.",
    "none": "That period's rows are like the calibration rows.",
    "classes": "That period's class shares have moved since calibration.",
    "inputs": "That period's inputs have moved since calibration.",
    "labels": "The labels up to that period contradict the original fit.",
}


def has_drifted(history: History, last_begun: Any) -> bool:
    """Whether there is drift in the last period that could be tested, or in the newest trusted labels.

    The period that was begun last counts too, so that one with a mistaken later date cannot hide it.
    """
    tested = [one for one in history if one["drift"] is not None]
    newest = tested[-1:] + [one for one in tested if one["period"] == last_begun]
    labelled = [one for one in history if one["represented"]][-1:]
    return any(one["drift"] != "none" for one in newest) or any(one["drift"] == "labels" for one in labelled)


def _coverage_so_far(history: History, target: float) -> str:
    """A sentence on the mean coverage over periods. Their errors are taken to be independent."""
    known = [one for one in history if one["coverage"] is not None]
    if not known:
        return ""
    shares = np.array([one["rows"] for one in known]) / sum(one["rows"] for one in known)
    coverages = np.array([one["coverage"] for one in known])
    covered = shares @ coverages
    ends = np.array([one["coverage_interval"] for one in known])
    margins = np.abs(ends.T - coverages).max(axis=0)
    margin = np.linalg.norm(shares * margins)
    low = max(0, covered - margin)
    high = min(1, covered + margin)
    return (
        f" The {target * 100:g}% prediction sets covered the true class in {covered:.1%} of rows (95% interval "
        f"{low:.1%} to {high:.1%})."
    )


def _waiting(history: History) -> list[str]:
    held = [one for one in history if one["waiting"]]
    if not held:
        return []
    count = f"{len(held):,} periods are" if len(held) > 1 else "1 period is"
    return [
        f"{count} held back, as the labels so far may not be a fair sample. Period {held[-1]['period']} waits for "
        f"{held[-1]['waiting']}."
    ]


def _mean(history: History, field: str) -> float | None:
    known = [one for one in history if one[field] is not None]
    if not known:
        return None
    return float(np.average([one[field] for one in known], weights=[one["rows"] for one in known]))


def _newest_with_segments(history: History) -> dict[str, Any] | None:
    """The newest period that has segments and trusted labels, or else just segments. Tiny segments are left out."""
    shown = [one | {"segments": large_enough_to_show(one["segments"])} for one in history if "segments" in one]
    having = [one for one in shown if one["segments"]]
    candidates = [one for one in having if one["represented"]] or having
    return candidates[-1] if candidates else None


def _next_step(history: History, represented: float) -> str:
    """What to do. `represented` is the share of rows that the usable labels stand for, and 0 if there are none."""
    if any(one["waiting"] for one in history):
        return "Wait for the late labels, or label some rows that --ask picks, which count at once."
    if represented < WELL_REPRESENTED:
        return "Label some rows that --ask picks, so that the tracker has a fair sample to learn from."
    return "Keep serving the tracker's current calibrator, and keep giving it labels."


def history_verdict(history: History, coverage: float) -> list[str]:
    """What to do next, and then what the history shows, a paragraph at a time."""
    if not history:
        return ["No rows have been observed yet."]
    last = history[-1]
    scored = [one for one in history if one["nll_after"] is not None]
    low, high = last["accuracy_interval"]
    labels = sum(one["labelled"] for one in history)
    if not scored:
        return [
            _next_step(history, represented=0),
            "No usable labels have arrived, so the calibrator is the original fit, and accuracy is only a guess.",
            f"The last period is {last['period']}. {_MOVED[last['drift']]}",
            *_waiting(history),
        ]
    represented = float(np.mean([one["represented"] for one in scored]))
    before = _mean(history, "nll_before")
    after = _mean(history, "nll_after")
    verdict = [
        _next_step(history, represented),
        f"In period {last['period']} the classifier's accuracy was about {last['accuracy']:.1%} (95% interval "
        f"{low:.1%} to {high:.1%}). {_MOVED[last['drift']]}",
        f"{len(scored):,} of {len(history):,} periods have labels that can be used; {labels:,} have come in all. "
        f"On the usable ones, the NLL (lower is better) was {after:.3f} as served, against {before:.3f} for the "
        f"original fit.{_coverage_so_far(history, coverage)}",
        *_waiting(history),
    ]
    if scored[-1] is not last and scored[-1]["drift"] == "labels":
        verdict.append(f"The newest usable labels are of period {scored[-1]['period']}. {_MOVED['labels']}")
    if represented < WELL_REPRESENTED:
        verdict.append(f"The labels stand for only {represented:.0%} of the rows, so little is known of the rest.")
    judged = _newest_with_segments(history)
    if judged:
        about = (
            f"That is for the probabilities as served, by the labels of up to {POOLED_PERIODS} periods that end with "
            f"period {judged['period']}."
        )
        verdict.append(f"{segments_verdict(judged['segments'])} {about}")
    return verdict


def _number(value: float | None, digits: int) -> Number | None:
    return None if value is None else Number(value, digits)


def _labels(record: dict[str, Any]) -> str:
    count = f"{record['labelled']:,}"
    return f"{count}, held" if record.get("waiting") else count


def _interval(ends: tuple[float, float] | None) -> str | None:
    return None if ends is None else f"{100 * ends[0]:.1f} to {100 * ends[1]:.1f}"


def history_table(history: History, has_ece: bool = False) -> Table:
    ece_fields = ["ece_before", "ece_after"] if has_ece else []
    rows: list[list[Cell]] = [
        [
            str(one["period"]),
            f"{one['rows']:,}",
            _labels(one),
            percent_cell(one["accuracy"], 1),
            _interval(one["accuracy_interval"]),
            _number(one["nll_before"], 3),
            _number(one["nll_after"], 3),
            *(percent_cell(one[field], 1) for field in ece_fields),
            percent_cell(one["coverage"], 1),
            _interval(one["coverage_interval"]),
            one["drift"],
        ]
        for one in history
    ]
    columns = ["Period", "Rows", "Labels", "Accuracy %", "Interval", "NLL before", "after"]
    if has_ece:
        columns += ["ECE % before", "after"]
    columns += ["Coverage %", "Interval", "Moved"]
    guide = "Before is the original fit, and after is what was served. Scores from a few labels are noisy."
    return Table("history", "History", guide, columns, rows, text_columns=1)


def segment_tables(history: History) -> list[Table]:
    """The table of the newest period's segments, if there are any. It has the columns of the history."""
    period = _newest_with_segments(history)
    if period is None:
        return []
    segments = period["segments"]
    as_periods = [
        segments[name] | {"period": name, "drift": "yes" if segments[name]["is_off"] else "no"}
        for name in worst_first(segments)
    ]
    table = history_table(as_periods)
    title = f"Segments in period {period['period']}"
    guide = f"The worst come first. Off means miscalibrated beyond chance, on up to {POOLED_PERIODS} periods' labels."
    columns = ["Segment", *table.columns[1:-1], "Off"]
    return [Table("segments", title, guide, columns, table.rows, text_columns=1)]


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
        summaries={calibrator.method: calibrator.summary.findings},
        config={"folder": folder, "coverage": coverage},
        tables_guide="The newest period comes first. With few labels, noise alone gives an ECE of several points.",
        figures_first=True,
    )
    return render_page(report)
