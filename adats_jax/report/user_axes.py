"""The figure that users draw on their own axes. Matplotlib is slow to import, so it waits for the call."""

from typing import TYPE_CHECKING

import numpy as np

from adats_jax.evaluation.curves import row_curves
from adats_jax.evaluation.scores import score_rows
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.checks import check_targets, learn_schema
from adats_jax.inputs.independence import dense_codes
from adats_jax.limits import DEFAULT_BINS, IGNORE_LABEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_reliability(
    probabilities: Values,
    labels: Values,
    ax: "Axes | None" = None,
    *,
    bins: int = DEFAULT_BINS,
    label: str | None = None,
    color: str | tuple[float, ...] | None = None,
    band: bool = True,
    class_names: Values | None = None,
    ignore_label: int | str | None = IGNORE_LABEL,
    groups: Values | None = None,
    sample_weight: Values | None = None,
) -> "Axes":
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
    from adats_jax.report.reliability import draw_curve

    rows, schema = learn_schema(None, probabilities, None, labels, class_names, ignore_label, False)
    targets = check_targets(rows, schema, labels, ignore_label, groups, sample_weight)
    scored, _ = score_rows(lambda part: rows.probabilities(targets.source(part)), targets.labels, targets.weights, bins)
    units = np.arange(len(targets.labels)) if targets.groups is None else dense_codes(targets.groups)
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.gca()
    draw_curve(ax, row_curves(scored, units, int(bins)), color, label, band)
    ax.set(xlabel=ax.get_xlabel() or "confidence", ylabel=ax.get_ylabel() or "accuracy")
    return ax
