"""How much of a difference between methods is noise. A resample is a new weight for each independent unit."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse
from scipy.special import stdtrit

from adats_jax.evaluation.predictions import SetPredictions
from adats_jax.evaluation.score_table import RowScores
from adats_jax.metrics.bins import equal_width_bins, equal_width_index
from adats_jax.runtime.chunks import padded
from adats_jax.runtime.compilation import default_settings
from adats_jax.statistics.effective_size import errors_for_95_percent

_RESAMPLES = 1000  # They give a standard error to about 2%.
_MAX_UNITS = 4096  # More units are merged at random into this many, which leaves the standard errors as they are.
_LABEL_DRAWS = 200  # They give the ECE floor to about 2%.
_MAX_DRAWN_LABELS = 10**7
_ROUNDING = 1e-6  # Of a score in float32.
_NEGLIGIBLE = 1e-4  # Rounding alone can make two copies of one method differ this little, in every resample.


class Difference(NamedTuple):
    """A method's score minus the baseline's, with a 95% interval."""

    value: float
    low: float
    high: float

    @property
    def is_lower(self) -> bool:
        return self.high < 0 and self.value < -_NEGLIGIBLE

    @property
    def is_higher(self) -> bool:
        return self.low > 0 and self.value > _NEGLIGIBLE


class Differences(NamedTuple):
    nll: Difference  # As a share of the baseline's NLL.
    ece: Difference
    accuracy: Difference


class Resampled(NamedTuple):
    scores: np.ndarray  # (3, draws): NLL, ECE and accuracy. The first draw is the rows as they are.
    ece_bias: float  # The most by which noise may have raised the ECE.
    critical_value: float  # Half the width of a 95% interval in standard errors, at this effective sample size.


_bin_index = jax.jit(equal_width_index, static_argnames="bins")


def _resample(rows: RowScores, units: np.ndarray, draws: np.ndarray, bins: int, critical_value: float) -> Resampled:
    """Score one method on each resample. `draws` counts how often each unit was drawn, shaped (units, draws)."""

    def mean_terms(values: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """The weighted mean of `values` in each draw, split into the `terms` that the rows belong to."""
        by_unit = sparse.csr_array((weights * values, (terms, units)))
        return by_unit @ draws / total_weights

    weights = np.asarray(rows.weights, np.float64)
    total_weights = np.maximum(np.bincount(units, weights) @ draws, 1e-300)  # A draw may hold no labelled unit.
    confidence = np.asarray(rows.confidence, np.float64)
    correct = np.asarray(rows.correct, np.float64)
    with default_settings():
        bin_of_row = np.asarray(_bin_index(padded(rows.confidence), bins))[: len(units)]
    gaps = mean_terms(confidence - correct, bin_of_row).T
    one_term = np.zeros_like(units)
    nll = mean_terms(np.asarray(rows.nll), one_term)[0]
    accuracy = mean_terms(correct, one_term)[0]
    scores = np.stack([nll, np.abs(gaps).sum(axis=1), accuracy])
    # ECE is the sum of |gap| over bins. Noise e raises a bin's term by E|gap + e| - |gap|, which is largest for a
    # gap of 0. So each true gap is taken to be as near 0 as two standard errors allow.
    noise = gaps[1:] - gaps[0]
    least_gaps = np.maximum(np.abs(gaps[0]) - 2 * noise.std(axis=0), 0)
    raised = (np.abs(least_gaps + noise) + np.abs(least_gaps - noise)).mean(axis=0) / 2 - least_gaps
    return Resampled(scores, float(raised.sum()), critical_value)


def _margins_of_error(resampled: np.ndarray, critical_value: float) -> np.ndarray:
    """How far the interval of each score reaches below and above its value: (2, scores), from (scores, draws).

    A few confident mistakes skew a difference in NLL, so the side of the long tail gets Hall's correction for skewness.
    """
    standard_error = resampled.std(axis=1)
    third_moment = np.mean((resampled - resampled.mean(axis=1, keepdims=True)) ** 3, axis=1)
    skewness = third_moment / np.maximum(standard_error, 1e-12) ** 3
    correction = np.maximum([-skewness, skewness], 0) * (2 * 1.96**2 + 1) / 6
    return standard_error * (critical_value + correction)


def resample(rows: Mapping[Any, RowScores], units: np.ndarray, bins: int, seed: int) -> dict[Any, Resampled]:
    """Score each of `rows` on the same bootstrap resamples.

    The resamples depend only on the units and the seed, so the results of separate calls are paired too.
    """
    rng = np.random.default_rng(seed)
    critical_value = errors_for_95_percent(next(iter(rows.values())).weights, units)
    merged = (rng.permutation(units.max() + 1) % _MAX_UNITS)[units]
    count = merged.max() + 1
    resamples = [np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES - 1)]
    draws = np.column_stack([np.ones(count), *resamples])
    return {name: _resample(own, merged, draws, bins, critical_value) for name, own in rows.items()}


def mean_of(parts: Sequence[Resampled]) -> Resampled:
    """The mean score of several sets or fits, in each resample."""
    return Resampled(*(np.mean(field, axis=0) for field in zip(*parts, strict=True)))


def paired_differences(own: Sequence[Resampled], baseline: Sequence[Resampled]) -> Differences:
    """A method's scores minus the baseline's, from one or more independent runs on the same rows, such as seeds.

    The runs are averaged, and their spread widens the intervals. The interval of ECE is also widened by how much noise
    may have raised each method's ECE, which resampling alone does not show.
    """
    base = np.array([run.scores for run in baseline], np.float64)
    changes = np.array([run.scores for run in own]) - base  # (runs, scores, draws)
    changes[:, 0] /= np.maximum(base[:, 0].mean(axis=0), 1e-12)
    value = changes[..., 0].mean(axis=0)
    margins = _margins_of_error(changes[..., 1:].mean(axis=0), baseline[0].critical_value)
    runs = len(own)
    if runs > 1:
        of_seeds = stdtrit(runs - 1, 0.975) * changes[..., 0].std(axis=0, ddof=1) / np.sqrt(runs)
        margins = np.hypot(margins, of_seeds)
    low = value - margins[0]
    high = value + margins[1]
    if np.abs(changes).max() > _ROUNDING:  # A method that equals the baseline has the same bias.
        low[1] -= mean_of(own).ece_bias
        high[1] += mean_of(baseline).ece_bias
    nll, ece, accuracy = map(Difference, value.tolist(), low.tolist(), high.tolist())
    return Differences(nll, ece, accuracy)


def resampled_runs(predicted: SetPredictions, bins: int, seed: int) -> dict[str, list[Resampled]]:
    """Each method's one run on a set."""
    return {method: [own] for method, own in resample(predicted.row_scores, predicted.units, bins, seed).items()}


def differences_from(baseline: str, runs: Mapping[str, Sequence[Resampled]]) -> dict[str, Differences]:
    """Each method's scores minus those of `baseline`."""
    return {method: paired_differences(own, runs[baseline]) for method, own in runs.items()}


def paired_bootstrap(predicted: SetPredictions, baseline: str, bins: int, seed: int) -> dict[str, Differences]:
    return differences_from(baseline, resampled_runs(predicted, bins, seed))


@functools.partial(jax.jit, static_argnames="bins")
def _mean_ece(confidence: jax.Array, outcomes: jax.Array, weights: jax.Array, bins: int) -> jax.Array:
    def ece(correct: jax.Array) -> jax.Array:
        return equal_width_bins(confidence, correct, weights, bins).expected_error()

    return jax.vmap(ece)(outcomes).mean()


def ece_if_calibrated(rows: RowScores, bins: int, seed: int) -> float:
    """The ECE floor: the mean ECE of a perfectly calibrated model with these confidences, found by simulation."""
    confidence, weights = padded((rows.confidence, rows.weights))
    rng = np.random.default_rng(seed)
    draws = max(10, min(_LABEL_DRAWS, _MAX_DRAWN_LABELS // len(weights)))
    outcomes = np.stack([rng.random(len(weights), np.float32) < confidence for _ in range(draws)])
    with default_settings():
        return float(_mean_ece(confidence, outcomes, weights, bins))
