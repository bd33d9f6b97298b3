"""A piece of a table, as Arrow read it, and its cells as scores, labels or features."""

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
from adats_jax.inputs.arrays import text_array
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

_MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "?"))
_TRUTH = {"true": 1.0, "false": 0.0}
_CELLS_TO_JUDGE = 1000  # Enough to tell numbers from categories, without parsing a whole column in Python.
_FEW_VALUES = 20  # A column of so few values is a category unless nearly all of them are numbers.


@dataclasses.dataclass
class Habits:
    """What the first pieces of a file showed, which holds for the rest."""

    mark: str | None = None
    missing_label: str | None = None  # What an empty label stands for, where rows need not have one.
    is_category: dict[str, bool] = dataclasses.field(default_factory=dict)


def _is_number(cell: str) -> bool:
    return looks_numeric(cell) or cell.strip().casefold() in _TRUTH or cell.lstrip().startswith("[")


@dataclasses.dataclass(frozen=True)
class Cells:
    columns: dict[int, Any]  # Arrow columns, by their place in the header.
    header: Sequence[str]
    locate: Callable[[int], str]  # From a row of this piece to "line 7" or "row 5".
    habits: Habits
    is_typed: bool = True  # CSV has no types, so each of its cells is text.
    may_quote_numbers: bool = False  # As JSON often does.
    first_row: int = 0

    def error(self, row: Any, column: int, problem: object) -> InputError:
        return InputError(f"{self.locate(int(row))}: the cell in column {self.header[column]} {problem}")

    def _cast(self, columns: Sequence[int]) -> np.ndarray | None:
        """All the columns in one call, if each cell is a plain number."""
        if self.is_typed:
            return None
        chunks = [chunk for column in columns for chunk in self.columns[column].chunks]
        if len({chunk.type for chunk in chunks}) > 1:
            return None
        cells = pa.chunked_array(chunks)
        if cells.type == pa.float64():  # Arrow has read them as numbers already.
            self.habits.mark = self.habits.mark or "."
            values = cells.to_numpy()
            return None if self.habits.mark == "," and (values % 1).any() else values.reshape(len(columns), -1).T
        if self.habits.mark is None:
            has_mark = pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ","))
            self.habits.mark = decimal_mark(cell.as_py() for cell in cells.filter(has_mark))
        if self.habits.mark == ",":
            if pc.any(pc.match_substring(cells, ".")).as_py():
                return None
            cells = pc.replace_substring(cells, ",", ".")
        for tidy in (lambda text: text, pc.utf8_trim_whitespace):
            with contextlib.suppress(pa.ArrowInvalid):
                return tidy(cells).cast(pa.float64()).to_numpy().reshape(len(columns), -1).T
        return None

    def _parse(self, cell: str, may_be_missing: bool) -> Any:
        word = cell.strip().casefold()
        if word in _TRUTH or (may_be_missing and word in _MISSING):
            return _TRUTH.get(word, np.nan)
        if word.startswith("[") and word.endswith("]"):
            return [parse_number(item, ".") for item in word[1:-1].replace(",", " ").split()]
        return parse_number(cell, self.habits.mark or ".")

    def _column(self, column: int, may_be_missing: bool) -> np.ndarray:
        cells = self.columns[column]
        if (plain := self._cast([column])) is not None:
            return plain
        if not self.is_typed:
            cells = cells.cast(pa.string())
        if not is_text(cells):
            return column_numbers(cells, self.header[column])
        parse, values = functools.cache(self._parse), []
        for row, cell in enumerate(column_text(cells)):
            try:
                values.append(parse(cell, may_be_missing))
                if np.shape(values[-1]) != np.shape(values[0]):
                    raise ValueError(f"has {np.size(values[-1])} values, but the first has {np.size(values[0])}")
            except ValueError as error:
                raise self.error(row, column, error) from error
        return np.array(values, np.float64).reshape(len(values), -1)

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        whole = self._cast(columns)
        parts = [self._column(column, False) for column in columns] if whole is None else [whole]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        if (missing := np.isnan(values)).any():
            row, place = np.argwhere(missing)[0]
            raise self.error(row, columns[min(place, len(columns) - 1)], "is empty, or NaN")
        return values

    def optional_numbers(self, column: int) -> np.ndarray:
        """With NaN for an empty cell."""
        return self._column(column, True)

    def _is_category(self, column: int) -> bool:
        cells, name = self.columns[column], self.header[column]
        if self.is_typed and not (self.may_quote_numbers and is_text(cells)):
            return self.habits.is_category.setdefault(name, is_text(cells)) and not is_vector(cells)
        if name not in self.habits.is_category:
            present = [cell for cell in column_text(cells) if cell.strip().casefold() not in _MISSING]
            numeric = list(map(_is_number, present[:_CELLS_TO_JUDGE]))
            # Among many different values, some numbers are enough: the rest are mistakes, and will be named.
            enough = 0.9 if len(set(present[:_CELLS_TO_JUDGE])) <= _FEW_VALUES else 0.1
            self.habits.is_category[name] = sum(numeric) < enough * len(numeric)
        return self.habits.is_category[name]

    def features(self, columns: Sequence[int]) -> Columns | np.ndarray:
        names = tuple(self.header[column] for column in columns)
        if not any(map(self.habits.is_category.get, names)) and (whole := self._cast(columns)) is not None:
            self.habits.is_category.update(dict.fromkeys(names, False))
            with np.errstate(over="ignore"):
                return Columns(names, whole.astype(np.float32, order="C"), {})
        parts = [self.text(column) if self._is_category(column) else self._column(column, True) for column in columns]
        return assemble(names, parts)

    def text(self, column: int) -> np.ndarray:
        cells = self.columns[column]
        return column_text(cells if self.is_typed else pc.utf8_trim(cells.cast(pa.string()), ' \t\u00a0"'))

    def labels(self, column: int) -> np.ndarray:
        """Text, with whole numbers in their plainest spelling. A column of vectors is one-hot, or multi-label."""
        if is_vector(self.columns[column]):
            return self.numbers([column])
        spellings, inverse = self._distinct(column, self.habits.missing_label)
        for index, cell in enumerate(spellings):
            with contextlib.suppress(ValueError):
                value = parse_number(cell, decimal_mark([cell]) or ".")
                spellings[index] = str(int(value)) if value.is_integer() and abs(value) < 2**53 else cell
        return text_array(spellings)[inverse]

    def _distinct(self, column: int, missing: str | None) -> tuple[list[str], np.ndarray]:
        """The different texts, and which each row has. One may be empty only if `missing` says what that means."""
        cells = self.columns[column]
        if is_structured(cells):
            raise InputError(
                f"the column {self.header[column]} holds {describe_type(cells)}, but must have one value a row"
            )
        cells = pc.if_else(pc.is_nan(cells), None, cells) if pa.types.is_floating(cells.type) else cells
        encoded = as_strings(cells).combine_chunks().dictionary_encode()
        texts, inverse = (
            [text.strip().strip('"') or missing or "" for text in encoded.dictionary.to_pylist()],
            encoded.indices.to_numpy(),
        )
        if "" in texts:
            raise self.error(np.argmax(inverse == texts.index("")), column, "is empty")
        return texts, inverse

    def names(self, column: int, missing: str | None = None) -> np.ndarray:
        texts, inverse = self._distinct(column, missing)
        return text_array(texts)[inverse]
