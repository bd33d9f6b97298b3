"""Selection bias: labelled rows are seldom a random sample, so this estimates how many rows each one stands for."""

from typing import NamedTuple

import numpy as np

from adats_jax.statistics import rates
from adats_jax.statistics.effective_size import design_effect, effective_size
from adats_jax.statistics.tally import SIGNIFICANCE

_DECILES = 10  # With a few dozen labels, finer strata would be mostly empty.
_STANDARD_ERRORS_IN_THE_SUM = 3.0  # How far the number of rows that labels stand for may stray by chance.
_PRIOR_UNITS = 5  # With fewer labelled groups than about this, the rows of a group are taken to agree.
WELL_REPRESENTED = 0.8  # Labels should stand for this share of the rows. They can miss one decile by chance.


class ServedScores(NamedTuple):
    """What people choose rows for review by: the classifier's own prediction, and the confidence in it."""

    predicted: np.ndarray
    confidence: np.ndarray
    weights: np.ndarray


class LabelRates(NamedTuple):
    """How much more often than average rows of a like score have a label."""

    of_rows: np.ndarray
    of_labelled: np.ndarray


def _counts(strata: list[np.ndarray], row_weights: np.ndarray, label_weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The number of labels in each stratum, and the number that a random sample would have.

    `strata` holds two arrays: the stratum of each row, and that of each labelled row.
    """
    of_rows, of_labelled = strata
    size = max(of_rows.max(), of_labelled.max()) + 1
    expected = np.bincount(of_rows, row_weights, size) * (label_weights.sum() / row_weights.sum())
    return np.bincount(of_labelled, label_weights, size), expected + 1e-9


def label_rates(rows: ServedScores, labelled: ServedScores) -> LabelRates:
    """For each row, how often rows with a score like its own have a label, relative to the average.

    The rates are all 1, unless a test finds that labels favour some predicted classes or some deciles of the score. The
    weights of `labelled` add up to its effective sample size.
    """
    from scipy.special import chdtri, gammainc

    both = rows, labelled
    counts, expected = _counts([one.predicted for one in both], rows.weights, labelled.weights)
    poisson_tail = np.minimum(gammainc(counts, expected), 1 - gammainc(counts + 1, expected))
    # A predicted class with too many or too few labels gets a stratum of its own. The others share stratum 0.
    is_unusual = poisson_tail < SIGNIFICANCE / 2 / len(counts)
    stratum_of_class = np.where(is_unusual, np.arange(1, len(counts) + 1), 0)
    strata = [stratum_of_class[one.predicted] for one in both]
    counts, expected = _counts(strata, rows.weights, labelled.weights)
    by_class = (counts / expected)[strata[0]]

    # With two classes, this score follows the probability of the rarer one.
    commonest = np.bincount(rows.predicted, rows.weights).argmax()
    scores = [np.where(one.predicted == commonest, -one.confidence, one.confidence) for one in both]
    edges = np.quantile(scores[0], np.arange(1, _DECILES) / _DECILES, weights=rows.weights, method="inverted_cdf")
    deciles = [np.searchsorted(edges, score) for score in scores]
    counts, expected = _counts(deciles, rows.weights * by_class + 1e-12, labelled.weights)
    chi_squared = (np.square(counts - expected) / expected).sum()
    if chi_squared > chdtri(_DECILES - 1, SIGNIFICANCE):
        strata = [_DECILES * stratum + decile for stratum, decile in zip(strata, deciles, strict=True)]
    counts, expected = _counts(strata, rows.weights, labelled.weights)
    by_stratum = counts / expected
    return LabelRates(of_rows=by_stratum[strata[0]], of_labelled=by_stratum[strata[1]])


class LabelSample(NamedTuple):
    """Labelled rows as a sample of all `rows`. Each stands for one over its chance of getting a label."""

    sampling_weights: np.ndarray
    rows: float
    units: np.ndarray  # A code for each, shared by rows that are not independent.

    @property
    def _margin(self) -> float:
        """How far chance may take the sum of `sampling_weights` from the number of rows."""
        by_unit = np.bincount(self.units, np.sqrt((self.sampling_weights * (self.sampling_weights - 1)).clip(0)))
        return float(_STANDARD_ERRORS_IN_THE_SUM * np.linalg.norm(by_unit) + 1e-4 * self.rows)

    @property
    def represented(self) -> float:
        """The share of rows that had a chance of a label."""
        total = float(self.sampling_weights.sum())
        return 1.0 if total + self._margin >= self.rows else total / self.rows

    @property
    def overcounts(self) -> bool:
        """Whether the labels stand for more rows than there are, which means that their chances are too small."""
        return bool(self.sampling_weights.sum() - self._margin > self.rows)

    @property
    def noise_if_units_agree(self) -> float:
        """The most noise that a rate among these rows can have."""
        return self.residual(np.ones(len(self.units)), np.ones(len(self.units))).noise

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.sampling_weights))

    def residual(self, outcomes: np.ndarray, forecasts: np.ndarray) -> rates.Residual:
        return rates.residual(outcomes, forecasts, self.sampling_weights, 1 / self.sampling_weights.clip(1), self.units)

    def design_effect(self, residuals: np.ndarray) -> float:
        """How many of these rows are worth one independent row."""
        groups = effective_size(self.sampling_weights, self.units)
        as_seen = design_effect(residuals, self.sampling_weights, self.units)
        if_units_agree = effective_size(self.sampling_weights) / groups
        return (groups * as_seen + _PRIOR_UNITS * if_units_agree) / (groups + _PRIOR_UNITS)
