"""Labels are seldom a random sample. This says how many rows each one stands for."""

from typing import NamedTuple

import numpy as np

_STRATA = 10  # Deciles of the score: with a few dozen labels, more would be mostly empty.
_FALSE_ALARMS = 0.01  # Of the test for selection. An alarm costs only some precision.
_ERRORS_SHORT = 3.0  # Labels that stand for fewer rows than there are, by this many standard errors, leave some out.
_PRIOR_SQUARES = 0.5  # Two rows of the largest variance, so that a few labels that all agree give no narrow interval.
# The standard deviation of a rate among rows that no label stands for. A period of the development streams of
# docs/results.md is about this far from its mean confidence.
UNREPRESENTED_ERROR = 0.15


def selection_scores(predicted: np.ndarray, confidence: np.ndarray, commonest: int) -> np.ndarray:
    """Orders rows as people choose them for review. With two classes, it follows the rarer one's probability."""
    return np.where(predicted == commonest, -confidence, confidence)


class LabelRates(NamedTuple):
    """How much more often than average rows of a like score have a label."""

    of_rows: np.ndarray
    of_labelled: np.ndarray


def label_rates(scores: np.ndarray, weights: np.ndarray, labelled: np.ndarray, label_weights: np.ndarray) -> LabelRates:
    """They are 1 throughout, unless a chi-squared test finds that the `labelled` scores favour some deciles.

    `label_weights` add up to the labels' effective size.
    """
    from scipy.special import chdtri

    edges = np.quantile(scores, np.arange(1, _STRATA) / _STRATA, weights=weights, method="inverted_cdf")
    strata, label_strata = np.searchsorted(edges, scores), np.searchsorted(edges, labelled)
    counts = np.bincount(label_strata, label_weights, _STRATA)
    expected = np.bincount(strata, weights, _STRATA) * (counts.sum() / weights.sum()) + 1e-9
    is_random = (np.square(counts - expected) / expected).sum() < chdtri(_STRATA - 1, _FALSE_ALARMS)
    rates = np.ones(_STRATA) if is_random else counts / expected
    return LabelRates(rates[strata], rates[label_strata])


class LabelSample(NamedTuple):
    """Labelled rows as a sample of all `rows`. Each stands for one over its chance of getting a label."""

    stands_for: np.ndarray
    rows: float

    @property
    def represented(self) -> float:
        """The share of rows that had a chance of a label."""
        total, error = self.stands_for.sum(), np.sqrt((self.stands_for * (self.stands_for - 1)).clip(0).sum())
        return 1.0 if total + _ERRORS_SHORT * error >= self.rows - 1e-6 else float(total / self.rows)

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.stands_for))

    def variance(self, values: np.ndarray) -> float:
        """That of `mean` about the mean of the represented rows. It is 0 if all of them have labels."""
        squares = np.square(values - self.mean(values)) + _PRIOR_SQUARES / len(values)
        return float((self.stands_for * (self.stands_for - 1)).clip(0) @ squares / self.stands_for.sum() ** 2)
