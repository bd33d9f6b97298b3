"""CSV and TSV files, as spreadsheets and pandas save them, read a chunk of rows at a time."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.numbers import decimal_mark, looks_numeric, parse_number
from adats_jax.files.roles import Names, find_columns, find_one, listing, plain
from adats_jax.files.text import text_lines

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 60
_CHUNK_CELLS = 2**18


class Line(NamedTuple):
    number: int
    cells: list[str]


def _rows(lines: Iterator[str], delimiter: str, first_number: int = 1) -> Iterator[Line]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield Line(reader.line_num + first_number - 1, cells)


def _header_names(cells: list[str]) -> list[str]:
    """numpy.savetxt starts its header with #."""
    return [cell.strip().lstrip("#").strip() for cell in cells]


def _number_columns(header: Sequence[str], names: Names) -> list[int]:
    """The columns that must hold numbers, if this row is a header."""
    for role in names.score_roles:
        if columns := find_columns(header, role, names)[0]:
            return columns
    confidence = find_one(header, "confidence", names)
    return [] if confidence is None else [confidence]


def _find_header(sample: list[str], names: Names) -> tuple[str, Line]:
    """The first row that names scores and has numbers below them, else the widest. Titles may come before it."""
    candidates = []
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            rows = list(_rows(iter(sample), delimiter))
            for line, below in itertools.zip_longest(rows, rows[1:]):
                header, found = _header_names(line.cells), False
                if below is not None and not any(other in "".join(header) for other in ";\t"):
                    with contextlib.suppress(InputError):
                        columns = _number_columns(header, names)
                        found = any(
                            column < len(below.cells) and looks_numeric(below.cells[column]) for column in columns
                        )
                words = sum(any(map(str.isalpha, name)) and not looks_numeric(name) for name in header)
                candidates.append(((found, words, -line.number, len(header)), delimiter, line))
                if found:
                    break
    if not candidates:
        raise InputError("the file is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


class Delimited:
    def __init__(self, path: Path, names: Names) -> None:
        self._path = path
        with text_lines(path) as lines:
            sample = list(itertools.islice(lines, _SAMPLE_LINES))
        self._delimiter, line = _find_header(sample, names)
        self._header_line, self.header = line.number, _header_names(line.cells)
        self._mark: str | None = None

    def holds(self) -> str:
        return f"its columns are: {listing(self.header)}"

    def _is_data(self, line: Line) -> bool:
        cells, width = line.cells, len(self.header)
        while width > 1 and not self.header[width - 1]:
            width -= 1
        if cells[0].lstrip().startswith("#") and len(cells) < width:
            return False
        if len(cells) < width or any(cell.strip() for cell in cells[len(self.header) :]):
            cause = "is it cut short, or a note?" if len(cells) < width else "are there decimal commas without quotes?"
            raise InputError(f"line {line.number} has {len(cells)} cells, but the header has {width}; {cause}")
        # Files that were joined end to end repeat their header.
        return any(plain(cell) != plain(name) for cell, name in zip(cells, self.header, strict=False))

    def chunks(self) -> Iterator[list[Line]]:
        with text_lines(self._path) as lines:
            below = itertools.islice(lines, self._header_line, None)
            rows = filter(self._is_data, _rows(below, self._delimiter, self._header_line + 1))
            try:
                while chunk := list(itertools.islice(rows, max(1, _CHUNK_CELLS // len(self.header)))):
                    yield chunk
            except csv.Error as error:
                raise InputError(f"the file is not valid CSV ({error}); is a quote left open?") from error

    def _parse(self, line: Line, column: int, mark: str) -> float:
        try:
            return parse_number(line.cells[column], mark)
        except ValueError as error:
            raise InputError(f"line {line.number}: the cell in column {self.header[column]} {error}") from error

    def numbers(self, chunk: list[Line], columns: list[int]) -> np.ndarray:
        cells = [line.cells[column] for line in chunk for column in columns]
        if self._mark is None:
            self._mark = decimal_mark(cells)
        text = "".join(cells)
        if "_" not in text and ("." if self._mark == "," else ",") not in text:
            with contextlib.suppress(ValueError):
                values = np.array(
                    cells if self._mark == "." else [cell.replace(",", ".") for cell in cells], np.float64
                )
                if not np.isnan(values).any():
                    return values.reshape(len(chunk), -1)
        return np.array([[self._parse(line, column, self._mark) for column in columns] for line in chunk])

    def labels(self, chunk: list[Line], column: int) -> np.ndarray:
        """Text, with whole numbers in their plainest spelling."""
        spellings: dict[str, str] = {}
        for line in chunk:
            cell = line.cells[column]
            if cell not in spellings:
                if not cell.strip():
                    raise InputError(f"line {line.number}: the cell in column {self.header[column]} is empty")
                spellings[cell] = cell.strip()
                with contextlib.suppress(ValueError):
                    value = parse_number(cell, decimal_mark([cell]))
                    spellings[cell] = str(int(value)) if value.is_integer() else cell.strip()
        return np.array([spellings[line.cells[column]] for line in chunk])
