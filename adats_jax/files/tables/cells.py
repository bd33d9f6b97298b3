"""A piece of a table, as Arrow read it, and its cells as numbers, labels or features."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adats_jax.errors import InputError
from adats_jax.files.numbers import decimal_mark, looks_numeric, parse_number
from adats_jax.files.tables.arrow_table import Piece, SourceTable
from adats_jax.files.tables.literals import is_literal, parse_literal, parse_vector
from adats_jax.inputs.arrays import refuse_many_bytes, text_array
from adats_jax.inputs.columns import (
    Columns,
    as_strings,
    assemble,
    column_numbers,
    column_text,
    describe_type,
    is_structured,
    is_text,
    is_vector,
)
from adats_jax.names import MISSING_AS_TEXT

# What R, spreadsheets and databases write for a missing number. As a label or an id, NA may be Namibia.
_MISSING = frozenset(("na", "n/a", "#n/a", "null", "?", *map(str.casefold, MISSING_AS_TEXT)))
_TRUTH = {"true": 1.0, "false": 0.0}
_CELLS_TO_JUDGE = 1000  # Enough to tell numbers from categories, without parsing a whole column in Python.
_SHORT_TEXT = 16  # NumPy indexes text of one width five times as fast, but pads each cell to the longest.
_FEW_VALUES = 20  # A column of so few values is a category unless nearly all of them are numbers.


@dataclasses.dataclass
class Conventions:
    """What the first pieces of a file showed, which holds for the rest."""

    decimal_mark: str | None = None
    is_category: dict[str, bool] = dataclasses.field(default_factory=dict)


def _unquoted(text: str) -> str:
    """After a delimiter and a space, Arrow leaves a cell its quotes."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def _is_number(cell: str) -> bool:
    return looks_numeric(cell) or cell.strip().casefold() in _TRUTH or parse_literal(cell) is not cell


@dataclasses.dataclass(frozen=True)
class Cells:
    table: SourceTable
    piece: Piece
    positions: dict[int, int]  # From a column's place in the header to that in the piece.
    conventions: Conventions
    first_row: int

    def __getitem__(self, place: int) -> Any:
        return self.piece.table.column(self.positions[place])

    def error(self, row: Any, place: int, problem: object) -> InputError:
        return InputError(f"{self.piece.locate(int(row))}: the cell in column {self.table.header[place]} {problem}")

    def _cast(self, places: Sequence[int]) -> np.ndarray | None:
        """All the columns in one call, if each cell is a plain number."""
        columns = self.piece.table.select([self.positions[place] for place in places])
        types = set(columns.schema.types)
        if types <= {pa.float32(), pa.float64()}:
            values = np.asarray(columns.combine_chunks().to_batches()[0].to_tensor(null_to_nan=True))
            self.conventions.decimal_mark = self.conventions.decimal_mark or "."
            # Arrow reads 1.234 as a fraction, which after a decimal comma it is not.
            return None if self.conventions.decimal_mark == "," and (values % 1).any() else values
        if types != {pa.string()}:
            return None
        cells = pa.chunked_array([chunk for column in columns.columns for chunk in column.chunks])
        if self.conventions.decimal_mark is None:
            has_mark = pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ","))
            self.conventions.decimal_mark = decimal_mark(cell.as_py() for cell in cells.filter(has_mark))
        if self.conventions.decimal_mark == ",":
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        for tidy in (lambda text: text, pc.utf8_trim_whitespace):
            with contextlib.suppress(pa.ArrowInvalid):
                return tidy(cells).cast(pa.float64()).to_numpy().reshape(len(places), -1).T
        return None

    def _parse(self, cell: Any, may_be_missing: bool) -> Any:
        if cell is not None and (not isinstance(cell, str) or is_literal(cell)):
            return parse_vector(cell)
        word = (cell or "").strip().casefold()
        if word in _TRUTH or (may_be_missing and word in _MISSING):
            return _TRUTH.get(word, np.nan)
        return parse_number(cell or "", self.conventions.decimal_mark or ".")

    def column(self, place: int, may_be_missing: bool = True) -> np.ndarray:
        """Shaped (rows, 1), or (rows, width) if each cell is a vector. An empty cell is NaN."""
        if (plain := self._cast([place])) is not None:
            return plain
        cells = self[place]
        if pa.types.is_struct(cells.type) and cells.type.names == ["type", "size", "indices", "values"]:
            is_dense = pc.struct_field(cells, "indices").null_count == len(cells)
            cells = pc.struct_field(cells, "values") if is_dense else cells  # Spark's usual vector needs no Python.
        if pa.types.is_floating(cells.type) and not self.table.has_types:  # `_cast` doubted its decimal mark.
            cells = as_strings(cells)
        if not is_text(cells) and (is_vector(cells) or not is_structured(cells)):
            return column_numbers(cells, self.table.header[place])
        parse = functools.lru_cache(_CELLS_TO_JUDGE)(self._parse) if is_text(cells) else self._parse
        values: np.ndarray = np.empty((0, 0))
        for row, cell in enumerate(cells.to_pylist()):
            try:
                value = parse(cell, may_be_missing)
                if row and np.size(value) != values.shape[1]:
                    raise ValueError(f"has {np.size(value)} values, but the first has {values.shape[1]}")
            except ValueError as error:
                raise self.error(row, place, error) from error
            if not row:
                refuse_many_bytes(8 * len(cells) * np.size(value), f"the column {self.table.header[place]}")
                values = np.empty((len(cells), np.size(value)))
            values[row] = value
        return values

    def numbers(self, places: Sequence[int]) -> np.ndarray:
        if (values := self._cast(places)) is None:
            values = np.concatenate([self.column(place, may_be_missing=False) for place in places], axis=1)
        if (missing := np.isnan(values)).any():
            row, column = np.argwhere(missing)[0]
            raise self.error(row, places[min(column, len(places) - 1)], "is empty, or NaN")
        return values

    def _is_category(self, place: int) -> bool:
        cells = self[place]
        name = self.table.header[place]
        if self.table.has_types or not is_text(cells):
            return self.conventions.is_category.setdefault(name, is_text(cells)) and not is_vector(cells)
        if name not in self.conventions.is_category:
            present = [cell for cell in column_text(cells) if cell.strip().casefold() not in _MISSING]
            sample = present[:_CELLS_TO_JUDGE]
            # Among many different values, some numbers are enough: the rest are mistakes, and will be named.
            enough = 0.9 if len(set(sample)) <= _FEW_VALUES else 0.1
            self.conventions.is_category[name] = sum(map(_is_number, sample)) < enough * len(sample)
        return self.conventions.is_category[name]

    def features(self, places: Sequence[int]) -> Columns | np.ndarray:
        names = tuple(self.table.header[place] for place in places)
        is_typed_text = self.table.has_types and is_text(self[places[0]])
        has_categories = is_typed_text or any(map(self.conventions.is_category.get, names))
        whole = None if has_categories else self._cast(places)
        if whole is not None:
            self.conventions.is_category.update(dict.fromkeys(names, False))
            with np.errstate(over="ignore"):
                return Columns(names, whole.astype(np.float32, order="C"), {})
        return assemble(names, [self._text(one) if self._is_category(one) else self.column(one) for one in places])

    def _text(self, place: int) -> np.ndarray:
        encoded = as_strings(self[place]).combine_chunks().dictionary_encode()  # So that equal cells share one object.
        texts = encoded.dictionary if self.table.has_types else pc.utf8_trim(encoded.dictionary, ' \t\u00a0"')
        return column_text(texts)[encoded.indices.to_numpy()]

    def names(self, place: int, missing: str | None = None, spell: Callable[[str], str] = str) -> np.ndarray:
        """One text a row. It may be empty only if `missing` says what that means."""
        cells = self[place]
        if is_structured(cells):
            name = self.table.header[place]
            raise InputError(f"the column {name} holds {describe_type(cells)}, but must have one value a row")
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        encoded = as_strings(cells).combine_chunks().dictionary_encode()
        texts = [_unquoted(text.strip()) or missing or "" for text in encoded.dictionary.to_pylist()]
        codes = encoded.indices.to_numpy()
        if "" in texts:
            raise self.error(np.argmax(codes == texts.index("")), place, "is empty")
        spelt = list(map(spell, texts))
        if max(map(len, spelt)) <= _SHORT_TEXT:
            return text_array(np.array(spelt)[codes])
        return text_array(spelt)[codes]
