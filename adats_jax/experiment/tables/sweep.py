"""The table and the plot of `--sweep`."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from adats_jax.evaluation.bootstrap import Differences
from adats_jax.evaluation.predictions import UNCALIBRATED
from adats_jax.experiment.stages.evaluate import FLOOR, Row, Scored
from adats_jax.experiment.tables import differences
from adats_jax.experiment.tables.paper import FLOOR_GUIDE, grouped, mean_cell, run_means
from adats_jax.report.plots import style
from adats_jax.report.plots.style import Plot
from adats_jax.report.table import Cell, Table, heading

_SCORES = ("accuracy", "ece", FLOOR, "nll")
_PANELS = (("test", "nll", "NLL"), ("test", "ece", "ECE, %"), ("corrupted", "ece", "ECE under corruption, %"))


class Setting(NamedTuple):
    """The results at one value of each swept key."""

    values: dict[str, str]
    scored: list[Scored]


class _Result(NamedTuple):
    """One method on one network, at one setting."""

    place: int  # The index of its setting.
    backbone: str
    method: str
    rows: list[Row]
    change: Differences

    def of(self, role: str) -> list[Row]:
        return [row for row in self.rows if row["role"] == role]


def _results(settings: Sequence[Setting]) -> list[_Result]:
    """A result for each setting, network and method. Ensembles and adapted methods are left to results.json."""
    results = []
    for place, setting in enumerate(settings):
        single = (one for one in setting.scored if one.row["ensemble"] is None)
        for backbone, scored in grouped(single, lambda one: one.row["backbone"]).items():
            changes = differences.differences_by_method([one for one in scored if one.row["role"] == "test"])
            for method, change in changes.items():
                rows = [one.row for one in scored if one.row["method"] == method]
                results.append(_Result(place, backbone, method, rows, change))
    return results


def _title(settings: Sequence[Setting]) -> str:
    return f"A sweep over {' and '.join(settings[0].values)}"


def sweep_table(settings: Sequence[Setting]) -> Table:
    """The table of a sweep: a line for each method and setting, or only one if no setting changes the method."""
    keys = list(settings[0].values)
    results = _results(settings)
    has_corruptions = any(result.of("corrupted") for result in results)
    body: list[list[Cell]] = []
    for same in grouped(results, lambda result: (result.backbone, result.method)).values():
        is_untouched = len(same) == len(settings) and all(result.rows == same[0].rows for result in same)
        shown = same[:1] if is_untouched else same
        for result in shown:
            values = ["any"] * len(keys) if is_untouched else list(settings[result.place].values.values())
            scores = [mean_cell(score, result.of("test")) for score in _SCORES]
            changes = differences.difference_cells(result.method, result.change)
            corrupted = [mean_cell(score, result.of("corrupted")) for score in ("ece", FLOOR) if has_corruptions]
            body.append([result.backbone, result.method, *values, *scores, *changes, *corrupted])
    columns = [
        "Backbone",
        "Method",
        *(key.rpartition(".")[2] for key in keys),
        *map(heading, _SCORES),
        *differences.COLUMNS,
    ]
    if has_corruptions:
        columns += ["Corrupted ECE %", "Its floor %"]
    guide = f"On the test set; ± is the standard deviation over seeds. {FLOOR_GUIDE} {differences.GUIDE}"
    return Table("sweep", _title(settings), guide, columns, body, text_columns=2 + len(keys))


def _draw_line(panel: Any, results: list[_Result], role: str, score: str, look: dict[str, Any]) -> None:
    unit = 100 if score == "ece" else 1
    runs = {result.place: [unit * mean for mean in run_means(score, result.of(role))] for result in results}
    runs = {place: means for place, means in runs.items() if means}
    panel.plot(list(runs), [statistics.fmean(means) for means in runs.values()], **look)
    for place, means in runs.items():
        panel.plot([place] * len(means), means, ".", color=look["color"], markersize=3, alpha=0.6)


def sweep_plot(settings: Sequence[Setting]) -> Plot:
    """The plot of a sweep: a line for each method, across the settings.

    The uncalibrated classifier is left out: it would dwarf the differences that the sweep is about.
    """
    results = [result for result in _results(settings) if result.method != UNCALIBRATED]
    panels = [panel for panel in _PANELS if any(result.of(panel[0]) for result in results)]
    has_several_backbones = len({result.backbone for result in results if result.place == 0}) > 1

    def line_label(result: _Result) -> str:
        return f"{result.backbone}, {result.method}" if has_several_backbones else result.method

    lines = grouped(results, line_label)
    labels = ["\n".join(style.short(value, 16) for value in setting.values.values()) for setting in settings]
    with style.styled():
        figure, axes = style.panels(len(panels), per_row=3, height=3.6)
        for panel, (role, score, title) in zip(axes, panels, strict=True):
            for index, (label, line) in enumerate(lines.items()):
                look = style.curve(line[0].method, index, len(lines)) | {"label": label}
                _draw_line(panel, line, role, score, look)
            if (role, score) == ("test", "ece"):
                floor = 100 * statistics.fmean(row[FLOOR] for result in results for row in result.of(role))
                panel.axhline(floor, color=style.INK, linewidth=0.7, linestyle=":", label="perfect calibration")
            panel.set(ylabel=title, xlabel="\n".join(settings[0].values), xticks=range(len(labels)), xticklabels=labels)
        style.legend_below(figure, axes[1])
    return Plot("sweep", _title(settings), "Lower is better. Each dot is one seed.", figure)
