"""The one rule behind every alarm: is a mean further off than it is in an ordinary period?

A test against sampling noise alone fires every day, because days differ. Calibration rows come in the order of time,
so consecutive stretches of them show by how much. That variation between periods is allowed for, on top of the noise.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adats_jax.runtime.records import Stored, float32, weights_record
from adats_jax.statistics.tally import errors_by_chance

FALSE_ALARMS = 1e-3  # Of each test, from sampling noise. A daily job then raises about one false alarm a year.
# The same from the variation between periods. Its limit is Student's t, as a few stretches estimate that variance.
_UNUSUAL_PERIODS = 0.01
_FEWEST_STRETCHES = 32  # Calibration rows may be only a sample, so a longer stretch might span many periods.
_DEGREES = 15  # Fewer than the stretches, since neighbours are alike.
_LENGTHS = 8  # Each is half the one before.
_SHORTEST_STRETCH = 20  # Rows. The mean of fewer is far from Gaussian.
_STRADDLING = 1.5  # Stretches begin anywhere in a period, and so show only two thirds of the variance between them.
_CHANCE_VARIATION = 1e-3  # Stretches are taken to differ if sampling noise gives such a spread less often than this.
_INDEPENDENT_MEASUREMENTS = 4  # At most, in the test of whether all of them together differ.


def _chi_squared_limit(degrees: float, chance: float) -> float:
    """What the mean of this many squared standard normals exceeds with this chance."""
    from scipy.special import chdtri

    return float(chdtri(degrees, chance) / degrees)


def _errors_of_a_period(tests: int) -> float:
    """How many standard deviations an ordinary period may stray in the worst of several measurements."""
    from scipy.special import stdtrit

    return float(-stdtrit(_DEGREES, _UNUSUAL_PERIODS / 2 / tests))


def usual_gap(noise: np.ndarray | float, between_periods: np.ndarray | float, tests: int) -> np.ndarray:
    """The furthest that an ordinary period's mean strays, given its two variances, in the worst of several tests."""
    by_chance = errors_by_chance(FALSE_ALARMS, tests) ** 2 * noise
    by_period = _errors_of_a_period(tests) ** 2 * between_periods
    return np.sqrt(by_chance + by_period + 1e-30)


@weights_record
class Variation:
    """How much the means of some measurements vary between periods, beyond sampling noise.

    It has no arrays if the calibration rows were too few to tell, and then only noise is allowed for.
    """

    lengths: Float[Stored, " lengths"] | None = None  # In rows, longest first.
    variances: Float[Stored, "lengths _"] | None = None

    def among(self, rows: int) -> np.ndarray:
        """The variance of each mean between periods of so many rows, from the longest stretches that fit in one."""
        if self.lengths is None or self.variances is None:
            return np.zeros(1)
        too_long = int((self.lengths > rows).sum())
        return np.asarray(self.variances[min(too_long, len(self.lengths) - 1)], np.float64)

    def in_units_of(self, variances: np.ndarray) -> "Variation":
        """The variation of the same measurements, were each divided by the root of its variance."""
        return self if self.variances is None else Variation(self.lengths, self.variances / variances)

    def drift_of_each(self, gaps: np.ndarray, noise: np.ndarray, rows: int) -> np.ndarray:
        """Each squared gap over its limit, so that above 1 is more than ordinary. `noise` is its sampling variance."""
        return np.square(gaps / usual_gap(noise, self.among(rows), len(gaps)))

    def drift_of_all(self, gaps: np.ndarray, noise: float, degrees: float, rows: int) -> float:
        """The same for the sum of the squared gaps, which finds a small change in many. `noise` is summed likewise."""
        by_chance = _chi_squared_limit(degrees, FALSE_ALARMS) * noise
        # A period may move all the measurements at once, so they count as one.
        by_period = _errors_of_a_period(1) ** 2 * self.among(rows).sum()
        return float(np.square(gaps).sum() / (by_chance + by_period))


class Timeline(NamedTuple):
    """A sample of the calibration rows, in the order of time."""

    weights: np.ndarray
    units: np.ndarray
    spans: int  # How many calibration rows it was drawn from.

    def _between_stretches(self, centred: np.ndarray, variances: np.ndarray, count: int) -> np.ndarray:
        """The variance between the means of `count` stretches, less their sampling noise; 0 if that explains it."""
        stretches = np.arange(len(centred)) * count // len(centred)
        starts = np.searchsorted(stretches, np.arange(count))
        totals = np.bincount(stretches, self.weights) + 1e-30
        means = np.add.reduceat(centred * float32(self.weights)[:, None], starts) / totals[:, None]
        # The noise of a stretch's mean is the rows' variance over its effective size.
        members, places = np.unique(self.units.astype(np.int64) * count + stretches, return_inverse=True)
        squares = np.bincount(members % count, np.square(np.bincount(places, self.weights)))
        noise = variances * np.mean(squares / np.square(totals)) + 1e-30
        spread = means.var(axis=0, ddof=1)

        ratios = spread / noise
        each_differs = ratios > _chi_squared_limit(count - 1, _CHANCE_VARIATION)
        varying = ratios[variances > 0] if variances.any() else ratios
        degrees = (count - 1) * min(len(varying), _INDEPENDENT_MEASUREMENTS)
        all_differ = varying.mean() > _chi_squared_limit(degrees, _CHANCE_VARIATION)
        return np.where(each_differs | all_differ, (spread - noise).clip(0), 0)

    def variation(self, values: np.ndarray) -> Variation:
        """How the means of these measurements vary. They have a row for each of the timeline's."""
        most = len(values) // _SHORTEST_STRETCH
        if most < _FEWEST_STRETCHES // 4:
            return Variation()
        centred = float32(values - np.average(values, axis=0, weights=self.weights))
        variances = self.weights @ np.square(centred) / self.weights.sum()
        counts = np.minimum(_FEWEST_STRETCHES * 2 ** np.arange(_LENGTHS), most).tolist()
        between = {count: self._between_stretches(centred, variances, count) for count in set(counts)}
        between_periods = _STRADDLING * np.array([between[count] for count in counts])
        return Variation(float32(self.spans / np.array(counts)), float32(between_periods))
