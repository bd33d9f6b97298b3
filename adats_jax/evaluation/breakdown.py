"""Scores broken down by segment and by class, each with a 95% interval. docs/methods.md has the method."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adats_jax.evaluation.predictions import Decisions
from adats_jax.evaluation.score_table import SCORES, RowScores, class_columns, score_chunk, score_probabilities
from adats_jax.inputs.independence import dense_codes, independent_units
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import MIN_ROWS_IN_A_MEAN
from adats_jax.metrics.bins import class_gap_sums, mean_class_error
from adats_jax.monitoring.bias import Bias
from adats_jax.monitoring.segments import judge_segments, segment_outcomes
from adats_jax.numerics.effective_size import effective_size, errors_for_95_percent
from adats_jax.numerics.tally import errors_by_chance, tally
from adats_jax.runtime.chunks import pad_rows
from adats_jax.runtime.compilation import default_settings
from adats_jax.runtime.progress import with_progress
from adats_jax.runtime.records import float32

_DRAWS = 64  # They give a standard error to 9%, which widens an interval by 2%.
_LENGTHS = (256, 1024, 4096, 16_384)  # Each is compiled once. Of more rows, a sample gives the standard errors.
_MAX_VALUES = 2**19  # Of the probabilities in that sample.
_ADDED_ROWS = 4
_FALSE_ALARMS = 0.05  # For all classes together.
_ALWAYS_SHOWN = 3  # Further classes are shown only if they are off beyond chance.
_MOST_SHOWN = 10


@functools.partial(jax.jit, static_argnames="bins")
def _draws(
    probabilities: jax.Array, labels: jax.Array, weights: jax.Array, factors: jax.Array, signs: jax.Array, bins: int
) -> dict[str, jax.Array]:
    """Each score with the rows' weights times `factors`; for a calibration error, what noise alone would give."""
    rows: RowScores = jax.tree.map(jnp.ravel, score_chunk(probabilities, labels, weights, bins)[0])
    said, outcomes, known = class_columns(probabilities, labels)
    cells = labels.size // len(labels)

    def reweighted(factor: jax.Array) -> dict[str, Any]:
        own = rows._replace(weights=rows.weights * factor.repeat(cells))
        return {name: score.of_rows(own, bins) for name, score in SCORES.items() if not score.is_error}

    def noise(sign: jax.Array) -> dict[str, Any]:
        flips = sign.repeat(cells)
        positive = rows.positive
        own = rows._replace(correct=rows.confidence + flips * (rows.correct - rows.confidence))
        if positive is not None:
            flipped = positive.probability + flips * (positive.is_positive - positive.probability)
            own = own._replace(positive=positive._replace(is_positive=flipped))
        gap_sums = class_gap_sums(said, said + sign[:, None] * (outcomes - said), weights, bins)
        errors = {name: score.of_rows(own, bins) for name, score in SCORES.items() if score.is_error}
        return errors | {"classwise_ece": mean_class_error(gap_sums, (weights[:, None] * known).sum(axis=0))}

    return jax.vmap(reweighted)(factors) | jax.vmap(noise)(signs)


def _added_rows(probabilities: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows that count only in the resamples, and their labels. Without them, rows that all agree would seem certain.

    Two are mistakes and one is right, as in Agresti and Coull's interval. The fourth is a hit for the last class where
    that is likeliest, which moves the average precision most. In a multi-label task each has one known cell.
    """
    cells = probabilities if probabilities.ndim == 2 else probabilities[:, 0]
    rows = np.append(rng.choice(len(cells), _ADDED_ROWS - 1), cells[:, -1].argmax())
    labels = np.append(np.argsort(-cells[rows[:-1]], axis=1, kind="stable")[range(3), (1, 1, 0)], cells.shape[1] - 1)
    if probabilities.ndim == 3:
        labels = np.where(np.arange(probabilities.shape[1]) == 0, labels[:, None], -1)
    return probabilities[rows], labels


def score_intervals(
    scores: dict[str, float],
    probabilities: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    bins: int,
) -> dict[str, tuple[float, float]]:
    """`scores` are those of these rows."""
    from scipy.special import stdtrit

    rng = np.random.default_rng(0)
    units = dense_codes(units)
    most = max(length for length in _LENGTHS if length * probabilities[0].size <= _MAX_VALUES or length == _LENGTHS[0])
    rows = np.argsort(rng.permutation(units.max() + 1)[units], kind="stable")[: most - _ADDED_ROWS]
    own_units = dense_codes(units[rows])
    size = effective_size(weights[rows], units[rows])
    added, added_labels = _added_rows(probabilities[rows], rng)
    count = own_units.max() + 1
    own_units = np.r_[own_units, count + np.arange(_ADDED_ROWS)]
    arrays = (
        float32(np.r_[probabilities[rows], added]),
        np.r_[labels[rows], added_labels].astype(np.int32),
        float32(np.r_[weights[rows], np.full(_ADDED_ROWS, weights[rows].sum() / size)]),
        float32(rng.exponential(size=(count + _ADDED_ROWS, _DRAWS))[own_units]),
        float32(rng.choice([-1, 1], (count + _ADDED_ROWS, _DRAWS))[own_units]),
    )
    length = next(length for length in _LENGTHS if length >= len(own_units))
    *padded, factors, signs = (pad_rows(array, length) for array in arrays)
    with default_settings():
        draws = jax.device_get(_draws(*padded, factors.T, signs.T, bins))

    errors = errors_for_95_percent(weights[rows], units[rows]) * stdtrit(_DRAWS - 1, 0.975) / 1.96
    intervals = {}
    shrinkage = np.sqrt(min(1, size / effective_size(weights, units)))
    for name, value in scores.items():
        # A calibration error is a norm of gaps, so it is no further from the true one than the norm of their noise.
        reach = shrinkage * (errors * draws[name].std(ddof=1) + SCORES[name].is_error * draws[name].mean())
        low, high = SCORES[name].limits
        if np.isfinite(reach):
            intervals[name] = max(low, value - float(reach)), min(high, value + float(reach))
    return intervals


def segment_scores(probabilities: np.ndarray, outputs: ClassifierOutputs, bins: int) -> dict[Any, dict[str, Any]]:
    """For each segment that has rows: its scores, an interval for each, and whether it is off beyond chance."""
    assert outputs.segments is not None
    labels = outputs.labels
    weights = outputs.row_weights
    units = independent_units(outputs)
    names = outputs.segment_names
    classes, said, outcomes = segment_outcomes(probabilities, labels, outputs.positive)
    totals = tally(said, outcomes, weights, units, outputs.segments, len(names))
    judged = judge_segments(classes, totals, outputs.class_names)
    counts = np.bincount(outputs.segments, minlength=len(names))
    members = np.split(np.argsort(outputs.segments, kind="stable"), np.cumsum(counts)[:-1])
    segments = {}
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
    labels = outputs.labels
    weights = outputs.row_weights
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
    classes = bias.classes
    weights = outputs.row_weights
    if outputs.multilabel:
        yes = probabilities[:, classes, 1]
        labels = outputs.labels[:, classes]
        when_predicted = tally(yes, np.where(yes > 0.5, labels, -1), weights, units)
    else:
        predicted = probabilities.argmax(axis=1)
        confidence = probabilities.max(axis=1, keepdims=True)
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
