"""Figures of a binary task. Probabilities are on log-odds axes, which show 0.1% as well as 50%."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import expit, logit

from adats_jax.evaluation.curves import RateCurve, rate_curve, tradeoff
from adats_jax.evaluation.predictions import UNCALIBRATED, SetPredictions
from adats_jax.report.plots import style
from adats_jax.report.plots.style import Plot

_TICKS = np.array([1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999])
_LEAST_RANGE = (1e-3, 0.5)
_MARGIN = 0.5  # In log-odds.
_MAX_TICKS = 6  # More would overlap in a small panel.
_MISS_COSTS = {1: style.GREY, 10: style.ORANGE, 100: style.VERMILION}  # In false alarms, if no costs were given.
_HOW_TO_READ = (
    "A calibrated model lies on the dotted line; below it, the probabilities are too high. Bars are 95% intervals, and "
    "an open dot is beyond the axes, as a bin with no positive row is."
)


def _limits(probabilities: Iterable[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate([_LEAST_RANGE, *probabilities])
    values = logit(values[(values > 0) & (values < 1)].clip(_TICKS[0], _TICKS[-1]))
    return float(expit(values.min() - _MARGIN)), float(expit(values.max() + _MARGIN))


def _log_odds_axis(axes: Axes, which: str, limits: tuple[float, float]) -> None:
    ticks = _TICKS[(limits[0] < _TICKS) & (limits[1] > _TICKS)]
    if len(ticks) > _MAX_TICKS:
        ticks = ticks[np.isin(ticks, _TICKS[::2]) | (ticks == _LEAST_RANGE[0])]
        ticks = ticks[ticks != 1e-4] if which == "x" else ticks
    axes.set(**{f"{which}scale": "logit", f"{which}lim": limits})
    getattr(axes, f"{which}axis").set_ticks(ticks, [f"{100 * tick:.4g}%" for tick in ticks])
    axes.minorticks_off()


def draw_rates(
    axes: Axes, own: RateCurve, colour: Any, label: str | None, limits: tuple[float, float], bars: bool = True
) -> None:
    """Draw each bin's observed rate against its probability. A bin beyond the `limits` is an open dot at the edge."""
    forecasts = own.probability.clip(*limits)
    rate = own.rate.clip(*limits)
    low, high = own.interval.clip(*limits)
    (line,) = axes.plot(forecasts, rate, color=colour, linewidth=1, label=label)
    colour = line.get_color()
    if bars:
        axes.vlines(forecasts, low, high, colour, linewidth=2.5, alpha=0.3)
    is_inside = (forecasts == own.probability) & (rate == own.rate)
    for shown, face in ((is_inside, colour), (~is_inside, "white")):
        axes.scatter(forecasts[shown], rate[shown], 16, facecolors=face, edgecolors=colour, clip_on=False, zorder=3)
    axes.plot(limits, limits, color=style.INK, linewidth=0.7, linestyle=":", zorder=1.5)
    for which in "xy":
        _log_odds_axis(axes, which, limits)


def rate_limits(curves: Iterable[RateCurve]) -> tuple[float, float]:
    return _limits(values for own in curves for values in (own.probability, own.rate))


def _curves(predicted: SetPredictions, methods: Iterable[str], bins: int) -> dict[str, RateCurve]:
    return {method: rate_curve(predicted.row_scores[method], predicted.units, bins) for method in methods}


def _positive_name(predicted: SetPredictions) -> str:
    return style.short(predicted.class_name(predicted.outputs.positive))


def rates_before_and_after(predicted: SetPredictions, method: str, bins: int) -> Plot:
    before, after = _curves(predicted, (UNCALIBRATED, method), bins).values()
    with style.styled():
        figure = Figure((4.2, 4.0))
        axes = figure.add_axes((0.17, 0.12, 0.8, 0.76))
        limits = rate_limits([before, after])
        for own, colour, when in (
            (before, style.INK, "before"),
            (after, style.colour(method), f"with {style.short(method)}"),
        ):
            draw_rates(axes, own, colour, f"{when}: observed over expected {own.observed_to_expected:.2f}", limits)
        axes.set(xlabel=f"probability of {_positive_name(predicted)}", ylabel="observed rate")
        axes.legend(loc="lower left", bbox_to_anchor=(-0.15, 1), borderaxespad=0.2)
    return Plot("before_and_after", "Probability against observed rate, before and after", _HOW_TO_READ, figure)


def rates_by_method(predicted: SetPredictions, bins: int, name: str) -> Plot:
    curves = _curves(predicted, predicted.predictions, bins)
    figure, axes = style.panels(len(curves), 3, 3.0)
    for panel, (method, own) in zip(axes, curves.items(), strict=True):
        draw_rates(panel, own, style.colour(method), None, rate_limits(curves.values()))
        panel.set_title(f"{style.short(method)}\nobserved / expected {own.observed_to_expected:.2f}")
    figure.supxlabel(f"probability of {_positive_name(predicted)}", fontsize=9)
    figure.supylabel("observed rate", fontsize=9)
    return Plot(name, f"Probability against observed rate on {predicted.name}", _HOW_TO_READ, figure)


def _draw_given_costs(axes: Axes, predicted: SetPredictions, method: str, costs: np.ndarray) -> str:
    curve = tradeoff(predicted.row_scores[method])
    decided = predicted.mean_cost(method, costs)
    costs = costs if predicted.outputs.positive else costs[::-1]  # The negative class's row comes first.
    actions = costs.argmin(axis=1)
    axes.plot(
        curve.threshold, curve.cost(costs[:, actions]), color=style.INK, drawstyle="steps-post", label="one threshold"
    )
    axes.axhline(decided, color=style.GREEN, linestyle="--", linewidth=1, label="decide")
    # Far from the best threshold the cost can be hundreds of times as high, which would flatten the rest.
    constant = (np.array([1 - curve.rate, curve.rate]) @ costs).min()
    axes.axhline(constant, color=style.GREY, linestyle=":", label="the best single action for all rows")
    shown = constant, decided, curve.cost(costs[:, actions]).min()
    span = max(shown) - min(shown)
    if span > 0:
        axes.set_ylim(min(shown) - 0.3 * span, max(shown) + 1.5 * span)
    axes.set_ylabel("mean cost of a row")
    return f"The cost is of action {actions[0]} below the threshold, and {actions[1]} from it up. decide uses them all."


def _draw_usual_costs(axes: Axes, predicted: SetPredictions, method: str) -> str:
    curve = tradeoff(predicted.row_scores[method])
    for miss, colour in _MISS_COSTS.items():
        constant = max(min(miss * curve.rate, 1 - curve.rate), 1e-12)
        cost = 100 * curve.cost(np.array([[0, 1], [miss, 0]])) / constant
        axes.plot(curve.threshold, cost, color=colour, drawstyle="steps-post", label=f"a miss costs {miss}")
        axes.axvline(1 / (1 + miss), color=colour, linestyle=":", linewidth=1)
    axes.set(ylim=(0, 160), ylabel="cost, % of flagging all rows or none")
    return (
        "A false alarm costs 1, and the dotted lines are where decide would cut. Give costs (--costs) to see your own."
    )


def thresholds(predicted: SetPredictions, method: str, costs: np.ndarray | None) -> Plot:
    curve = tradeoff(predicted.row_scores[method])
    with style.styled():
        figure, (rates, cost) = style.panels(2, 2, 3.8)
        lines = {
            "precision": (curve.precision, style.BLUE),
            "recall": (curve.recall, style.VERMILION),
            "rows flagged": (curve.share, style.GREY),
        }
        for label, (values, colour) in lines.items():
            rates.plot(curve.threshold, 100 * values, color=colour, drawstyle="steps-post", label=label)
        rates.set(ylim=(0, 101), ylabel="%")
        if costs is None:
            about_cost = _draw_usual_costs(cost, predicted, method)
        else:
            about_cost = _draw_given_costs(cost, predicted, method, costs)
        useful = curve.threshold[(curve.share < 0.99) & (curve.recall > 0.01)]
        for axes in (rates, cost):
            _log_odds_axis(axes, "x", _limits([useful]))
            axes.set_xlabel(f"threshold on the probability of {_positive_name(predicted)}")
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=1, handlelength=1.5)
    guide = (
        f"With {method}, on these rows. A threshold that is read off here has no guarantee on new rows; for one, use "
        f"flag. {about_cost}"
    )
    return Plot("tradeoff", "Precision, recall and cost against the threshold", guide, figure)
