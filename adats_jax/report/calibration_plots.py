"""Figures about how well each method is calibrated."""

import collections
import statistics
from typing import Any

import numpy as np

from adats_jax.calibrators.methods import ADAPTED_SUFFIX
from adats_jax.evaluation.curves import Curves
from adats_jax.report import style
from adats_jax.report.style import Plot

ByMethod = dict[str, Curves]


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
        rejected, accuracy = 1 - own.kept_share[shown], own.kept_accuracy[shown]
        look = style.curve(method, index, len(curves)) | {"markevery": (3 * index, 24), "markersize": 4}
        axes.plot(100 * rejected, 100 * accuracy, label=style.short(method, 30), **look)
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
