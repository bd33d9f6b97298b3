"""Figures about the temperatures that a method gives, and the latents behind them."""

from collections.abc import Mapping

import numpy as np
from scipy.special import softmax

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.evaluation.curves import confused_pairs, latent_map, temperatures_between
from adats_jax.evaluation.predictions import UNCALIBRATED, SetPredictions
from adats_jax.report.plots import style
from adats_jax.report.plots.style import Plot

_MAX_CLASSES = 10  # More names would overlap on the map.
_MAX_EMBEDDED_ROWS = 800  # t-SNE takes a few seconds for this many.
_TYPICAL_ROWS = 25  # Their mean is drawn, so that the report shows nobody's own row.
_PAIR_LOOKS = ((style.INK, "-"), (style.INK, "--"), (style.GREY, "-"), (style.GREY, "--"))


def softmax_at_temperatures(predicted: SetPredictions) -> Plot:
    confidence = predicted.row_scores[UNCALIBRATED].confidence
    rows = np.argsort(np.abs(confidence - 0.7))[:_TYPICAL_ROWS]
    logits = np.sort(predicted.outputs.logits[rows], axis=1)[:, ::-1].mean(axis=0)
    classes = np.arange(min(6, len(logits)))
    figure, axes = style.panels(3, 3, 2.0, sharey=True)
    for panel, temperature in zip(axes, (0.1, 1, 10), strict=True):
        panel.barh(range(len(classes)), softmax(logits / temperature)[classes], color=style.GREY)
        panel.set(title=f"T = {temperature}", xlim=(0, 1), xlabel="probability")
    axes[0].set_yticks(range(len(classes)), [f"choice {rank + 1}" for rank in classes])
    axes[0].invert_yaxis()
    guide = "A typical unsure row. A higher temperature spreads the probability and never changes the order."
    return Plot("softmax", "What a temperature does", guide, figure)


def latents(predicted: SetPredictions, calibrators: Mapping[str, Calibrator], contributions: np.ndarray) -> Plot | None:
    labels = predicted.outputs.labels
    features = predicted.outputs.features
    by_confusion = dict.fromkeys(label for pair in confused_pairs(predicted.outputs) for label in pair)
    classes = list(by_confusion)[:_MAX_CLASSES]
    rows = np.flatnonzero(np.isin(labels, classes))
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_EMBEDDED_ROWS]
    if features is None or len(rows) < 10:
        return None
    shown = predicted.outputs.take(rows)
    maps = {}
    for method, calibrator in calibrators.items():
        points = latent_map(calibrator, shown)
        if points is not None:
            maps[method] = points
    if not maps:
        return None
    contribution = contributions[rows]
    wrong = ~predicted.row_scores[UNCALIBRATED].correct[rows]
    reach = max(0.01, float(np.quantile(np.abs(contribution), 0.95)))
    figure, axes = style.panels(len(maps), 2, 4.4)
    for panel, (method, points) in zip(axes, maps.items(), strict=True):
        look = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach, "edgecolors": style.GREY, "linewidths": 0.3}
        dots = panel.scatter(*points.T, 18, contribution, **look)
        panel.scatter(*points[wrong].T, 12, style.INK, marker="x", linewidths=0.6, label="misclassified")
        for label in np.unique(labels[rows]):
            box = {"facecolor": "white", "alpha": 0.75, "edgecolor": "none", "pad": 1}
            name = style.short(predicted.class_name(label))
            panel.text(*np.median(points[labels[rows] == label], axis=0), name, ha="center", bbox=box)
        panel.set(title=method, xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
    figure.colorbar(dots, ax=axes, label="contribution before calibration", shrink=0.8, extend="both")
    style.legend_below(figure, axes[0])
    guide = (
        "A t-SNE map of the most confused classes. Red rows were overconfident and blue ones underconfident. "
        "A method helps when mistakes lie away from the centres of the clusters."
    )
    return Plot("latents", "How each method sees the features", guide, figure)


def interpolation(predicted: SetPredictions, calibrators: Mapping[str, Calibrator]) -> Plot | None:
    outputs = predicted.outputs
    pairs = confused_pairs(predicted.outputs)
    has_named_features = any(one.feature_names for one in calibrators.values())
    if outputs.features is None or not pairs or not calibrators or has_named_features:
        return None
    pairs = list(dict.fromkeys(pairs[:2] + pairs[-2:]))
    steps = np.linspace(0, 1, 301, dtype=np.float32)
    figure, axes = style.panels(len(calibrators), 2, 3.2)
    for panel, (method, calibrator) in zip(axes, calibrators.items(), strict=True):
        lines = temperatures_between(calibrator, outputs, pairs, steps)
        for pair, temperatures, (colour, dashes) in zip(pairs, lines, _PAIR_LOOKS, strict=False):
            label = " to ".join(style.short(predicted.class_name(end), 16) for end in pair)
            panel.plot(steps, temperatures, dashes, color=colour, label=label)
        panel.set(title=method, xlabel="share of the way from one class's mean to the other's", ylabel="temperature")
    style.legend_below(figure, axes[0])
    guide = "Black pairs are the most confused and grey pairs the least. A rise means less confidence at that point."
    return Plot("interpolation", "Temperature between two classes", guide, figure)


def by_class(predicted: SetPredictions, methods: list[str]) -> Plot:
    labels = predicted.outputs.labels
    figure, axes = style.panels(len(methods), 2, 3.4)
    for panel, method in zip(axes, methods, strict=True):
        temperatures = predicted.predictions[method].temperatures
        order = sorted(np.unique(labels), key=lambda label: np.median(temperatures[labels == label]))
        shown = order if len(order) <= 14 else order[:7] + order[-7:]
        box = {"facecolor": style.colour(method), "edgecolor": style.colour(method)}
        look = {"showfliers": False, "patch_artist": True, "boxprops": box, "medianprops": {"color": "white"}}
        names = [style.short(predicted.class_name(label)) for label in shown]
        panel.boxplot(
            [temperatures[labels == label] for label in shown], orientation="horizontal", tick_labels=names, **look
        )
        panel.set(title=method, xlabel="temperature")
    guide = "Each box holds the middle half of a class's rows. Of many classes, the seven lowest and highest are shown."
    return Plot("temperature_by_class", "Temperature by class", guide, figure)


def right_and_wrong(sets: list[SetPredictions], methods: list[str]) -> Plot:
    figure, axes = style.panels(len(methods) * len(sets), len(sets), 2.5)
    panels = iter(axes)
    for method in methods:
        everything = np.concatenate([predicted.predictions[method].temperatures for predicted in sets])
        low, high = np.quantile(everything, [0.005, 0.995])
        edges = np.linspace(0.99 * low, 1.01 * high, 31)
        for predicted, panel in zip(sets, panels, strict=False):
            temperatures = predicted.predictions[method].temperatures.clip(low, high)
            right = predicted.row_scores[method].correct
            for rows, label, filled in ((right, "right", True), (~right, "wrong", False)):
                shares = 100 * np.histogram(temperatures[rows], edges)[0] / max(1, rows.sum())
                panel.stairs(
                    shares, edges, fill=filled, color=style.colour(method) if filled else style.INK, label=label
                )
            panel.set(
                title=f"{method} on {style.short(predicted.name.split('/')[-1], 30)}",
                xlabel="temperature",
                ylabel="rows, %",
            )
            panel.legend()
    guide = "The method helps when wrong rows, and harder sets, get higher temperatures than right rows."
    return Plot("right_and_wrong", "Temperature of right and wrong rows", guide, figure)
