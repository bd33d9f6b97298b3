"""A table's categories and missing values, as numbers that a method can use."""

import numpy as np
from jaxtyping import Float

from adats_jax.inputs.schema import Schema
from adats_jax.limits import MIN_ROWS_IN_A_MEAN
from adats_jax.numerics.projection import Features
from adats_jax.runtime.records import Stored, float32, namespace, weights_record

_MISSING = -1  # Categories count from 0.


@weights_record
class Encoding:
    """A table's numeric columns, with `fill` for missing values, and then its indicator columns.

    Indicator i is 1 where column `sources[i]` has the category `codes[i]`, or for the code -1 is missing.
    """

    fill: Float[Stored, " columns"]
    is_number: Float[Stored, " columns"]
    sources: Float[Stored, " flags"]
    codes: Float[Stored, " flags"]

    def __call__(self, features: Features) -> Features:
        xp = namespace(features)
        missing = features != features  # Only NaN differs from itself.
        numbers = xp.where(missing, self.fill, features) * self.is_number
        if not len(self.codes):
            return numbers
        codes = xp.where(missing, _MISSING, features * (1 - self.is_number))[:, self.sources.astype("int32")]
        return xp.concatenate([numbers, (codes == self.codes).astype("float32")], axis=1)


def fit_encoding(features: np.ndarray, schema: Schema) -> Encoding:
    """Learn each numeric column's mean, and an indicator for each category and each column with missing values."""
    missing = np.isnan(features)
    counts = (~missing).sum(axis=0)
    # The mean of a column that only a few rows fill in would reveal their values. Such a column gets only an indicator.
    is_number = np.array([names is None for names in schema.categories]) & (counts >= MIN_ROWS_IN_A_MEAN)
    fill = is_number * features.sum(axis=0, where=~missing, dtype=np.float64) / np.maximum(1, counts)
    indicators: list[tuple[int, int]] = []
    for column, categories in enumerate(schema.categories):
        indicators += [(column, code) for code in range(len(categories or ()))]
    indicators += [(column, _MISSING) for column in np.flatnonzero(missing.any(axis=0)).tolist()]
    sources, codes = float32(indicators).reshape(-1, 2).T
    return Encoding(float32(fill), float32(is_number), sources, codes)
