"""A 95% interval for each score of one set of rows, by the bootstrap."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adats_jax.evaluation.score_table import SCORES, RowScores, class_columns, score_chunk
from adats_jax.inputs.dependence.independence import dense_codes
from adats_jax.metrics.bins import class_gap_sums, mean_class_error
from adats_jax.runtime.chunks import pad_rows
from adats_jax.runtime.compilation import default_settings
from adats_jax.runtime.records import float32
from adats_jax.statistics.effective_size import effective_size, errors_for_95_percent

_DRAWS = 64  # They give a standard error to 9%, which widens an interval by 2%.
# Rows are padded to one of these lengths, each of which is compiled once. Of more rows, a sample is used.
_LENGTHS = (256, 1024, 4096, 16_384)
_MAX_VALUES = 2**19  # The most probabilities that such a sample may hold.
_ADDED_ROWS = 4


@functools.partial(jax.jit, static_argnames="bins")
def _draws(
    probabilities: jax.Array, labels: jax.Array, weights: jax.Array, factors: jax.Array, signs: jax.Array, bins: int
) -> dict[str, jax.Array]:
    """Each score in each draw. `factors` and `signs` are shaped (draws, rows).

    An ordinary score is worked out with the rows' weights times `factors` (the Bayesian bootstrap). For a calibration
    error, the rows' residuals are multiplied by `signs` (the wild bootstrap), which gives what noise alone would score.
    """
    rows: RowScores = jax.tree.map(jnp.ravel, score_chunk(probabilities, labels, weights, bins)[0])
    forecasts, outcomes, known = class_columns(probabilities, labels)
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
        gap_sums = class_gap_sums(forecasts, forecasts + sign[:, None] * (outcomes - forecasts), weights, bins)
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
    by_rank = np.argsort(-cells[rows[:-1]], axis=1, kind="stable")
    labels = np.array([by_rank[0, 1], by_rank[1, 1], by_rank[2, 0], cells.shape[1] - 1])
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
    least_rows: int = 0,
) -> dict[str, tuple[float, float]]:
    """An interval about each of `scores`, which are those of these rows. Rows of one unit are resampled together.

    `least_rows` is as for `score_probabilities`.
    """
    from scipy.special import stdtrit

    rng = np.random.default_rng(0)
    units = dense_codes(units)
    affordable = [length for length in _LENGTHS if length * probabilities[0].size <= _MAX_VALUES]
    most = max(affordable, default=_LENGTHS[0])
    shuffled_units = rng.permutation(units.max() + 1)[units]
    rows = np.argsort(shuffled_units, kind="stable")[: most - _ADDED_ROWS]
    size = effective_size(weights[rows], units[rows])

    added, added_labels = _added_rows(probabilities[rows], rng)
    added_weights = np.full(_ADDED_ROWS, weights[rows].sum() / size)
    own_units = dense_codes(units[rows])
    count = own_units.max() + 1
    own_units = np.r_[own_units, count + np.arange(_ADDED_ROWS)]
    factors = float32(rng.exponential(size=(count + _ADDED_ROWS, _DRAWS))[own_units])
    signs = float32(rng.choice([-1, 1], (count + _ADDED_ROWS, _DRAWS))[own_units])
    length = next(length for length in _LENGTHS if length >= max(len(own_units), min(least_rows, most)))
    with default_settings():
        on_device = _draws(
            pad_rows(float32(np.r_[probabilities[rows], added]), length),
            pad_rows(np.r_[labels[rows], added_labels].astype(np.int32), length),
            pad_rows(float32(np.r_[weights[rows], added_weights]), length),
            pad_rows(factors, length).T,
            pad_rows(signs, length).T,
            bins,
        )
        draws = jax.device_get(on_device)

    critical_value = errors_for_95_percent(weights[rows], units[rows]) * stdtrit(_DRAWS - 1, 0.975) / 1.96
    shrinkage = np.sqrt(min(1, size / effective_size(weights, units)))  # All the rows are less noisy than the sample.
    intervals = {}
    for name, value in scores.items():
        margin = critical_value * draws[name].std(ddof=1)
        if SCORES[name].is_error:
            # A calibration error is a norm of gaps, so it is no further from the true one than the norm of their noise.
            margin = margin + draws[name].mean()
        margin = shrinkage * margin
        low, high = SCORES[name].limits
        if np.isfinite(margin):
            intervals[name] = max(low, value - float(margin)), min(high, value + float(margin))
    return intervals
