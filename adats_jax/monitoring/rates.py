"""The one estimate of a rate, such as accuracy or coverage, from the labels of some rows.

It is the mean of what the probabilities say of all rows, plus the labelled rows' mean residual from that.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.numerics.effective_size import effective_size

# The standard deviation of a rate among rows that no label stands for. A period of the development streams of
# docs/results.md is about this far from its mean confidence.
UNREPRESENTED_ERROR = 0.15
ERRORS_FOR_95_PERCENT = 1.96
# It takes more rare outcomes than this to show that probabilities or groups make labels worth more.
_PRIOR_EVENTS = 3.0


class Residual(NamedTuple):
    """At a true rate r, the variance of `mean` is `noise` * r * (1 - r).

    The labels' own spread would not do for a variance: it is 0 whenever a few labels agree.
    """

    mean: float
    noise: float  # One over the number of independent labels that these are worth; 0 if all rows have one.


def residual(
    outcomes: np.ndarray, said: np.ndarray, weights: np.ndarray, chances: np.ndarray, units: np.ndarray
) -> Residual:
    """For labelled rows: what happened, its probability, and the chance that the row had of getting its label."""
    shares = weights / weights.sum(dtype=np.float64)
    rate = shares @ outcomes
    mean = shares @ (outcomes - said)
    # Only the rows without a label add error.
    leverage = shares * np.sqrt(1 - chances.clip(max=1))
    if_units_agree = np.square(np.bincount(units, leverage)).sum()
    as_seen = np.square(np.bincount(units, leverage * (outcomes - said - mean))).sum()
    spread = max(rate * (1 - rate), 1e-12)
    events = min(spread * effective_size(weights), effective_size(weights, units) / 2)
    noise = (events * as_seen / spread + _PRIOR_EVENTS * if_units_agree) / (events + _PRIOR_EVENTS)
    return Residual(float(mean), float(noise))


def interval(rate: float, noise: float, represented: float) -> tuple[float, float]:
    """Wilson's 95% interval, with a correction for continuity. It is wider if only some rows are `represented`."""
    rate = min(1.0, max(0.0, rate))
    noise *= represented**2
    pull = ERRORS_FOR_95_PERCENT**2 * noise
    centre = (rate + pull / 2) / (1 + pull)
    reach = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull) + noise / 2
    reach = np.hypot(reach, ERRORS_FOR_95_PERCENT * UNREPRESENTED_ERROR * (1 - represented))
    reach += 1e-6  # For rounding.
    return max(0.0, float(centre - reach)), min(1.0, float(centre + reach))
