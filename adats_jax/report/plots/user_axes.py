"""The figure that users draw on their own axes. Matplotlib is slow to import, so it waits for the call."""

from typing import TYPE_CHECKING

import numpy as np

from adats_jax.errors import InputError
from adats_jax.evaluation.curves import rate_curve, row_curves
from adats_jax.evaluation.score_table import score_rows
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.checks import check_labelled
from adats_jax.inputs.dependence.independence import dense_codes
from adats_jax.limits import DEFAULT_BINS, IGNORE_LABEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RARE = 0.1  # Below this rate, most rows fall in the last bin or two of confidence.


def plot_reliability(
    probabilities: Values,
    labels: Values,
    ax: "Axes | None" = None,
    *,
    bins: int = DEFAULT_BINS,
    label: str | None = None,
    color: str | tuple[float, ...] | None = None,
    band: bool = True,
    positive: bool | None = None,
    class_names: Values | None = None,
    ignore_label: int | str | None = IGNORE_LABEL,
    groups: Values | None = None,
    sample_weight: Values | None = None,
    trust_labels: bool = False,
) -> "Axes":
    """Draw accuracy against confidence, with a dot for each bin of the ECE. A larger dot has more rows.

    Bins of fewer than 10 rows are not joined. Call it again on the same axes to add a curve.

    With rare positives, that can look perfect when every probability is many times too high; see `positive`.

    Args:
        probabilities: as for `evaluate`.
        labels: as for `evaluate`.
        ax: the Matplotlib axes to draw on; by default, pyplot's current ones.
        bins: the number of bins, of equal width; with `positive`, the most.
        label: the curve's entry in a legend.
        color: by default, the axes' next colour.
        band: shade where a calibrated bin's accuracy lies 19 times in 20; with `positive`, draw each rate's interval.
        positive: draw the rate of the positive class, as `evaluate` chooses it, against its probability instead, on
            log-odds axes. It needs two classes, and is the default if one of them has under a tenth of the rows.
        class_names: as for `evaluate`.
        ignore_label: as for `evaluate`.
        groups: an id shared by rows that are not independent, which widens the band.
        sample_weight: as for `evaluate`.
        trust_labels: as for `fit`.

    Returns:
        The axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> ax = Figure().add_subplot()
        >>> ax = plot_reliability(calibrator.predict_proba(logits, features), labels, ax, label="adats")
        >>> ax.figure.savefig("reliability.pdf")
    """
    from adats_jax.report.plots.binary import draw_rates, rate_limits
    from adats_jax.report.plots.calibration import draw_curve
    from adats_jax.report.plots.style import short

    labelled = check_labelled(
        probabilities=probabilities,
        labels=labels,
        class_names=class_names,
        ignore_label=ignore_label,
        trust_labels=trust_labels,
        groups=groups,
        sample_weight=sample_weight,
    )
    schema = labelled.schema
    column = schema.positive_column
    scored, _ = score_rows(
        lambda part: labelled.rows.probabilities(labelled.source(part)), labelled.labels, labelled.weights, bins, column
    )
    units = np.arange(len(labelled.labels)) if labelled.groups is None else dense_codes(labelled.groups)
    if positive is None:
        rarest_count = np.bincount(labelled.labels, minlength=2).min()
        positive = schema.num_classes == 2 and rarest_count < _RARE * len(units)
    if positive and schema.num_classes > 2:
        raise InputError(f"positive=True needs two classes, and there are {schema.num_classes}")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.gca()
    if positive:
        curve = rate_curve(scored, units, int(bins))
        limits = rate_limits([curve])
        if ax.get_xscale() == "logit":  # An earlier curve stays in view.
            limits = min(limits[0], ax.get_xlim()[0]), max(limits[1], ax.get_xlim()[1])
        draw_rates(ax, curve, color, label, limits, band)
        of_class = " of class 1" if schema.class_names is None else f" of {short(schema.class_names[column])}"
        ax.set(xlabel=ax.get_xlabel() or f"probability{of_class}", ylabel=ax.get_ylabel() or "observed rate")
        return ax
    draw_curve(ax, row_curves(scored, units, int(bins)), color, label, band)
    ax.set(xlabel=ax.get_xlabel() or "confidence", ylabel=ax.get_ylabel() or "accuracy")
    return ax
