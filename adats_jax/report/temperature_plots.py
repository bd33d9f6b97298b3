"""Figures about the temperatures that a method gives, and the latents behind them."""

import collections
from collections.abc import Mapping

import jax
import numpy as np
from scipy.special import softmax

from adats_jax.calibrators.calibrator import Calibrator, contents_of
from adats_jax.evaluation.predictions import UNCALIBRATED, Evidence, predict_one
from adats_jax.limits import MASKED_GAP
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.report import style
from adats_jax.report.calibration_plots import row_contributions
from adats_jax.report.style import Plot
from adats_jax.runtime.sharding import row_slices

_MAX_CLASSES = 10
_MAX_EMBEDDED_ROWS = 800
_PAIR_LOOKS = ((style.INK, "-"), (style.INK, "--"), (style.GREY, "-"), (style.GREY, "--"))


def softmax_at_temperatures(evidence: Evidence) -> Plot:
    confidence = evidence.confidence(UNCALIBRATED)
    logits = evidence.outputs.logits[np.argmin(np.abs(confidence - 0.7))]
    classes = np.argsort(-logits)[:6]
    figure, axes = style.panels(3, 3, 2.0, sharey=True)
    for panel, temperature in zip(axes, (0.1, 1, 10), strict=True):
        panel.barh(range(len(classes)), softmax(logits / temperature)[classes], color=style.GREY)
        panel.set(title=f"T = {temperature}", xlim=(0, 1), xlabel="probability")
    axes[0].set_yticks(range(len(classes)), [style.short(evidence.class_name(label)) for label in classes])
    axes[0].invert_yaxis()
    guide = "One row's likeliest classes. A higher temperature spreads the probability and never changes the order."
    return Plot("softmax", "What a temperature does", guide, figure)


def _confused_pairs(evidence: Evidence) -> list[tuple[int, int]]:
    """Pairs of classes that both have rows, from the most confused to the least."""
    labels, predicted = evidence.outputs.labels, evidence.outputs.logits.argmax(axis=1)
    present = np.unique(labels).tolist()
    wrong = (labels != predicted) & np.isin(predicted, present)
    counts = collections.Counter(map(tuple, np.sort([labels[wrong], predicted[wrong]], axis=0).T.tolist()))
    unconfused = [pair for pair in zip(present, present[1:], strict=False) if pair not in counts]
    return [pair for pair, _ in counts.most_common()] + unconfused


def latents(evidence: Evidence, calibrators: Mapping[str, Calibrator], bins: int) -> Plot | None:
    labels, features = evidence.outputs.labels, evidence.outputs.features
    classes = list(dict.fromkeys(label for pair in _confused_pairs(evidence) for label in pair))[:_MAX_CLASSES]
    rows = np.flatnonzero(np.isin(labels, classes))
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_EMBEDDED_ROWS]
    if features is None or len(rows) < 10 or not calibrators:
        return None
    from sklearn.manifold import TSNE

    contribution, wrong = row_contributions(evidence, UNCALIBRATED, bins)[rows], ~evidence.correct(UNCALIBRATED)[rows]
    reach = max(0.01, float(np.quantile(np.abs(contribution), 0.95)))
    figure, axes = style.panels(len(calibrators), 2, 4.4)
    for panel, (method, calibrator) in zip(axes, calibrators.items(), strict=True):
        scaler, preparation, _ = contents_of(calibrator).model
        means = np.asarray(
            jax.jit(type(scaler).latents)(
                scaler, jax.device_get(preparation)(evidence.outputs.logits[rows], features[rows])[1]
            )
        )
        embedding = TSNE(perplexity=min(30, len(rows) / 4), max_iter=400, init="random", random_state=0)
        points = embedding.fit_transform(means)
        look = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach, "edgecolors": style.GREY, "linewidths": 0.3}
        dots = panel.scatter(*points.T, 18, contribution, **look)
        panel.scatter(*points[wrong].T, 12, style.INK, marker="x", linewidths=0.6, label="misclassified")
        for label in np.unique(labels[rows]):
            box = {"facecolor": "white", "alpha": 0.75, "edgecolor": "none", "pad": 1}
            name = style.short(evidence.class_name(label))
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


def interpolation(evidence: Evidence, calibrators: Mapping[str, Calibrator]) -> Plot | None:
    outputs, pairs = evidence.outputs, _confused_pairs(evidence)
    if (
        outputs.features is None
        or not pairs
        or not calibrators
        or any(one.feature_names for one in calibrators.values())
    ):
        return None
    pairs = list(dict.fromkeys(pairs[:2] + pairs[-2:]))
    share = np.linspace(0, 1, 61, dtype=np.float32)[:, None]

    def line(values: np.ndarray) -> np.ndarray:
        means = {label: values[outputs.labels == label].mean(axis=0) for pair in pairs for label in pair}
        return np.concatenate([(1 - share) * means[start] + share * means[end] for start, end in pairs])

    # The last layer is linear, so the logits along the line are the same mix of the mean logits.
    logits = line(np.maximum(outputs.logits, outputs.logits[outputs.logits > -MASKED_GAP].min()))
    figure, axes = style.panels(len(calibrators), 2, 3.2)
    for panel, (method, calibrator) in zip(axes, calibrators.items(), strict=True):
        temperatures = predict_one(
            calibrator, ClassifierOutputs(logits, np.zeros(len(logits), int), line(outputs.features))
        ).temperatures
        for pair, part, (colour, dashes) in zip(pairs, row_slices(len(logits), len(share)), _PAIR_LOOKS, strict=False):
            label = " to ".join(style.short(evidence.class_name(end), 16) for end in pair)
            panel.plot(share, temperatures[part], dashes, color=colour, label=label)
        panel.set(title=method, xlabel="share of the way from one class's mean to the other's", ylabel="temperature")
    style.legend_below(figure, axes[0])
    guide = "Black pairs are the most confused and grey pairs the least. A rise means less confidence at that point."
    return Plot("interpolation", "Temperature between two classes", guide, figure)


def by_class(evidence: Evidence, methods: list[str]) -> Plot:
    labels = evidence.outputs.labels
    figure, axes = style.panels(len(methods), 2, 3.4)
    for panel, method in zip(axes, methods, strict=True):
        temperatures = evidence.predictions[method].temperatures
        order = sorted(np.unique(labels), key=lambda label: np.median(temperatures[labels == label]))
        shown = order if len(order) <= 14 else order[:7] + order[-7:]
        box = {"facecolor": style.colour(method), "edgecolor": style.colour(method)}
        look = {"showfliers": False, "patch_artist": True, "boxprops": box, "medianprops": {"color": "white"}}
        names = [style.short(evidence.class_name(label)) for label in shown]
        panel.boxplot(
            [temperatures[labels == label] for label in shown], orientation="horizontal", tick_labels=names, **look
        )
        panel.set(title=method, xlabel="temperature")
    guide = "Each box holds the middle half of a class's rows. Of many classes, the seven lowest and highest are shown."
    return Plot("temperature_by_class", "Temperature by class", guide, figure)


def right_and_wrong(sets: list[Evidence], methods: list[str]) -> Plot:
    figure, axes = style.panels(len(methods) * len(sets), len(sets), 2.5)
    panels = iter(axes)
    for method in methods:
        everything = np.concatenate([evidence.predictions[method].temperatures for evidence in sets])
        low, high = np.quantile(everything, [0.005, 0.995])
        edges = np.linspace(0.99 * low, 1.01 * high, 31)
        for evidence, panel in zip(sets, panels, strict=False):
            temperatures, right = evidence.predictions[method].temperatures.clip(low, high), evidence.correct(method)
            for rows, label, filled in ((right, "right", True), (~right, "wrong", False)):
                shares = 100 * np.histogram(temperatures[rows], edges)[0] / max(1, rows.sum())
                panel.stairs(
                    shares, edges, fill=filled, color=style.colour(method) if filled else style.INK, label=label
                )
            panel.set(
                title=f"{method} on {style.short(evidence.name.split('/')[-1], 30)}",
                xlabel="temperature",
                ylabel="rows, %",
            )
            panel.legend()
    guide = "The method helps when wrong rows, and harder sets, get higher temperatures than right rows."
    return Plot("right_and_wrong", "Temperature of right and wrong rows", guide, figure)
