"""The numbers behind the figures of a binary task."""

from typing import NamedTuple

import jax
import numpy as np
from scipy.special import betaincinv

from adats_jax.evaluation.scores import RowScores
from adats_jax.metrics.ranking import threshold_curve
from adats_jax.numerics.effective_size import effective_size
from adats_jax.runtime.chunks import padded
from adats_jax.runtime.compilation import default_settings
from adats_jax.runtime.records import float64

_EVENTS_IN_A_BIN, _MIN_BINS = 8, 4  # With fewer than eight events, a bin's interval spans over a factor of four.
_threshold_curve = jax.jit(threshold_curve)


class RateCurve(NamedTuple):
    """The probability of the positive class against its rate, with an entry for each bin."""

    probability: np.ndarray
    rate: np.ndarray
    interval: np.ndarray  # (2, bins)
    observed_to_expected: float


def rate_curve(rows: RowScores, units: np.ndarray, bins: int) -> RateCurve:
    """Bins hold equal sums of sqrt(p (1 - p)). Bins of equal count would put all the likely rows in the last."""
    probability, is_positive, weights = (
        float64(rows.positive.probability),
        rows.positive.is_positive,
        float64(rows.weights),
    )
    events = min(is_positive.sum(), (~is_positive).sum())
    bins = min(bins, max(_MIN_BINS, events // _EVENTS_IN_A_BIN))
    mass = weights * (np.sqrt(probability * (1 - probability).clip(0)) + 1e-4)
    edges = np.quantile(probability, np.arange(1, bins) / bins, weights=mass, method="inverted_cdf")
    index = np.unique(np.searchsorted(edges, probability), return_inverse=True)[1]
    said, rate = (
        np.bincount(index, weights * values) / np.bincount(index, weights) for values in (probability, is_positive)
    )
    sizes = np.array([effective_size(weights[index == one], units[index == one]) for one in range(len(said))])
    hits, misses = sizes * rate + 1e-9, sizes * (1 - rate) + 1e-9
    interval = np.stack([betaincinv(hits, misses + 1, 0.025), betaincinv(hits + 1, misses, 0.975)])
    return RateCurve(said, rate, interval, float(weights @ is_positive / max(weights @ probability, 1e-30)))


class Tradeoff(NamedTuple):
    """What flagging the rows from each `threshold` up gives. The thresholds fall."""

    rate: float  # Of the positive class.
    threshold: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    false_positive_rate: np.ndarray

    @property
    def share(self) -> np.ndarray:
        return self.rate * self.recall + (1 - self.rate) * self.false_positive_rate

    def cost(self, costs: np.ndarray) -> np.ndarray:
        """The mean over rows. `costs` are those of passing and of flagging a negative row, and then a positive one."""
        of_classes = (
            own[0] + flagged * (own[1] - own[0])
            for own, flagged in zip(costs, (self.false_positive_rate, self.recall), strict=True)
        )
        return np.array([1 - self.rate, self.rate]) @ np.stack(list(of_classes))


def tradeoff(rows: RowScores) -> Tradeoff:
    with default_settings():
        curve = jax.device_get(
            _threshold_curve(*padded((rows.positive.probability, rows.positive.is_positive, rows.weights)))
        )
    distinct = np.flatnonzero(np.append(np.diff(curve.threshold) < 0, True))
    columns = (curve.threshold, curve.precision, curve.recall, curve.false_positive_rate)
    rate = float(np.average(rows.positive.is_positive, weights=rows.weights))
    return Tradeoff(rate, *(float64(column[distinct]) for column in columns))
