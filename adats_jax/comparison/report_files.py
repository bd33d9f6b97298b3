"""A comparison's report, and its figures and tables as files for a paper."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.comparison.options import Options
from adats_jax.comparison.result import Comparison, tables_of
from adats_jax.evaluation.predictions import SetPredictions
from adats_jax.evaluation.verdict import Verdict
from adats_jax.report.comparison_tables import plain_answers
from adats_jax.report.page import Report, draw_plots, lead_plot, render_page
from adats_jax.report.plots.binary import thresholds
from adats_jax.report.plots.style import Plot
from adats_jax.report.rendering import as_latex
from adats_jax.runtime.atomic import write_atomically

_logger = logging.getLogger(__name__)


class Drawn(NamedTuple):
    """The figures that do not wait for the verdict, and what they were drawn from."""

    first_set: SetPredictions
    calibrators: dict[str, Calibrator]
    plots: list[Plot]
    images: dict[str, bytes]


def draw(sets: list[SetPredictions], calibrators: dict[str, Calibrator], options: Options) -> Drawn:
    plots = draw_plots([one.as_single_label() for one in sets], calibrators, options.bins, options.latents)
    images = {} if options.report is None else {plot.name: plot.render("png") for plot in plots}
    return Drawn(sets[0], calibrators, plots, images)


def write(comparison: Comparison, verdict: Verdict, drawn: Drawn, options: Options, config: dict[str, Any]) -> None:
    """Write the report and the figures that `options` ask for. Its `costs` have already been checked."""
    lead = lead_plot(drawn.first_set, comparison.recommended, options.bins)
    plots = drawn.plots
    if drawn.first_set.has_positive:
        costs: Any = options.costs
        plots = [thresholds(drawn.first_set.as_single_label(), comparison.recommended, costs), *plots]
    if options.figures is not None:
        for plot in (lead, *plots):
            write_atomically(Path(options.figures, f"{plot.name}.pdf"), plot.render("pdf"))
        tables = tables_of(comparison)
        for table in tables:
            write_atomically(Path(options.figures, f"{table.name}.tex"), as_latex(table).encode())
        _logger.info("Wrote %d figures and %d tables in %s.", 1 + len(plots), len(tables), options.figures)
    if options.report is None:
        return
    plots_are_of = f"Unless they say otherwise, the figures are of {drawn.first_set.name}."
    if drawn.first_set.name.endswith("cross-validation"):
        plots_are_of += " Those that need a fit, and the summaries below, are of the last fold's."
    page = Report(
        title=f"Calibrating {Path(config['calibration']).name}",
        verdict=verdict.sentences,
        cautions=comparison.cautions,
        tables=tables_of(comparison, in_full=True),
        plots=plots,
        plots_are_of=plots_are_of,
        summaries={name: calibrator.summary.findings for name, calibrator in drawn.calibrators.items()},
        config=config,
        answers=plain_answers(comparison.rows, verdict, comparison.coverage),
        lead=lead,
    )
    write_atomically(options.report, render_page(page, drawn.images))
    _logger.info("Wrote %s.", options.report)
