"""Scores broken down by segment, and by class."""

from typing import Any

import numpy as np

from adats_jax.evaluation.intervals import score_intervals
from adats_jax.evaluation.predictions import Decisions
from adats_jax.evaluation.scores import score_probabilities
from adats_jax.inputs.independence import independent_units
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import MIN_ROWS_IN_A_MEAN
from adats_jax.monitoring.bias import Bias
from adats_jax.monitoring.segments import judge_segments, segment_outcomes
from adats_jax.numerics.tally import errors_by_chance, tally
from adats_jax.runtime.progress import with_progress

_FALSE_ALARMS = 0.05  # For all classes together.
_ALWAYS_SHOWN, _MOST_SHOWN = 3, 10  # Classes past the first few are shown only if they are off beyond chance.


def segment_scores(probabilities: np.ndarray, outputs: ClassifierOutputs, bins: int) -> dict[Any, dict[str, Any]]:
    """For each segment that has rows: its scores, an interval for each, and whether it is off beyond chance."""
    assert outputs.segments is not None
    labels, weights, units, names = (
        outputs.labels,
        outputs.row_weights,
        independent_units(outputs),
        outputs.segment_names,
    )
    classes, said, outcomes = segment_outcomes(probabilities, labels, outputs.positive)
    totals = tally(said, outcomes, weights, units, outputs.segments, len(names))
    judged, counts = (
        judge_segments(classes, totals, outputs.class_names),
        np.bincount(outputs.segments, minlength=len(names)),
    )
    members, segments = np.split(np.argsort(outputs.segments, kind="stable"), np.cumsum(counts)[:-1]), {}
    for code in with_progress(np.flatnonzero(counts).tolist(), "Scoring the segments"):
        rows = members[code]
        own = probabilities[rows], labels[rows]
        if outputs.positive == 0 and outputs.num_classes == 2:  # No other score depends on the order of the classes.
            own = own[0][:, ::-1], 1 - own[1]
        scores = score_probabilities(*own, None if outputs.weights is None else weights[rows], bins)
        intervals = score_intervals(scores, *own, weights[rows], units[rows], bins)
        segments[names[code]] = {
            "rows": len(rows),
            **scores,
            **{f"{name}_interval": ends for name, ends in intervals.items()},
            **judged[code],
        }
    return segments


def class_coverage(outputs: ClassifierOutputs, decisions: Decisions) -> list[dict[str, Any]]:
    """How often the sets hold each class, and how often they would with `per_class`. The least covered come first."""
    labels, weights = outputs.labels, outputs.row_weights
    counts = np.bincount(labels)
    totals = np.bincount(labels, weights).clip(1e-30)
    coverage = np.bincount(labels, weights * decisions.covered) / totals
    per_class = np.bincount(labels, weights * decisions.covered_per_class) / totals
    classes = np.flatnonzero(counts >= MIN_ROWS_IN_A_MEAN)
    return [
        {
            "class": int(label) if outputs.class_names is None else outputs.class_names[label],
            "rows": int(counts[label]),
            "coverage": float(coverage[label]),
            "coverage_per_class": float(per_class[label]),
        }
        for label in classes[np.argsort(coverage[classes], kind="stable")]
    ]


def worst_classes(
    probabilities: np.ndarray, bias: Bias, outputs: ClassifierOutputs, units: np.ndarray
) -> list[dict[str, Any]]:
    """By the larger of two tests: of a class's count, and of the accuracy of the rows that it is predicted for."""
    classes, weights = bias.classes, outputs.row_weights
    if outputs.multilabel:
        yes, labels = probabilities[:, classes, 1], outputs.labels[:, classes]
        when_predicted = tally(yes, np.where(yes > 0.5, labels, -1), weights, units)
    else:
        predicted, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1, keepdims=True)
        by_class = tally(
            confidence, (predicted == outputs.labels)[:, None], weights, units, predicted, outputs.num_classes
        )
        when_predicted = type(by_class)(*(values[classes].T for values in by_class))
    errors = np.maximum(*(np.abs(one.standard_errors()[0]) for one in (bias.totals, when_predicted)))
    is_off = errors > errors_by_chance(_FALSE_ALARMS, 2 * len(classes))
    return [
        {
            "class": int(classes[place]) if outputs.class_names is None else outputs.class_names[classes[place]],
            "share": float(bias.totals.rate[0, place]),
            "mean_probability": float(bias.totals.mean_probability[0, place]),
            "predicted_rows": int(rows := when_predicted.rows[0, place]),
            "confidence": float(when_predicted.mean_probability[0, place]) if rows else None,
            "accuracy": float(when_predicted.rate[0, place]) if rows else None,
            "is_off": bool(is_off[place]),
        }
        for place in np.argsort(-errors, kind="stable")[: np.clip(is_off.sum(), _ALWAYS_SHOWN, _MOST_SHOWN)]
    ]
