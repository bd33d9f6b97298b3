"""A report: its figures, and one HTML page that needs no other file."""

import base64
import dataclasses
import importlib.resources
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.methods import AS_PUBLISHED, BASELINE_METHOD
from adats_jax.evaluation.curves import Curves, curves
from adats_jax.evaluation.predictions import UNCALIBRATED, SetPredictions
from adats_jax.report.environment import describe_environment
from adats_jax.report.plots import binary as binary_plots
from adats_jax.report.plots import calibration as calibration_plots
from adats_jax.report.plots import temperatures as temperature_plots
from adats_jax.report.plots.style import Plot, styled
from adats_jax.report.rendering import compact, display_rows
from adats_jax.report.table import Table
from adats_jax.runtime.progress import with_progress

_ABOUT_SCORES = (
    "NLL (negative log-likelihood) rewards probabilities that are both sharp and honest, and is the least noisy score. "
    "ECE is the mean gap between confidence and accuracy. The method “none” is the classifier as it came."
)
_MOST_TELLING_FIRST = ("adats", "adats-paper", AS_PUBLISHED)


@dataclasses.dataclass(frozen=True)
class Report:
    title: str
    verdict: Sequence[str]
    cautions: Sequence[str]
    tables: Sequence[Table]
    plots: Sequence[Plot]
    plots_are_of: str
    summaries: Mapping[str, str]
    config: Mapping[str, Any]
    answers: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    tables_guide: str = _ABOUT_SCORES
    figures_first: bool = False
    lead: Plot | None = None  # It stands beside the verdict.


def _reliability(predicted: SetPredictions, bins: int, name: str, each: dict[str, Curves] | None = None) -> Plot:
    if predicted.has_positive:
        return binary_plots.rates_by_method(predicted, bins, name)
    each = each or {method: curves(predicted, method, bins) for method in predicted.predictions}
    return calibration_plots.by_method(each, predicted.name, name)


def draw_plots(
    sets: list[SetPredictions],
    calibrators: Mapping[str, Calibrator],
    bins: int,
    latents: bool,
    corrupted: Sequence[dict[str, Any]] = (),
) -> list[Plot]:
    """A report's figures. `sets` has the clean set first, and then harder ones.

    Figures of temperatures are drawn for two methods at most, and only for those whose temperature varies by row.
    """
    clean = sets[0]
    of_clean = {method: curves(clean, method, bins) for method in clean.predictions}
    varying = [name for name, one in calibrators.items() if one.state.has_row_temperatures]
    varying = [name for name in varying if np.ptp(clean.predictions[name].temperatures)]
    ranked = [name for name in _MOST_TELLING_FIRST if name in varying]
    varying = (ranked + [name for name in varying if name not in ranked])[:2]
    with_features = {name: calibrators[name] for name in varying if calibrators[name].uses_features}
    with styled():
        plots = [
            _reliability(clean, bins, "reliability", of_clean),
            *(_reliability(other, bins, f"reliability_{index}") for index, other in enumerate(sets[1:], 2)),
            calibration_plots.severity(list(corrupted)) if corrupted else None,
            calibration_plots.rejection(of_clean),
            calibration_plots.contribution_histogram(of_clean),
            temperature_plots.softmax_at_temperatures(clean),
            temperature_plots.right_and_wrong(sets[:3], varying) if varying else None,
            temperature_plots.by_class(clean, varying) if varying else None,
            temperature_plots.interpolation(clean, with_features),
            temperature_plots.latents(clean, with_features, of_clean[UNCALIBRATED].contributions) if latents else None,
        ]
    return [plot for plot in plots if plot is not None]


def lead_plot(predicted: SetPredictions, recommended: str, bins: int) -> Plot:
    after = BASELINE_METHOD if recommended == UNCALIBRATED else recommended
    draw = binary_plots.rates_before_and_after if predicted.has_positive else calibration_plots.before_and_after
    return draw(predicted.as_single_label(), after, bins)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = _readable(value)
    return flat


def _readable(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_readable, value)) or "–"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value) or "–"


def render_page(report: Report, images: Mapping[str, bytes] | None = None) -> bytes:
    """The report as HTML. `images` are any plots that have been rendered already, as PNG by name."""
    images = dict(images or {})
    plots = [plot for plot in (report.lead, *report.plots) if plot is not None and plot.name not in images]
    images |= {plot.name: plot.render("png") for plot in with_progress(plots, "Drawing")}
    source = importlib.resources.files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    page = template.render(
        report=report,
        tables=map(compact, report.tables),
        display_rows=display_rows,
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        details={"Config": _flatten(report.config), "Versions and devices": describe_environment()},
    )
    return page.encode(errors="replace")
