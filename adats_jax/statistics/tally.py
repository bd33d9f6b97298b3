"""Whether outcomes come as often as their probabilities say.

Rows at low probability add rare hits, and rows at high probability rare misses. So the surplus of outcomes is taken as
a difference of two Poisson counts, which unlike a Gaussian holds for a handful of positives too. The test is their
likelihood ratio, with a continuity correction, scaled by the design effect.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.runtime.chunks import chunk_slices
from adats_jax.runtime.records import float64

# The chance of a false finding. An alarm that may fire every day has a stricter level, in `ordinary_periods.py`.
SIGNIFICANCE = 0.01  # For a test that changes what the product does or advises.
FAMILY_WISE_ERROR = 0.05  # For all the segments, or all the classes, that a report marks as off.
_TINY = 1e-12


class Tally(NamedTuple):
    """Weighted sums over rows, each shaped (segments, outcomes). Tallies of independent rows add up."""

    weight: np.ndarray
    observed: np.ndarray
    expected: np.ndarray
    rare_hits: np.ndarray  # The sum of p, where that is under a half.
    rare_misses: np.ndarray  # The sum of 1 - p, elsewhere.
    variance: np.ndarray  # The sum of p (1 - p).
    row_squares: np.ndarray  # The sum of w (y - p)^2.
    unit_squares: np.ndarray  # The sum over units of (sum of w (y - p))^2.
    rows: np.ndarray  # The number of rows, without their weights.

    @property
    def rate(self) -> np.ndarray:
        return self.observed / (self.weight + _TINY)

    @property
    def mean_probability(self) -> np.ndarray:
        return self.expected / (self.weight + _TINY)

    def _event_weight(self) -> np.ndarray:
        """The weight that one independent event brings: 1 for plain rows, and more with groups or uneven weights.

        A small segment may lack its heavy events by chance, so it gets at least what the whole set suggests.
        """
        total = Tally(*(values.sum(axis=0) for values in self))
        relative = self.weight / np.maximum(self.rows, 1) / (total.weight / np.maximum(total.rows, 1) + _TINY)
        own, pooled = (one.unit_squares / (one.row_squares + _TINY) for one in (self, total))
        return np.maximum(own, relative * pooled)

    def standard_errors(self) -> np.ndarray:
        """How many standard errors the observed sum is above the expected one.

        It is the signed square root of the likelihood-ratio statistic.
        """
        event_weight = self._event_weight()
        surplus = self.observed - self.expected
        surplus = np.sign(surplus) * np.maximum(np.abs(surplus) - event_weight / 2, 0)  # Counts come in steps.
        hits = self.rare_hits + _TINY
        misses = self.rare_misses + _TINY
        # The factor f for which hits * f - misses / f is what was seen, in the form that does not cancel.
        seen = hits - misses + surplus
        reach = np.sqrt(seen**2 + 4 * hits * misses) + np.abs(seen)
        factor = np.where(seen > 0, reach / (2 * hits), 2 * misses / reach)
        deviance = 2 * (seen * np.log(factor) - hits * (factor - 1) - misses * (1 / factor - 1))
        dispersion = event_weight * (self.variance + _TINY) / (hits + misses)
        return np.sign(surplus) * np.sqrt(np.maximum(deviance, 0) / (dispersion + _TINY))


def errors_by_chance(false_alarms: float, tests: int) -> float:
    """The critical value, in standard errors, for the worst of several two-sided tests (Bonferroni).

    By chance alone, any of the `tests` exceeds it with a probability of at most `false_alarms`.
    """
    from scipy.special import ndtri

    return float(-ndtri(false_alarms / 2 / max(1, tests)))


def tally(
    probabilities: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    segments: np.ndarray | None = None,
    count: int = 1,
) -> Tally:
    """Sum up the probabilities and the outcomes in each segment.

    Both are shaped (rows, outcomes), and an unknown outcome is -1. `segments` has a code below `count` for each row.
    """
    from scipy.sparse import csr_array

    rows = np.arange(len(weights))
    segments = np.zeros(len(weights), int) if segments is None else segments
    # A cluster is the rows of one unit in one segment. Multiplying by each sparse matrix below takes one kind of sum.
    keys, clusters = np.unique(units.astype(np.int64) * count + segments, return_inverse=True)
    by_segment = csr_array((np.ones(len(rows)), (segments, rows)), (count, len(rows)))
    weighted_by_segment = csr_array((float64(weights), (segments, rows)), (count, len(rows)))
    weighted_by_cluster = csr_array((float64(weights), (clusters, rows)))
    clusters_by_segment = csr_array((np.ones(len(keys)), (keys % count, np.arange(len(keys)))), (count, len(keys)))

    def tally_columns(part: slice) -> Tally:
        known = float64(outcomes[:, part] >= 0)
        hits = float64(outcomes[:, part] > 0)
        predicted = probabilities[:, part] * known
        residuals = hits - predicted
        is_low = predicted < 0.5
        return Tally(
            weight=weighted_by_segment @ known,
            observed=weighted_by_segment @ hits,
            expected=weighted_by_segment @ predicted,
            rare_hits=weighted_by_segment @ (predicted * is_low),
            rare_misses=weighted_by_segment @ ((1 - predicted) * ~is_low),
            variance=weighted_by_segment @ (predicted * (1 - predicted)),
            row_squares=weighted_by_segment @ residuals**2,
            unit_squares=clusters_by_segment @ (weighted_by_cluster @ residuals) ** 2,
            rows=by_segment @ known,
        )

    chunks = [tally_columns(part) for part in chunk_slices(outcomes.shape[1], len(rows))]
    return Tally(*np.concatenate(chunks, axis=-1))
