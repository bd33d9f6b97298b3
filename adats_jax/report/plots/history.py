"""A tracker's history as figures over time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.report.history_verdict import History, Watched, is_binary
from adats_jax.report.plots import style
from adats_jax.report.plots.columns import column_plot, worst_columns
from adats_jax.report.plots.style import Plot

_NAMED_TICKS = 10  # More dates would overlap.
_CLASS_COLOURS = (style.BLUE, style.ORANGE, style.GREEN, style.VERMILION, style.SKY, style.PURPLE)
_BEFORE: Any = {"color": style.ORANGE, "marker": "s", "markersize": 3}
_AFTER: Any = {"color": style.BLUE, "marker": "o", "markersize": 3}


class _Timeline:
    def __init__(self, history: Sequence[dict[str, Any]]) -> None:
        self._history = history
        self.steps = np.arange(len(history))

    def __getitem__(self, field: str) -> np.ndarray:
        """One field over all periods. It is NaN, which leaves a gap in a line, where a period has no value."""
        return np.array([one[field] for one in self._history], float)

    def ends(self, field: str) -> np.ndarray:
        """The low and the high ends of an interval, over all periods."""
        return np.array([one[field] or (None, None) for one in self._history], float).T

    def panels(self, *labels: str) -> tuple[Any, list[Any]]:
        figure, panels = style.panels(len(labels), 1, 2.8 if len(labels) == 1 else 2.2, sharex=True)
        for axes, label in zip(panels, labels, strict=True):
            axes.set_ylabel(label)
        named = self.steps[:: math.ceil(len(self.steps) / _NAMED_TICKS)]
        panels[-1].set_xticks(named, [str(self._history[step]["period"]) for step in named])
        panels[-1].set_xlim(-0.6, len(self.steps) - 0.4)
        self._mark_switches(panels)
        return figure, panels

    def _mark_switches(self, panels: list[Any]) -> None:
        models = self["model"]
        for step in np.flatnonzero(np.diff(models)) + 1:
            for axes in panels:
                axes.axvline(step - 0.5, color=style.PURPLE, linestyle="--", linewidth=1)
            at_the_top = panels[0].get_xaxis_transform()
            name = f"model {models[step]:.0f}"
            panels[0].text(step - 0.5, 1.02, name, color=style.PURPLE, ha="center", transform=at_the_top)

    def draw_intervals(self, axes: Any, field: str, factor: float) -> None:
        low, high = factor * self.ends(f"{field}_interval")
        if (high - low > 1e-4 * factor).any():  # With every label, each figure is exact.
            axes.bar(self.steps, high - low, 1, low, color=style.GREY, alpha=0.25, linewidth=0, label="95% interval")
        axes.use_sticky_edges = False


def _flags(time: _Timeline, target: float) -> Plot:
    figure, panels = time.panels("recall, %", "precision, %")
    for axes, field in zip(panels, ("recall", "precision"), strict=True):
        time.draw_intervals(axes, field, 100)
        axes.plot(time.steps, 100 * time[field], **_AFTER, label="each period")
    panels[0].axhline(100 * target, color=style.INK, linestyle=":", label="target")
    style.legend_below(figure, panels[0])
    guide = "Of the rows that were flagged as positive. The promise is of the mean recall over time."
    return Plot("flags", "Recall and precision", guide, figure)


def _ranking_and_rate(time: _Timeline) -> Plot:
    figure, panels = time.panels("AUROC", "observed / expected")
    for axes, field in zip(panels, ("auroc", "observed_to_expected"), strict=True):
        time.draw_intervals(axes, field, 1)
        axes.plot(time.steps, time[field], **_AFTER, label="as served")
    panels[1].axhline(1, color=style.INK, linestyle=":", label="as many positives as expected")
    style.legend_below(figure, panels[1])
    guide = "A falling AUROC calls for retraining. The count of positives is what the tracker corrects."
    return Plot("ranking", "AUROC, and observed over expected positives", guide, figure)


def _accuracy(time: _Timeline) -> Plot:
    figure, (axes,) = time.panels("%")
    time.draw_intervals(axes, "accuracy", 100)
    axes.plot(time.steps, 100 * time["accuracy"], "o-", color=style.INK, markersize=3, label="accuracy")
    axes.plot(time.steps, 100 * time["confidence_before"], **_BEFORE, label="mean confidence: original fit")
    axes.plot(time.steps, 100 * time["confidence_after"], **_AFTER, label="mean confidence: as served")
    style.legend_below(figure, axes)
    guide = "How often the classifier's own prediction was right. A calibrator is honest where its line follows that."
    return Plot("accuracy", "Accuracy and confidence", guide, figure)


def _calibration(time: _Timeline) -> Plot:
    figure, (nll, ece) = time.panels("NLL", "ECE, %")
    for axes, score, factor in ((nll, "nll", 1), (ece, "ece", 100)):
        axes.plot(time.steps, factor * time[f"{score}_before"], **_BEFORE, label="original fit")
        axes.plot(time.steps, factor * time[f"{score}_after"], **_AFTER, label="as served")
        axes.set_ylim(bottom=0)
    style.legend_below(figure, nll)
    guide = "On the labelled rows, each as it was served before its label came. Lower is better."
    return Plot("calibration", "Calibration, before and after", guide, figure)


def _coverage(time: _Timeline, target: float) -> Plot:
    figure, (covered, size) = time.panels("coverage, %", "classes in a set")
    coverage = 100 * time["coverage"]
    known = np.flatnonzero(~np.isnan(coverage))
    time.draw_intervals(covered, "coverage", 100)
    covered.plot(time.steps, coverage, "o", color=style.SKY, markersize=3, label="each period")
    running_mean = np.cumsum(coverage[known]) / np.arange(1, len(known) + 1)
    covered.plot(known, running_mean, color=style.BLUE, label="mean so far")
    covered.axhline(100 * target, color=style.INK, linestyle=":", label="target")
    size.plot(time.steps, time["set_size"], **_AFTER)
    style.legend_below(figure, covered)
    return Plot("coverage", "Prediction sets", "The promise is of the mean over time, and not of each period.", figure)


def _class_shares(time: _Timeline, names: Sequence[str]) -> Plot:
    figure, (axes,) = time.panels("share of rows, %")
    shares = 100 * time["class_shares"]
    shown = np.sort(np.argsort(-np.ptp(shares, axis=0), kind="stable")[: len(_CLASS_COLOURS)])
    if len(names) == 2:  # The other says nothing more, and would flatten the rarer one's line.
        shown = shares.mean(axis=0).argmin(keepdims=True)
    for index, colour in zip(shown, _CLASS_COLOURS, strict=False):
        axes.plot(time.steps, shares[:, index], "o-", color=colour, markersize=3, label=style.short(names[index]))
    axes.set_ylim(bottom=0)
    style.legend_below(figure, axes)
    guide = "The mean served probability, corrected by the period's labels."
    if len(names) > len(_CLASS_COLOURS):
        guide += " These are the classes that moved most."
    return Plot("shares", "Class shares", guide, figure)


def _drift(time: _Timeline) -> Plot:
    figure, (axes,) = time.panels("drift")
    axes.plot(time.steps, time["input_drift"], "o-", color=style.VERMILION, markersize=3, label="inputs or scores")
    axes.plot(time.steps, time["class_drift"], "s-", color=style.GREEN, markersize=3, label="class shares")
    axes.axhline(1, color=style.INK, linestyle=":", label="the most in an ordinary period")
    axes.set_yscale("symlog", linthresh=1)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:g}")
    style.legend_below(figure, axes)
    return Plot("drift", "Drift since calibration", "The tests of monitor, which use no labels.", figure)


def _columns(time: _Timeline, history: History) -> list[Plot]:
    drifts = [one["column_drift"] for one in history]
    if not worst_columns(drifts):
        return []
    figure, (axes,) = time.panels("")
    return [column_plot(figure, axes, drifts)]


def history_plots(history: History, class_names: Sequence[str], watched: Watched) -> list[Plot]:
    """The figures, with those first that the owner of such a model watches."""
    time = _Timeline(history)
    with style.styled():
        alarms = [_drift(time), *_columns(time, history)]
        of_classes = [_accuracy(time), _coverage(time, watched.coverage)]
        of_probabilities = [_calibration(time), _class_shares(time, class_names)]
        if is_binary(history):
            return [_flags(time, watched.recall), _ranking_and_rate(time), *alarms, *of_probabilities, *of_classes]
        return [*of_classes, *alarms, *of_probabilities]
