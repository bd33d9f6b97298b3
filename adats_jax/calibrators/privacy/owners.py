"""Whose the rows are, as far as can be told: the test that a set of rows must pass before its mean is stored.

A customer may have many rows, with the same age and income in each. A mean of them would give those back exactly.
`groups` say who is who. Without them, rows that might be one person's are treated as if they were. That only makes
stored means wider: no interval or promise rests on it.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy  # It loads a submodule on first use, which spares programs that only predict.

from adats_jax.inputs.dependence.independence import dense_codes, row_hashes
from adats_jax.numerics.small_cells import cell_sums

_MAX_COLUMNS = 128
_MAX_VALUES = 2**19  # Of a long table, fewer columns are read,
_FEWEST_COLUMNS = 32  # but no fewer than this.
_RARE_SHARE = 0.02  # A value is rare in up to this share of the rows,
_RARE_ROWS = 20  # or in up to so many.
_LARGEST_SHARE = 0.05  # What more rows than this have in common is a region or a product, and no one person.
_TELLING_SHARE = 0.75  # To share a commoner value says next to nothing, and would take most of the time.
_PRECISE_STEPS = 1000  # A column is precise if its range is this many times its smallest step.
_MOST_OF_A_CELL = 0.8  # A mean is all but exact in a column where this share of its rows agree.
_LEAST_REPEATS = 4  # That share of five rows.
_SOUGHT_ROWS = 256  # So many rows look for the one that is most like them,
_SEARCHED_ROWS = 8192  # among so many.


def _most_rows_of_a_person(rows: int) -> float:
    return max(_LARGEST_SHARE * rows, _RARE_ROWS)


class _Values(NamedTuple):
    """Three numbers for each row and column.

    The surprise of a value is -log of its share of the rows, over log(rows). Rows that agree in values whose surprises
    add up to over 1 do not do so by chance.
    """

    codes: np.ndarray  # No other value, of any column, has the same.
    counts: np.ndarray  # How many rows have the value.
    surprise: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray) -> "_Values":
        rows, width = features.shape
        codes = np.empty((rows, width), np.int32)
        is_precise = np.zeros(width, bool)
        taken = 0
        for column, values in enumerate(features.T):
            distinct, own = np.unique(values, return_inverse=True)
            codes[:, column] = taken + own
            taken += len(distinct)
            steps = np.diff(distinct[np.isfinite(distinct)].astype(np.float64))
            is_precise[column] = steps.sum() > _PRECISE_STEPS * steps.min(initial=np.inf)
        counts = np.bincount(codes.ravel())[codes]
        surprise = np.log(rows / counts) / np.log(max(rows, 2))
        # A person's own rows make their value look common. If it is precise, as a date of birth is, it is still theirs.
        is_personal = is_precise & (counts <= _most_rows_of_a_person(rows))
        return cls(codes, counts, (surprise + is_personal).astype(np.float32))

    def matrix(self, is_kept: np.ndarray, entries: np.ndarray) -> Any:
        """A sparse matrix with a column for each value that `is_kept`, and the `entries` in the rows that have it."""
        distinct, places = np.unique(self.codes[is_kept], return_inverse=True)
        row_ends = np.append(0, np.cumsum(is_kept.sum(axis=1)))
        return scipy.sparse.csr_array((entries[is_kept], places, row_ends), (len(is_kept), len(distinct)))


class Owners(NamedTuple):
    """Each row's owner, and the rare values that it shares with a few other rows."""

    size: int  # The least number of owners in a mean. It is 1 with `store_features=True`.
    units: np.ndarray  # A code for each row's owner.
    rare_values: Any  # Sparse, with a column for each value, and 1 in the rows that have it.
    surprise: np.ndarray  # That of each of those values.

    def take(self, rows: np.ndarray) -> "Owners":
        return self._replace(units=self.units[rows], rare_values=self.rare_values[rows])

    def _most_holders(self) -> int:
        """The most rows that share a rare value."""
        return int(np.bincount(self.rare_values.indices).max(initial=0))

    def most_rows_of_a_few(self) -> float:
        """Any set of more rows than this is a crowd, and needs no test."""
        of_too_few_units = (self.size - 1) * int(np.bincount(self.units).max(initial=0))
        return max(of_too_few_units, self._most_holders() / _MOST_OF_A_CELL)

    def _single_out(self, cells: np.ndarray, length: int) -> np.ndarray:
        """For each cell, whether most of its rows share rare values that together would pick out one row.

        This finds a person with many rows even if most people have only one.
        """
        found = np.zeros(length, bool)
        sizes = np.bincount(cells, minlength=length)
        most_holders = self._most_holders()
        rows = np.flatnonzero(_MOST_OF_A_CELL * sizes[cells] <= most_holders)  # No rare value can fill a larger cell.
        if len(rows):
            holders = cell_sums(self.rare_values[rows], cells[rows]).tocoo()
            is_shared = holders.data >= _MOST_OF_A_CELL * sizes[holders.row]
            found = np.bincount(holders.row[is_shared], self.surprise[holders.col[is_shared]], length) > 1
        return found

    def are_crowds(self, cells: np.ndarray, length: int) -> np.ndarray:
        """For each cell from 0 to `length` - 1, whether its mean may be stored. A row of cell -1 is in none."""
        cells = np.where(cells < 0, length, cells)
        pairs = np.sort(self.units.astype(np.int64) * (length + 1) + cells)
        distinct_pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        has_enough = np.bincount(distinct_pairs % (length + 1), minlength=length + 1) >= self.size
        return (has_enough & ~self._single_out(cells, length + 1))[:length]


def _fixed_columns(values: _Values) -> np.ndarray:
    """For each column, whether it always agrees between a row and the other row that is most like it."""
    distinct = np.unique(row_hashes(values.codes.astype(np.float32)), return_index=True)[1]
    searched = np.random.default_rng(0).permutation(distinct)[:_SEARCHED_ROWS]
    sample = _Values(*(array[searched] for array in values))
    is_telling = (sample.counts > 1) & (sample.counts < _TELLING_SHARE * len(values.codes))
    roots = sample.matrix(is_telling, np.sqrt(sample.surprise))
    likeness = (roots[:_SOUGHT_ROWS] @ roots.T).toarray()
    np.fill_diagonal(likeness, -1)
    best = likeness.max(axis=1)
    sought = np.flatnonzero(best >= np.median(best))  # The other half may be people with a single row.
    agrees = sample.codes[sought] == sample.codes[likeness.argmax(axis=1)[sought]]
    return agrees.all(axis=0)


def _likely_people(values: _Values, units: np.ndarray) -> np.ndarray:
    """The `units`, joined where their fixed columns agree in values that would pick out one row."""
    is_fixed = _fixed_columns(values)
    is_identified = values.surprise[:, is_fixed].sum(axis=1) > 1
    if is_fixed.all() or not is_identified.any():
        return units
    people = dense_codes(row_hashes(values.codes[:, is_fixed].astype(np.float32)))
    is_identified &= np.bincount(people)[people] <= _most_rows_of_a_person(len(units))
    return dense_codes(np.where(is_identified, len(units) + people, units))


def stated_owners(units: np.ndarray, size: int) -> Owners:
    """Each independent unit is an owner, and no more is asked."""
    return Owners(size, units, scipy.sparse.csr_array((len(units), 0)), np.zeros(0))


def likely_owners(features: np.ndarray, units: np.ndarray, size: int, joins_units: bool) -> Owners:
    """The owners of rows that came with no groups. If it `joins_units`, rows that may be one person's have one."""
    most = int(np.clip(_MAX_VALUES // len(units), _FEWEST_COLUMNS, _MAX_COLUMNS))
    columns = np.random.default_rng(0).permutation(features.shape[1])[:most]
    values = _Values.of(features[:, columns])
    is_rare = (values.counts >= _LEAST_REPEATS) & (values.counts <= max(_RARE_SHARE * len(units), _RARE_ROWS))
    rare_values = values.matrix(is_rare, np.ones_like(values.surprise))
    surprise = np.zeros(rare_values.shape[1], np.float32)
    surprise[rare_values.indices] = values.surprise[is_rare]
    return Owners(size, _likely_people(values, units) if joins_units else units, rare_values, surprise)
