"""The one estimate of a rate, such as accuracy or coverage, from the labels of some rows.

It is the mean of what the probabilities say of all rows, plus the labelled rows' mean residual from that.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.statistics.effective_size import effective_size

# The standard deviation of a rate among rows that no label stands for. A period of the development streams of
# docs/results.md is about this far from its mean confidence.
UNREPRESENTED_ERROR = 0.15
STANDARD_ERRORS_FOR_95_PERCENT = 1.96
# The variance that the labels show is trusted over the worst case only once it rests on more rare outcomes than this.
_PRIOR_EVENTS = 3.0


class Residual(NamedTuple):
    """The mean of (outcome - probability) over the labelled rows, and how noisy that mean is.

    At a true rate r, the variance of `mean` is `noise` * r * (1 - r). The labels' own spread would not do for a
    variance: it is 0 whenever a few labels agree.
    """

    mean: float
    noise: float  # One over the number of independent labels that these are worth; 0 if all rows have one.


def residual(
    outcomes: np.ndarray, forecasts: np.ndarray, weights: np.ndarray, chances: np.ndarray, units: np.ndarray
) -> Residual:
    """The weighted mean residual of labelled rows.

    `outcomes` say what happened, `forecasts` is the probability that was given for it, and `chances` are the rows'
    probabilities of getting a label. Rows of one of the `units` are not independent.
    """
    shares = weights / weights.sum(dtype=np.float64)
    rate = shares @ outcomes
    mean = shares @ (outcomes - forecasts)
    # Only the rows without a label add error.
    leverage = shares * np.sqrt(1 - chances.clip(max=1))
    if_units_agree = np.square(np.bincount(units, leverage)).sum()
    observed_variance = np.square(np.bincount(units, leverage * (outcomes - forecasts - mean))).sum()
    spread = max(rate * (1 - rate), 1e-12)
    events = min(spread * effective_size(weights), effective_size(weights, units) / 2)
    noise = (events * observed_variance / spread + _PRIOR_EVENTS * if_units_agree) / (events + _PRIOR_EVENTS)
    return Residual(float(mean), float(noise))


def interval(rate: float, noise: float, represented: float) -> tuple[float, float]:
    """Wilson's 95% interval, with a correction for continuity. It is wider if only some rows are `represented`."""
    rate = min(1.0, max(0.0, rate))
    noise *= represented**2
    pull = STANDARD_ERRORS_FOR_95_PERCENT**2 * noise
    centre = (rate + pull / 2) / (1 + pull)
    margin_of_error = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull) + noise / 2
    margin_of_error = np.hypot(
        margin_of_error, STANDARD_ERRORS_FOR_95_PERCENT * UNREPRESENTED_ERROR * (1 - represented)
    )
    margin_of_error += 1e-6  # For rounding.
    return max(0.0, float(centre - margin_of_error)), min(1.0, float(centre + margin_of_error))
