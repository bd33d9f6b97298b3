"""A table's categories and missing values, as numbers that a method can use; and none of its ids or dates."""

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.privacy.anonymity import owners_of
from adats_jax.inputs.dependence.independence import independent_units
from adats_jax.inputs.record import CalibrationSet
from adats_jax.limits import MIN_ROWS_IN_A_MEAN
from adats_jax.numerics.projection import Features
from adats_jax.runtime.records import Stored, float32, namespace, weights_record
from adats_jax.statistics.column_views import Gaps

_MISSING = -1  # Categories count from 0.
_ANY_NUMBER = 1e30
_REACH_STEP = 0.25  # In standard deviations. Without rounding, the reach would give away the most extreme value.


@weights_record
class Encoding:
    """A table's numeric columns, with `fill` for missing values, and then its indicator columns.

    Indicator i is 1 where column `sources[i]` has the category `codes[i]`, or for the code -1 is missing.
    """

    fill: Float[Stored, " columns"]
    is_number: Float[Stored, " columns"]
    sources: Float[Stored, " flags"]
    codes: Float[Stored, " flags"]
    reach: Float[Stored, " columns"] | None = None  # A number is brought to within this of its `fill`.

    def __call__(self, features: Features) -> Features:
        xp = namespace(features)
        missing = features != features  # Only NaN differs from itself.
        numbers = xp.where(missing, self.fill, features)
        if self.reach is not None:
            numbers = xp.clip(numbers, self.fill - self.reach, self.fill + self.reach)
        numbers = numbers * self.is_number
        if not len(self.codes):
            return numbers
        codes = xp.where(missing, _MISSING, features * (1 - self.is_number))[:, self.sources.astype("int32")]
        return xp.concatenate([numbers, (codes == self.codes).astype("float32")], axis=1)

    @property
    def keeps_every_value(self) -> bool:
        """Whether all columns are numbers that pass unchanged, as a network's features are."""
        return bool(self.is_number.all()) and not len(self.codes) and self.reach is None

    @property
    def source_columns(self) -> list[int]:
        """For each encoded column, the table's column that it comes from."""
        return [*range(len(self.fill)), *np.asarray(self.sources, int).tolist()]

    def gaps(self, features: np.ndarray) -> Gaps:
        """Where the encoded features fill a gap in these. An ignored column has no new ones."""
        sources = np.asarray(self.sources, int)
        is_watched = np.array(self.is_number, bool)
        is_watched[sources] = True
        is_watched[sources[self.codes == _MISSING]] = False
        is_missing = np.isnan(features)
        for_indicators = (0, 0), (0, len(sources))
        return Gaps(np.pad(is_missing, for_indicators), np.pad(is_missing & is_watched, for_indicators))


def _reach(features: np.ndarray, fill: np.ndarray, columns: list[int]) -> np.ndarray:
    """Any distance, but for the `columns` that the rows were sorted by, which stay within the range that they had.

    Such a column may be a date after all, whose later values would be far from every calibration row.
    """
    reach = np.full(len(fill), _ANY_NUMBER)
    for column in columns:
        deviations = np.abs(features[:, column] - fill[column])
        step = _REACH_STEP * np.sqrt(np.nanmean(np.square(deviations))) + 1e-30
        reach[column] = step * np.ceil(np.nanmax(deviations) / step)
    return float32(reach)


def fit_encoding(rows: CalibrationSet) -> Encoding | None:
    """Learn each numeric column's mean, and an indicator for each category and each column with missing values.

    A plain array needs no encoding, unless some of its columns follow the order of the rows.
    """
    features = rows.clean.features
    if features is None or not (rows.schema.feature_names or rows.ignored_columns or rows.sort_columns):
        return None
    categories = rows.schema.categories or (None,) * features.shape[1]
    is_used = ~np.isin(np.arange(features.shape[1]), rows.ignored_columns)
    missing = np.isnan(features)
    has_missing = is_used & missing.any(axis=0)
    is_number = is_used & np.array([names is None for names in categories])
    # The mean of a column that only a few fill in would reveal their values. Such a column gets only an indicator.
    if (is_number & has_missing).any():
        owners = owners_of(rows.clean)
        for column in np.flatnonzero(is_number & has_missing).tolist():
            is_number[column] = owners.are_crowds(np.where(missing[:, column], -1, 0), 1)[0]
    counts = (~missing).sum(axis=0)
    fill = is_number * features.sum(axis=0, where=~missing, dtype=np.float64) / np.maximum(1, counts)
    has_few_units = independent_units(rows.clean).max() + 1 < MIN_ROWS_IN_A_MEAN
    if has_few_units:
        fill[:] = 0

    indicators: list[tuple[int, int]] = []
    for column in np.flatnonzero(is_used).tolist():
        indicators += [(column, code) for code in range(len(categories[column] or ()))]
    indicators += [(column, _MISSING) for column in np.flatnonzero(has_missing).tolist()]
    sources, codes = float32(indicators).reshape(-1, 2).T
    bounded = [column for column in rows.sort_columns if is_number[column] and not has_few_units]
    reach = _reach(features, fill, bounded) if bounded else None
    return Encoding(float32(fill), float32(is_number), sources, codes, reach)
