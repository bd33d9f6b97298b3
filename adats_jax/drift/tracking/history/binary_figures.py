"""What the owner of a model of two classes watches in a period: recall, precision, AUROC, observed over expected.

All are of the rows as they were served. Like accuracy, they are of this period's rows, and exact once all have a label.
"""

from typing import Any

import numpy as np

from adats_jax.drift.tracking.storage.period_rows import PeriodRows
from adats_jax.statistics.rank_test import auroc
from adats_jax.statistics.rates import interval
from adats_jax.statistics.selection_bias import WELL_REPRESENTED, LabelSample

FIGURES = ("recall", "precision", "auroc", "observed_to_expected")
UNKNOWN = dict.fromkeys(name for figure in FIGURES for name in (figure, f"{figure}_interval"))

_Estimate = tuple[float, float]  # A rate, and its noise as in `rates.Residual`.


def _among(sample: LabelSample, members: np.ndarray, rows: float = 0) -> LabelSample:
    return LabelSample(sample.sampling_weights[members], rows, sample.units[members])


def _noise_among(sample: LabelSample, members: np.ndarray) -> float:
    """The most noise that a rate among the members of a class can have.

    Its few labels may by chance all be of rows that were likely to get one. So the other rows' chances count too.
    """
    own = _among(sample, members)
    usual_weight = np.average(sample.sampling_weights, weights=sample.sampling_weights)
    return max(own.noise_if_units_agree, float((usual_weight - 1) / own.sampling_weights.sum()))


def _recall(sample: LabelSample, is_flagged: np.ndarray, is_positive: np.ndarray) -> _Estimate | None:
    if not sample.sampling_weights[is_positive].any():
        return None
    return _among(sample, is_positive).mean(is_flagged[is_positive]), _noise_among(sample, is_positive)


def _auroc(sample: LabelSample, scores: np.ndarray, is_positive: np.ndarray) -> _Estimate | None:
    """Each class adds at most about half the noise that a rate among its rows would have (Hanley and McNeil)."""
    classes = is_positive, ~is_positive
    if not all(sample.sampling_weights[members].any() for members in classes):
        return None
    noise = sum(_noise_among(sample, members) for members in classes) / 2
    return auroc(scores, is_positive, sample.sampling_weights), noise


def _with_interval(name: str, estimate: _Estimate | None, unit: float = 1.0) -> dict[str, Any]:
    if estimate is None:
        return {}
    rate = float(np.clip(estimate[0], 0, 1))
    low, high = interval(rate, estimate[1], represented=1.0)
    return {name: rate / unit, f"{name}_interval": (low / unit, high / unit)}


def binary_figures(rows: PeriodRows, sample: LabelSample, positive: int) -> dict[str, Any]:
    """The `FIGURES` that the labels can support, each with its 95% interval."""
    labelled = rows.is_labelled
    is_positive = rows.labels[labelled] == positive
    is_flagged = rows.flagged[labelled] == 1
    has_flags = rows.flagged.min() >= 0
    figures: dict[str, Any] = {}

    # Often only the flagged rows get labels. They show the precision, and nothing else.
    of_flagged = _among(sample, is_flagged, rows=int((rows.flagged == 1).sum()))
    if has_flags and of_flagged.sampling_weights.any() and of_flagged.represented >= WELL_REPRESENTED:
        hits = is_positive[is_flagged]
        figures |= _with_interval("precision", of_flagged.residual(hits, forecasts=np.zeros(len(hits))))
    if sample.represented < 1:
        return figures

    if has_flags:
        figures |= _with_interval("recall", _recall(sample, is_flagged, is_positive))
    odds = rows.probabilities[:, positive] / rows.probabilities[:, 1 - positive].astype(np.float64)
    figures |= _with_interval("auroc", _auroc(sample, odds, is_positive))
    expected = float(rows.class_totals[:, positive].sum()) / len(labelled)
    surplus = sample.residual(is_positive, rows.probabilities[:, positive])
    return figures | _with_interval("observed_to_expected", (expected + surplus.mean, surplus.noise), unit=expected)
