"""Reliability diagrams, and other figures about how well each method is calibrated."""

import collections
import math
import statistics
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adats_jax.calibrators.methods import ADAPTED_SUFFIX
from adats_jax.evaluation.curves import Curves, curves
from adats_jax.evaluation.predictions import UNCALIBRATED, SetPredictions
from adats_jax.report.plots import style
from adats_jax.report.plots.style import Plot

_ROWS_FOR_A_LINE = 10  # In a smaller bin, one row moves the accuracy by over ten points.
_HOW_TO_READ = (
    "A calibrated model lies on the dotted line, and by chance alone strays within the shaded band; below it, "
    "the model is overconfident."
)
ByMethod = dict[str, Curves]


def draw_curve(axes: Axes, own: Curves, colour: Any, label: str | None = None, band: bool = True) -> None:
    used = own.rows > 0
    steady = own.rows >= _ROWS_FOR_A_LINE
    (line,) = axes.plot(own.confidence[steady], own.accuracy[steady], color=colour, linewidth=1, label=label)
    if band:
        axes.fill_between(own.confidence[steady], *own.chance_band[:, steady], color=line.get_color(), alpha=0.15, lw=0)
    axes.plot([0, 1], [0, 1], color=style.INK, linewidth=0.7, linestyle=":", zorder=1.5)
    sizes = 6 + 60 * np.sqrt(own.rows[used] / own.rows.sum())
    axes.scatter(own.confidence[used], own.accuracy[used], sizes, color=line.get_color(), clip_on=False, zorder=3)
    axes.set(xlim=(0, 1), ylim=(0, 1))


def by_method(each: dict[str, Curves], set_name: str, name: str = "reliability") -> Plot:
    rows = math.ceil(len(each) / 4)
    columns = math.ceil(len(each) / rows)
    figure = Figure((10, rows * min(3.6, 0.7 + 10 / columns)), layout="constrained")
    strips = figure.subfigures(rows, squeeze=False, hspace=0.05)[:, 0]
    grids = [strip.add_gridspec(2, columns, height_ratios=[3, 1]) for strip in strips]
    for index, (method, own) in enumerate(each.items()):
        row, column = divmod(index, columns)
        curve = strips[row].add_subplot(grids[row][0, column])
        counts = strips[row].add_subplot(grids[row][1, column])
        bins = len(own.rows)
        colour = style.colour(method)
        draw_curve(curve, own, colour)
        curve.set(title=f"{style.short(method)}: ECE {own.ece:.2%}", xticklabels=[])
        counts.bar((np.arange(bins) + 0.5) / bins, own.rows, 0.85 / bins, color=colour, log=True)
        counts.set(xlim=(0, 1), ylim=(0.7, 1.5 * own.rows.sum()), xlabel="confidence")
        counts.yaxis.set_major_formatter("{x:,.0f}")
        counts.minorticks_off()
        if column == 0:
            curve.set_ylabel("accuracy")
            counts.set_ylabel("rows")
    guide = (
        f"{_HOW_TO_READ} The bars count each bin's rows. "
        f"Bins of fewer than {_ROWS_FOR_A_LINE} are mostly noise, and are not joined."
    )
    return Plot(name, f"Reliability on {set_name}", guide, figure)


def before_and_after(predicted: SetPredictions, method: str, bins: int) -> Plot:
    before = curves(predicted, UNCALIBRATED, bins)
    after = curves(predicted, method, bins)
    with style.styled():
        figure = Figure((4.2, 3.6))
        axes = figure.add_axes((0.13, 0.13, 0.84, 0.84))
        draw_curve(axes, before, style.INK, f"before: ECE {before.ece:.2%}", band=False)
        draw_curve(axes, after, style.colour(method), f"after, with {style.short(method)}: ECE {after.ece:.2%}")
        axes.set(xlabel="confidence", ylabel="accuracy")
        axes.legend(loc="upper left")
    return Plot("before_and_after", "Reliability, before and after", _HOW_TO_READ, figure)


def contribution_histogram(curves: ByMethod) -> Plot:
    values = {method: own.contributions for method, own in curves.items()}
    reach = max(0.05, *(float(np.quantile(np.abs(part), 0.995)) for part in values.values()))
    figure, axes = style.panels(len(values), 4, 2.0, sharey=True)
    for panel, (method, part) in zip(axes, values.items(), strict=True):
        panel.hist(part.clip(-reach, reach), np.linspace(-reach, reach, 42), color=style.colour(method), log=True)
        panel.axvline(0, color=style.INK, linewidth=0.7, linestyle=":")
        panel.set_title(style.short(method, 30))
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.minorticks_off()
    figure.supxlabel("confidence less the accuracy of the row's bin", fontsize=9)
    figure.supylabel("rows", fontsize=9)
    guide = "Rows right of zero are overconfident, and rows left of it underconfident. Narrower is better."
    return Plot("contributions", "What each row adds to the calibration error", guide, figure)


def rejection(curves: ByMethod) -> Plot:
    figure, (axes,) = style.panels(1, 1, 3.6)
    for index, (method, own) in enumerate(curves.items()):
        count = len(own.kept_share)
        shown = np.unique(np.linspace(max(1, count // 20), count, 200).astype(int)) - 1
        rejected = 1 - own.kept_share[shown]
        accuracy = own.kept_accuracy[shown]
        look = style.curve(method, index, len(curves)) | {"markevery": (3 * index, 24), "markersize": 4}
        axes.plot(100 * rejected, 100 * accuracy, label=style.short(method, 30), **look)
    axes.set(xlabel="least confident rows rejected, %", ylabel="accuracy of the rest, %")
    style.legend_below(figure, axes)
    guide = "A higher curve means that low confidence picks out more of the mistakes. AURRA is the area under it."
    return Plot("rejection", "Accuracy against rejection", guide, figure)


def severity(rows: list[dict[str, Any]]) -> Plot:
    """Calibration error against severity. `rows` are one model's results on corrupted sets, for any number of seeds."""
    values: Any = collections.defaultdict(lambda: collections.defaultdict(lambda: collections.defaultdict(list)))
    for row in rows:
        values[row["corruption"]][row["method"]][row["severity"]].append(100 * row["ada_ece"])
    figure, axes = style.panels(len(values), 5, 2.8 if len(values) <= 5 else 2.1)
    for panel, (corruption, methods) in zip(axes, values.items(), strict=True):
        for index, (method, by_level) in enumerate(methods.items()):
            levels = sorted(by_level)
            look = style.curve(method, index, len(methods))
            panel.plot(levels, [statistics.fmean(by_level[level]) for level in levels], label=method, **look)
        panel.set(title=corruption, xticks=levels, xlabel="severity", ylim=(0, None))
    figure.supylabel("AdaECE, %", fontsize=9)
    style.legend_below(figure, axes[0])
    guide = "Lower and flatter is better: the model loses confidence as fast as it loses accuracy."
    if any(ADAPTED_SUFFIX in row["method"] for row in rows):
        guide += f" Methods marked {ADAPTED_SUFFIX} saw each corrupted set, without its labels; the paper's do not."
    return Plot("severity", "Calibration error as corruption grows", guide, figure)
