"""The views of a table's columns in which their usual faults show: other units, gaps, zeros and a stuck value.

Other units are missed if the column varies as much from one ordinary period to the next.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adats_jax.runtime.records import Stored, float32, float64, weights_record

VIEWS = 4
FARTHEST = 10.0  # In standard deviations. It keeps one wild value from deciding a mean.
_LOG_RANGE = 5.0  # A magnitude counts as at most 150 times larger or smaller than usual.
_UNIT_OF_A_CONSTANT = 0.1  # Of its value. Storing that in bfloat16 changes it by up to 0.4%.
_RUN_MARGIN = 3.0  # A column is stuck if it has one value for this many times its longest run in calibration.
_FEWEST_CHANGES = 40  # With fewer, its longest run is too unsure.
_NEVER = 1e30


def moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and standard deviation of each column."""
    shares = float64(weights) / weights.sum(dtype=np.float64)
    means = shares @ values
    return means, np.sqrt(shares @ np.square(values - means))


def _log_magnitudes(features: np.ndarray) -> np.ndarray:
    return np.log(np.abs(np.where(features == 0, 1, features)))


def _rows_to_be_stuck(features: np.ndarray) -> np.ndarray:
    """For each column of rows in the order of time: how many equal values it takes to be an alarm."""
    differs = features[1:] != features[:-1]
    places = np.arange(1, len(features))[:, None]
    longest_runs = 1 + (places - np.maximum.accumulate(places * differs)).max(axis=0, initial=0)
    # A column that belongs to the period, as the weekday does, changes less between neighbours than between far rows.
    far_differs = features != np.roll(features, len(features) // 3, axis=0)
    is_of_rows = differs.sum(axis=0) > np.maximum(far_differs.sum(axis=0) / 2, _FEWEST_CHANGES)
    return float32(np.where(is_of_rows, _RUN_MARGIN * longest_runs, _NEVER))


class Gaps(NamedTuple):
    """Which of some rows' encoded features were missing, and have been filled in."""

    everywhere: np.ndarray
    new: np.ndarray  # Only those of columns that had no gap in calibration.


@weights_record
class Columns:
    """What is usual for each column."""

    means: Float[Stored, " width"]
    deviations: Float[Stored, " width"]
    log_magnitudes: Float[Stored, " width"]  # The mean over the values that are not 0.
    rows_to_be_stuck: Float[Stored, " width"]

    @classmethod
    def of(cls, features: np.ndarray, weights: np.ndarray) -> "Columns":
        means, deviations = moments(features, weights)
        is_constant = deviations <= 1e-6 * np.abs(means) + 1e-30
        deviations = np.where(is_constant, _UNIT_OF_A_CONSTANT * np.abs(means) + 1e-6, deviations)
        # A few more rows of magnitude 1 keep the mean of a rare column from being one row's value.
        log_magnitudes = weights @ _log_magnitudes(features) / (weights @ (features != 0) + 5 * weights.mean())
        return cls(float32(means), float32(deviations), float32(log_magnitudes), _rows_to_be_stuck(features))

    def views(self, features: np.ndarray) -> np.ndarray:
        """All the columns' levels, then their spreads, their magnitudes, and whether they are 0. A NaN is far off."""
        levels = ((features - self.means) / self.deviations).clip(-FARTHEST, FARTHEST)
        is_zero = features == 0
        magnitudes = (_log_magnitudes(features) - self.log_magnitudes).clip(-_LOG_RANGE, _LOG_RANGE) * ~is_zero
        views = np.concatenate([levels, np.abs(levels), magnitudes, is_zero], axis=1, dtype=np.float32)
        return np.nan_to_num(views, nan=FARTHEST)

    def stuck_drift(self, features: np.ndarray, is_given: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For each column whose given values are all one, how far that is beyond ordinary. For the others, 0."""
        first_given = features[is_given.argmax(axis=0), np.arange(features.shape[1])]
        has_one_value = ((features == first_given) | ~is_given).all(axis=0)
        return has_one_value * (weights @ is_given) / np.asarray(self.rows_to_be_stuck)
