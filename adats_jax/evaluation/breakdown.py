"""Scores broken down by segment and by class, each with a 95% interval."""

from typing import Any

import numpy as np

from adats_jax.evaluation.predictions import Decisions
from adats_jax.evaluation.score_intervals import score_intervals
from adats_jax.evaluation.score_table import score_probabilities, without_positive
from adats_jax.inputs.dependence.independence import independent_units
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import MIN_ROWS_IN_A_MEAN
from adats_jax.runtime.progress import with_progress
from adats_jax.statistics.bias import Bias
from adats_jax.statistics.segments import judge_segments, segment_outcomes
from adats_jax.statistics.tally import FAMILY_WISE_ERROR, Tally, errors_by_chance, tally

_ALWAYS_SHOWN = 3  # Further classes are shown only if they are off beyond chance.
_MOST_SHOWN = 10
# In probabilities, over all segments. Each takes about as long as compiling for one more size.
_CHEAP_TO_SCORE = 2**21
_CHEAP_TO_RESAMPLE = 2**16


def _padded_sizes(counts: np.ndarray, width: int) -> tuple[int, int]:
    """How many rows segments are padded to, for their scores and for their intervals.

    Otherwise each size of segment would compile its own programs, which takes longer than scoring much padding.
    """
    rows = int(counts.sum())
    cells = int(np.count_nonzero(counts)) * width
    return rows if cells * rows <= _CHEAP_TO_SCORE else 0, min(int(counts.max()), _CHEAP_TO_RESAMPLE // cells)


def segment_scores(probabilities: np.ndarray, outputs: ClassifierOutputs, bins: int) -> dict[Any, dict[str, Any]]:
    """For each segment that has rows: its scores, an interval for each, and whether it is off beyond chance."""
    assert outputs.segments is not None
    labels = outputs.labels
    weights = outputs.row_weights
    units = independent_units(outputs)
    names = outputs.segment_names
    classes, forecasts, outcomes = segment_outcomes(probabilities, labels, outputs.positive)
    totals = tally(forecasts, outcomes, weights, units, outputs.segments, len(names))
    judged = judge_segments(classes, totals, outputs.class_names)
    counts = np.bincount(outputs.segments, minlength=len(names))
    members = np.split(np.argsort(outputs.segments, kind="stable"), np.cumsum(counts)[:-1])
    least_scored, least_resampled = _padded_sizes(counts, probabilities[0].size)
    segments = {}
    for code in with_progress(np.flatnonzero(counts).tolist(), "Scoring the segments"):
        rows = members[code]
        own_probabilities = probabilities[rows]
        own_labels = labels[rows]
        # The binary scores are of class 1, so the classes are swapped. No other score depends on their order.
        if outputs.positive == 0 and outputs.num_classes == 2:
            own_probabilities = own_probabilities[:, ::-1]
            own_labels = 1 - own_labels
        given_weights = None if outputs.weights is None else weights[rows]
        scores = score_probabilities(own_probabilities, own_labels, given_weights, bins, least_rows=least_scored)
        if outputs.lacks_positive:
            scores = without_positive(scores)
        intervals = score_intervals(
            scores, own_probabilities, own_labels, weights[rows], units[rows], bins, least_resampled
        )
        segments[names[code]] = {
            "rows": len(rows),
            **scores,
            **{f"{name}_interval": ends for name, ends in intervals.items()},
            **judged[code],
        }
    return segments


def _class_name(outputs: ClassifierOutputs, label: int) -> int | str:
    return int(label) if outputs.class_names is None else outputs.class_names[label]


def class_coverage(outputs: ClassifierOutputs, decisions: Decisions) -> list[dict[str, Any]]:
    """How often the sets hold each class, and how often they would with `per_class`. The least covered come first."""
    labels = outputs.labels
    weights = outputs.row_weights
    counts = np.bincount(labels)
    totals = np.bincount(labels, weights).clip(1e-30)
    coverage = np.bincount(labels, weights * decisions.covered) / totals
    per_class = np.bincount(labels, weights * decisions.covered_per_class) / totals
    classes = np.flatnonzero(counts >= MIN_ROWS_IN_A_MEAN)
    return [
        {
            "class": _class_name(outputs, label),
            "rows": int(counts[label]),
            "coverage": float(coverage[label]),
            "coverage_per_class": float(per_class[label]),
        }
        for label in classes[np.argsort(coverage[classes], kind="stable")]
    ]


def worst_classes(
    probabilities: np.ndarray, bias: Bias, outputs: ClassifierOutputs, units: np.ndarray
) -> list[dict[str, Any]]:
    """The classes that are worst calibrated, worst first.

    Each is ranked by the larger of two z-scores: that of its count, and that of the accuracy of the rows that it is
    predicted for.
    """
    classes = bias.classes
    weights = outputs.row_weights
    if outputs.multilabel:
        yes = probabilities[:, classes, 1]
        labels = outputs.labels[:, classes]
        when_predicted = tally(yes, np.where(yes > 0.5, labels, -1), weights, units)
    else:
        predicted = probabilities.argmax(axis=1)
        confidence = probabilities.max(axis=1, keepdims=True)
        correct = (predicted == outputs.labels)[:, None]
        by_class = tally(confidence, correct, weights, units, predicted, outputs.num_classes)
        when_predicted = Tally(*(values[classes].T for values in by_class))
    z_scores = np.maximum(np.abs(bias.totals.standard_errors()[0]), np.abs(when_predicted.standard_errors()[0]))
    is_off = z_scores > errors_by_chance(FAMILY_WISE_ERROR, 2 * len(classes))
    shown = np.clip(is_off.sum(), _ALWAYS_SHOWN, _MOST_SHOWN)
    records = []
    for place in np.argsort(-z_scores, kind="stable")[:shown]:
        rows = when_predicted.rows[0, place]
        records.append(
            {
                "class": _class_name(outputs, classes[place]),
                "share": float(bias.totals.rate[0, place]),
                "mean_probability": float(bias.totals.mean_probability[0, place]),
                "predicted_rows": int(rows),
                "confidence": float(when_predicted.mean_probability[0, place]) if rows else None,
                "accuracy": float(when_predicted.rate[0, place]) if rows else None,
                "is_off": bool(is_off[place]),
            }
        )
    return records
