"""Figures about how well each method is calibrated."""

import collections
import math
import statistics
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import betaincinv

from adats_jax.calibrators.methods import ADAPTED_SUFFIX
from adats_jax.evaluation.predictions import Evidence
from adats_jax.outputs.groups import effective_rows
from adats_jax.report import style
from adats_jax.report.style import Plot

_ROWS_FOR_A_LINE = 10


def row_contributions(evidence: Evidence, method: str, bins: int) -> np.ndarray:
    top = evidence.top(method)
    return top.confidence - top.equal_width(bins).accuracy[top.bin_index(bins)]


def chance_band(confidence: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Where the accuracy of a calibrated bin of so many independent rows lies 19 times in 20."""
    return betaincinv(rows * confidence + 1e-3, rows * (1 - confidence.clip(max=1)) + 1e-3, [[0.025], [0.975]])


def reliability(evidence: Evidence, bins: int, name: str = "reliability") -> Plot:
    rows = math.ceil(len(evidence.predictions) / 4)
    columns = math.ceil(len(evidence.predictions) / rows)
    figure = Figure((10, rows * min(3.6, 0.7 + 10 / columns)), layout="constrained")
    strips = figure.subfigures(rows, squeeze=False, hspace=0.05)[:, 0]
    grids = [strip.add_gridspec(2, columns, height_ratios=[3, 1]) for strip in strips]
    for index, method in enumerate(evidence.predictions):
        row, column = divmod(index, columns)
        curve, counts = (strips[row].add_subplot(grids[row][part, column]) for part in (0, 1))
        top, groups = evidence.top(method), evidence.outputs.groups
        filled, count = top.equal_width(bins), np.bincount(top.bin_index(bins), minlength=bins)
        used, steady, colour = count > 0, count >= _ROWS_FOR_A_LINE, style.colour(method)
        independent = (
            effective_rows(top.weights) / len(top.weights) * (1 if groups is None else (groups.max() + 1) / len(groups))
        )
        band = chance_band(filled.confidence[steady], independent * count[steady])
        curve.fill_between(filled.confidence[steady], *band, color=style.GREY, alpha=0.25, linewidth=0)
        curve.plot([0, 1], [0, 1], color=style.INK, linewidth=0.7, linestyle=":")
        curve.plot(filled.confidence[steady], filled.accuracy[steady], color=colour, linewidth=1)
        sizes = 6 + 60 * np.sqrt(count[used] / count.sum())
        curve.scatter(filled.confidence[used], filled.accuracy[used], sizes, colour, clip_on=False)
        curve.set(title=f"{method}: ECE {filled.expected_error:.2%}", xlim=(0, 1), ylim=(0, 1), xticklabels=[])
        counts.bar((np.arange(bins) + 0.5) / bins, count, 0.85 / bins, color=colour, log=True)
        counts.set(xlim=(0, 1), ylim=(0.7, 1.5 * len(evidence.outputs)), xlabel="confidence")
        counts.yaxis.set_major_formatter("{x:,.0f}")
        counts.minorticks_off()
        if column == 0:
            curve.set_ylabel("accuracy")
            counts.set_ylabel("rows")
    guide = (
        "A calibrated model lies on the dotted line, and by chance alone strays within the grey band; below it, "
        "the model is overconfident. "
        f"The bars count each bin's rows. Bins of fewer than {_ROWS_FOR_A_LINE} are mostly noise, and are not joined."
    )
    return Plot(name, f"Reliability on {evidence.name}", guide, figure)


def contribution_histogram(evidence: Evidence, bins: int) -> Plot:
    values = {method: row_contributions(evidence, method, bins) for method in evidence.predictions}
    reach = max(0.05, *(float(np.quantile(np.abs(part), 0.995)) for part in values.values()))
    figure, axes = style.panels(len(values), 4, 2.0, sharey=True)
    for panel, (method, part) in zip(axes, values.items(), strict=True):
        panel.hist(part.clip(-reach, reach), np.linspace(-reach, reach, 42), color=style.colour(method), log=True)
        panel.axvline(0, color=style.INK, linewidth=0.7, linestyle=":")
        panel.set_title(method)
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.minorticks_off()
    figure.supxlabel("confidence less the accuracy of the row's bin", fontsize=9)
    figure.supylabel("rows", fontsize=9)
    guide = "Rows right of zero are overconfident, and rows left of it underconfident. Narrower is better."
    return Plot("contributions", "What each row adds to the calibration error", guide, figure)


def rejection(evidence: Evidence) -> Plot:
    figure, (axes,) = style.panels(1, 1, 3.6)
    count = len(evidence.outputs)
    kept = np.unique(np.linspace(max(1, count // 20), count, 200).astype(int))
    for index, method in enumerate(evidence.predictions):
        weights, accuracy = evidence.top(method).kept_accuracy(evidence.confidence(method))
        rejected, accuracy = 1 - np.cumsum(weights)[kept - 1] / weights.sum(), accuracy[kept - 1]
        look = {"color": style.colour(method), "marker": style.marker(method), "markevery": (3 * index, 24)}
        axes.plot(100 * rejected, 100 * accuracy, label=method, linewidth=1.2, markersize=4, **look)
    axes.set(xlabel="least confident rows rejected, %", ylabel="accuracy of the rest, %")
    style.legend_below(figure, axes)
    guide = "A higher curve means that low confidence picks out more of the mistakes. AURRA is the area under it."
    return Plot("rejection", "Accuracy against rejection", guide, figure)


def severity(rows: list[dict[str, Any]]) -> Plot:
    """`rows` are one model's results on corrupted sets, for any number of seeds."""
    values: Any = collections.defaultdict(lambda: collections.defaultdict(lambda: collections.defaultdict(list)))
    for row in rows:
        values[row["corruption"]][row["method"]][row["severity"]].append(100 * row["ada_ece"])
    figure, axes = style.panels(len(values), 5, 2.8 if len(values) <= 5 else 2.1)
    for panel, (corruption, methods) in zip(axes, values.items(), strict=True):
        for method, by_level in methods.items():
            levels = sorted(by_level)
            look = {"color": style.colour(method), "marker": style.marker(method), "markersize": 4, "linewidth": 1.2}
            panel.plot(levels, [statistics.fmean(by_level[level]) for level in levels], label=method, **look)
        panel.set(title=corruption, xticks=levels, xlabel="severity", ylim=(0, None))
    figure.supylabel("AdaECE, %", fontsize=9)
    style.legend_below(figure, axes[0])
    guide = "Lower and flatter is better: the model loses confidence as fast as it loses accuracy."
    if any(ADAPTED_SUFFIX in row["method"] for row in rows):
        guide += f" Methods marked {ADAPTED_SUFFIX} saw each corrupted set, without its labels; the paper's do not."
    return Plot("severity", "Calibration error as corruption grows", guide, figure)
