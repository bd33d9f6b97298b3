"""Reliability diagrams: the report's, and the one that users draw on their own axes."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adats_jax.evaluation.curves import Curves, curves, row_curves
from adats_jax.evaluation.predictions import UNCALIBRATED, SetPredictions
from adats_jax.evaluation.scores import score_rows
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.checks import check_targets, learn_schema
from adats_jax.inputs.independence import dense_codes
from adats_jax.limits import DEFAULT_BINS, IGNORE_LABEL
from adats_jax.report import style
from adats_jax.report.style import Plot

_ROWS_FOR_A_LINE = 10  # In a smaller bin, one row moves the accuracy by over ten points.
_HOW_TO_READ = (
    "A calibrated model lies on the dotted line, and by chance alone strays within the grey band; below it, "
    "the model is overconfident."
)


def _draw(axes: Axes, own: Curves, colour: Any, label: str | None = None, band: bool = True) -> None:
    used, steady = own.rows > 0, own.rows >= _ROWS_FOR_A_LINE
    if band:
        axes.fill_between(own.confidence[steady], *own.chance_band[:, steady], color=style.GREY, alpha=0.25, lw=0)
    (line,) = axes.plot(own.confidence[steady], own.accuracy[steady], color=colour, linewidth=1, label=label)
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
        curve, counts = (strips[row].add_subplot(grids[row][part, column]) for part in (0, 1))
        bins, colour = len(own.rows), style.colour(method)
        _draw(curve, own, colour)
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
    before, after = (curves(predicted, name, bins) for name in (UNCALIBRATED, method))
    with style.styled():
        figure = Figure((4.2, 3.6))
        axes = figure.add_axes((0.13, 0.13, 0.84, 0.84))
        _draw(axes, before, style.INK, f"before: ECE {before.ece:.2%}", band=False)
        _draw(axes, after, style.colour(method), f"after, with {style.short(method)}: ECE {after.ece:.2%}")
        axes.set(xlabel="confidence", ylabel="accuracy")
        axes.legend(loc="upper left")
    return Plot("before_and_after", "Reliability, before and after", _HOW_TO_READ, figure)


def plot_reliability(
    probabilities: Values,
    labels: Values,
    ax: Axes | None = None,
    *,
    bins: int = DEFAULT_BINS,
    label: str | None = None,
    color: str | tuple[float, ...] | None = None,
    band: bool = True,
    class_names: Values | None = None,
    ignore_label: int | str | None = IGNORE_LABEL,
    groups: Values | None = None,
    sample_weight: Values | None = None,
) -> Axes:
    """Draw accuracy against confidence, with a dot for each bin of the ECE. A larger dot has more rows.

    Bins of fewer than 10 rows are not joined. Call it again on the same axes to add a curve.

    Args:
        probabilities: as for `evaluate`.
        labels: as for `evaluate`.
        ax: the Matplotlib axes to draw on; by default, pyplot's current ones.
        bins: the number of bins, of equal width.
        label: the curve's entry in a legend.
        color: by default, the axes' next colour.
        band: shade where a calibrated bin's accuracy lies 19 times in 20.
        class_names: as for `evaluate`.
        ignore_label: as for `evaluate`.
        groups: an id shared by rows that are not independent, which widens the band.
        sample_weight: as for `evaluate`.

    Returns:
        The axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> ax = Figure().add_subplot()
        >>> ax = plot_reliability(calibrator.predict_proba(logits, features), labels, ax, label="adats")
        >>> ax.figure.savefig("reliability.pdf")
    """
    rows, schema = learn_schema(None, probabilities, None, labels, class_names, ignore_label, False)
    targets = check_targets(rows, schema, labels, ignore_label, groups, sample_weight)
    scored, _ = score_rows(lambda part: rows.probabilities(targets.source(part)), targets.labels, targets.weights, bins)
    units = np.arange(len(targets.labels)) if targets.groups is None else dense_codes(targets.groups)
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.gca()
    _draw(ax, row_curves(scored, units, int(bins)), color, label, band)
    ax.set(xlabel=ax.get_xlabel() or "confidence", ylabel=ax.get_ylabel() or "accuracy")
    return ax
