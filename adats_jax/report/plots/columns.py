"""Which columns moved when, for the reports of `monitor` and of a tracker."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adats_jax.drift.monitoring.batch import Column
from adats_jax.report.plots import style
from adats_jax.report.plots.style import Plot

_SHOWN_COLUMNS = 10
_GUIDE = "A mark is a column that moved more than in an ordinary period. Larger marks moved further; the worst is red."


def worst_columns(drifts: Sequence[Mapping[Column, float]]) -> list[Column]:
    """The columns to show. The newest period's come first, as they are what a reader has to act on."""
    return list(dict.fromkeys(column for period in reversed(drifts) for column in period))[:_SHOWN_COLUMNS]


def column_plot(figure: Any, axes: Any, drifts: Sequence[Mapping[Column, float]]) -> Plot:
    """Draw a line of marks for each of the `worst_columns`, on `axes` that count the periods."""
    columns = worst_columns(drifts)
    for step, period in enumerate(drifts):
        for rank, (column, drift) in enumerate(period.items()):
            if column in columns:
                area = 25 * (1 + np.log10(min(drift, 1e3)))
                axes.scatter(step, columns.index(column), area, style.GREY if rank else style.VERMILION, linewidths=0)
    names = [style.short(column) if isinstance(column, str) else f"column {column}" for column in columns]
    axes.set_yticks(range(len(columns)), names)
    axes.set_ylim(len(columns) - 0.5, -0.5)
    axes.grid(axis="y", color=style.GREY, alpha=0.25)
    axes.set_axisbelow(True)
    return Plot("columns", "Columns that moved", _GUIDE, figure)
