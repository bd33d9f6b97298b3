"""The page of `adats track --report`."""

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.report.history_tables import accuracy_table, binary_table, segment_tables
from adats_jax.report.history_verdict import History, Watched, history_verdict, is_binary
from adats_jax.report.table import Table


def _tables(history: History) -> list[Table]:
    newest_first = history[::-1]
    leading = [binary_table(newest_first)] if is_binary(history) else []
    return [*segment_tables(history), *leading, accuracy_table(newest_first, has_ece=True)]


def history_page(history: History, calibrator: Calibrator, watched: Watched, folder: str) -> bytes:
    from adats_jax.report.page import Report, render_page
    from adats_jax.report.plots.history import history_plots

    names = calibrator.class_names or [f"class {index}" for index in range(calibrator.num_classes)]
    report = Report(
        title="Calibration over time",
        verdict=history_verdict(history, watched),
        cautions=[],
        tables=_tables(history) if history else [],
        plots=history_plots(history, names, watched) if history else [],
        plots_are_of="Each point is a period. The newest ones are estimates that will move as their labels arrive.",
        summaries={calibrator.method: calibrator.summary.findings},
        config={"folder": folder, "model": watched.model, "coverage": watched.coverage, "recall": watched.recall},
        tables_guide="The newest period comes first. With few labels, noise alone gives an ECE of several points.",
        figures_first=True,
    )
    return render_page(report)
