"""Whether outcomes come as often as their probabilities say. docs/methods.md has the test, under "Bias".

Rows at low probability add rare hits, and rows at high probability rare misses. So the surplus of outcomes is taken as
a difference of two Poisson counts, which unlike a Gaussian holds for a handful of positives too.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.runtime.chunks import chunk_slices
from adats_jax.runtime.records import float64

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
    rows: np.ndarray  # This one is not weighted.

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
        """How many the observed sum is above the expected one: the signed root of the likelihood-ratio statistic."""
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
    """The standard errors that the worst of so many tests exceeds this often, at most (Bonferroni)."""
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
    """The first two are (rows, outcomes), with -1 for an unknown outcome. `segments` are codes below `count`."""
    from scipy.sparse import csr_array

    rows = np.arange(len(weights))
    segments = np.zeros(len(weights), int) if segments is None else segments
    keys, clusters = np.unique(units.astype(np.int64) * count + segments, return_inverse=True)
    by_segment, weighted = (
        csr_array((values, (segments, rows)), (count, len(rows))) for values in (np.ones(len(rows)), float64(weights))
    )
    by_cluster = csr_array((float64(weights), (clusters, rows)))
    of_clusters = csr_array((np.ones(len(keys)), (keys % count, np.arange(len(keys)))), (count, len(keys)))

    def some_columns(part: slice) -> list[np.ndarray]:
        known = float64(outcomes[:, part] >= 0)
        hits = float64(outcomes[:, part] > 0)
        said = probabilities[:, part] * known
        residuals = hits - said
        is_low = said < 0.5
        sums = known, hits, said, said * is_low, (1 - said) * ~is_low, said * (1 - said), residuals**2
        return [*(weighted @ one for one in sums), of_clusters @ (by_cluster @ residuals) ** 2, by_segment @ known]

    return Tally(*np.concatenate([some_columns(part) for part in chunk_slices(outcomes.shape[1], len(rows))], axis=-1))
