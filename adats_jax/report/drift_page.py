"""The report of `adats monitor`: one row for each file, and the series as a figure."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from adats_jax.drift.monitoring.result import Drift
from adats_jax.errors import TooFewRows
from adats_jax.report.table import Cell, Number, Table

if TYPE_CHECKING:
    from adats_jax.report.plots.style import Plot

Series = Sequence[tuple[str, Drift | TooFewRows]]
_NAMED_TICKS = 25  # More names would overlap.


def judged_files(series: Series) -> list[tuple[str, Drift]]:
    return [(name, found) for name, found in series if isinstance(found, Drift)]


def _row(name: str, drift: Drift | TooFewRows) -> list[Cell]:
    if not isinstance(drift, Drift):
        return [name, "too few rows", f"{drift.rows:,}", None, None, None, None, None]
    moved: str = drift.kind
    if drift.moved_columns:
        moved = f"column {drift.moved_columns[0]}"
    elif drift.features_broken:
        moved = "features"
    elif drift.is_stale:
        moved = f"{drift.kind}, stale"
    low, high = drift.accuracy_interval
    return [
        name,
        moved,
        f"{drift.rows:,}",
        Number(100 * drift.accuracy, 1) if drift.has_estimate else "needs labels",
        f"{100 * low:.1f} to {100 * high:.1f}" if drift.has_estimate and high - low >= 1e-4 else None,
        Number(drift.input_drift, 1),
        Number(drift.class_drift, 1),
        Number(100 * drift.novel_share, 1),
    ]


def drift_table(series: Series) -> Table:
    columns = ["File", "Moved", "Rows", "Estimated accuracy %", "Interval", "Input drift", "Class drift", "Novel %"]
    guide = "A drift above 1 is more than ordinary. Without labels, moved inputs make the interval a rule of thumb."
    title = "Drift" if any(drift.labelled for _, drift in judged_files(series)) else "Drift, without labels"
    return Table("drift", title, guide, columns, [_row(*pair) for pair in series], text_columns=1)


def _name_files(axes: Any, series: list[tuple[str, Drift]]) -> None:
    from adats_jax.report.plots import style

    named = range(0, len(series), math.ceil(len(series) / _NAMED_TICKS))
    axes.set_xticks(named, [style.short(series[step][0].split("/")[-1]) for step in named], rotation=30, ha="right")
    axes.set_xlim(-0.6, len(series) - 0.4)


def _column_plots(series: list[tuple[str, Drift]]) -> list["Plot"]:
    from adats_jax.report.plots import columns as column_plot
    from adats_jax.report.plots import style

    drifts = [drift.column_drift for _, drift in series]
    if not column_plot.worst_columns(drifts):
        return []
    figure, (axes,) = style.panels(1, 1, 2.8)
    _name_files(axes, series)
    return [column_plot.column_plot(figure, axes, drifts)]


def _series_plot(series: list[tuple[str, Drift]]) -> "Plot":
    from adats_jax.report.plots import style

    figure, (accuracy, moved) = style.panels(2, 1, 2.8, sharex=True)
    steps = range(len(series))
    drifts = [drift for _, drift in series]
    low, high = zip(*(drift.accuracy_interval for drift in drifts), strict=True)
    accuracy.vlines(steps, [100 * end for end in low], [100 * end for end in high], style.SKY, linewidth=4)
    estimates = [100 * drift.accuracy if drift.has_estimate else math.nan for drift in drifts]
    accuracy.plot(steps, estimates, "o-", color=style.BLUE, label="estimated")
    accuracy.axhline(100 * drifts[0].calibration_accuracy, color=style.INK, linestyle=":", label="in calibration")
    moved.semilogy(
        steps, [drift.input_drift for drift in drifts], "o-", color=style.VERMILION, label="inputs or scores"
    )
    moved.semilogy(steps, [drift.class_drift for drift in drifts], "s-", color=style.GREEN, label="class shares")
    moved.axhline(1, color=style.INK, linestyle=":", label="the most in an ordinary period")
    _name_files(moved, series)
    moved.yaxis.set_major_formatter("{x:g}")
    moved.minorticks_off()
    for axes, label in ((accuracy, "accuracy, %"), (moved, "drift")):
        axes.set_ylabel(label)
        axes.legend()
    return style.Plot(
        "drift", "Estimated accuracy and drift", "The files are in the order that they were given.", figure
    )


def drift_page(series: Series, summaries: Mapping[str, str], config: Mapping[str, object]) -> bytes:
    from adats_jax.report.page import Report, render_page
    from adats_jax.report.plots.style import styled

    judged = judged_files(series)
    name, last = judged[-1]
    kinds = collections.Counter(drift.kind for _, drift in judged)
    advice, *reasons = str(last).splitlines()
    verdict = [f"{name}: {advice}", *reasons]
    if len(series) > 1:
        verdict.append(
            f"Of {len(series)} files, the inputs moved in {kinds['inputs']} and the class shares in {kinds['classes']}."
        )
        if kinds["scores"]:
            verdict.append(f"In another {kinds['scores']}, the classifier's scores changed and its features did not.")
        if kinds["labels"]:
            verdict.append(f"In another {kinds['labels']}, only the labels show that the probabilities are off.")
    with styled():
        plots = [_series_plot(judged), *_column_plots(judged)]
    about = f"Every accuracy is an estimate. {sum(drift.labelled for _, drift in judged):,} rows had a label."
    report = Report(
        title="Drift",
        verdict=verdict,
        cautions=[],
        tables=[drift_table(series)],
        plots=plots,
        plots_are_of="",
        summaries=summaries,
        config=config,
        tables_guide=about,
    )
    return render_page(report)
