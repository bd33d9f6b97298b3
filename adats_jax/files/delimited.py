"""CSV and TSV files, as spreadsheets and pandas save them. Arrow parses them; this finds the table in them."""

import contextlib
import csv
import functools
import io
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adats_jax.errors import InputError
from adats_jax.files.cells import Cells, Habits
from adats_jax.files.numbers import looks_numeric
from adats_jax.files.roles import Names, find_columns, find_one
from adats_jax.files.stored import refuse_many_columns
from adats_jax.files.text import MAX_LINE_CHARACTERS, blocks, open_text, read_line
from adats_jax.inputs.names import plain
from adats_jax.runtime.prefetch import prefetched

_THREADS = 2  # One block is parsed while the last is converted.
_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 60  # Room for any titles above the header, and for some rows to tell the delimiter by.


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def is_blank(self) -> bool:
        return not any(cell.strip() for cell in self.cells)


def _lines(text: Iterable[str], delimiter: str, first_number: int = 1) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    return (Line(reader.line_num + first_number - 1, cells) for cells in reader)


def _header_names(cells: list[str]) -> list[str]:
    """numpy.savetxt starts its header with #."""
    return [cell.strip().lstrip("#").strip() for cell in cells]


def _number_columns(header: Sequence[str], names: Names) -> list[int]:
    """The columns that must hold numbers, if this row is a header."""
    for role in (names := names.recalling(header)).score_roles:
        if columns := find_columns(header, role, names)[0]:
            return columns
    confidence = find_one(header, "confidence", names)
    return [] if confidence is None else [confidence]


def _find_header(sample: list[str], names: Names) -> tuple[bool, str, Line]:
    """The first row that names the ids, or scores with numbers below, else the widest. Titles may come before it.

    The first result is False if it is only the widest.
    """
    candidates = []
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            rows, ahead = itertools.tee(line for line in _lines(sample, delimiter) if not line.is_blank)
            for line, below in itertools.zip_longest(rows, itertools.islice(ahead, 1, None)):
                header, found = _header_names(line.cells), False
                if below is not None and not any(other in "".join(header) for other in ";\t"):
                    with contextlib.suppress(InputError):
                        columns = _number_columns(header, names)
                        cells = [below.cells[column] for column in columns if column < len(below.cells)]
                        found = any(looks_numeric(cell) or cell.startswith(("[", "{")) for cell in cells)
                found |= names.ids is not None and plain(names.ids) in map(plain, header)  # Outcomes have no scores.
                words = sum(any(map(str.isalpha, name)) and not looks_numeric(name) for name in header)
                candidates.append(((found, words, -line.number, len(header)), delimiter, line))
                if found:
                    break
        if any(score[0] and score[1] > 1 for score, _, _ in candidates):
            break
    if not candidates:
        raise InputError("the file is empty")
    (found, *_), delimiter, line = max(candidates, key=lambda candidate: candidate[0])
    return bool(found), delimiter, line


class Delimited:
    def __init__(self, path: Path, names: Names) -> None:
        self._path = path
        with open_text(path) as text:
            sample = [read_line(text) for _ in range(_SAMPLE_LINES)]
        if "\0" in sample[0][:64]:
            raise InputError("the file is in no format that adats reads; save the arrays with numpy.savez")
        refuse_many_columns(1 + max(line.count(delimiter) for line in sample for delimiter in _DELIMITERS))
        is_sure, self._delimiter, line = _find_header(sample, names)
        if not is_sure and any(text.lstrip().startswith('{"') and text.rstrip().endswith("}") for text in sample):
            raise InputError("this seems to be JSON Lines, with something else on its first line; delete that")
        self.hint = ""
        if not is_sure and sample[-1] and not any(map(looks_numeric, sample[-1].split(self._delimiter))):
            self.hint = f". A header must be within the limit of the first {_SAMPLE_LINES - 1} lines"
        self._header_line, self.header = line.number, _header_names(line.cells)
        # A delimiter at the end of the header adds no column that rows must have.
        self._width = max((index + 1 for index, name in enumerate(self.header) if name), default=1)

    def declared_bytes(self, names: list[str]) -> int:
        return 0

    def _is_data(self, line: Line) -> bool:
        cells, width = line.cells, self._width
        if cells[0].lstrip().startswith("#") and len(cells) < width:
            return False
        if len(cells) < width or any(cell.strip() for cell in cells[len(self.header) :]):
            cause = "is it cut short, or a note?" if len(cells) < width else "are there decimal commas without quotes?"
            raise InputError(f"line {line.number} has {len(cells)} cells, but the header has {width}; {cause}")
        # Files that were joined end to end repeat their header.
        return any(plain(cell) != plain(name) for cell, name in zip(cells, self.header, strict=False))

    def _data_lines(self, block: str, first_line: int, empty_rows: list[int]) -> list[Line]:
        """The lines that hold rows. Those with only empty cells go into `empty_rows`; a blank line is no row."""
        data = []
        try:
            for line in _lines(io.StringIO(block), self._delimiter, first_line):
                if not line.is_blank:
                    data += [line] * self._is_data(line)
                elif len(line.cells) >= min(2, self._width) or self._width == 1:
                    empty_rows.append(line.number)
        except csv.Error as error:
            raise InputError(f"the file is not valid CSV ({error}); is a quote left open?") from error
        return data

    def _parse(self, block: str, columns: Sequence[int], numbers: Collection[int] = ()) -> Any:
        content, keys = block.encode(errors="replace"), [str(column) for column in range(len(self.header))]
        types = {keys[column]: pa.float64() if column in numbers else pa.string() for column in columns}
        return pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(column_names=keys, block_size=len(content) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter, newlines_in_values=True, ignore_empty_lines=self._width > 1
            ),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
        )

    def _parse_if_regular(self, block: str, columns: Sequence[int], numbers: Collection[int]) -> Any:
        """None if the block has ragged lines, or what may be an empty row or the header again."""
        # A header of numbers would pass for a row of them.
        if numbers and not all(looks_numeric(self.header[column]) for column in numbers):
            with contextlib.suppress(pa.ArrowInvalid):
                return self._parse(block, columns, numbers)
        with contextlib.suppress(pa.ArrowInvalid):
            table = self._parse(block, columns)
            distinct = pc.unique(table[0].filter(pc.invert(pc.match_substring_regex(table[0], r"^\s*-?\d"))))
            is_header = plain(self.header[columns[0]])
            if not is_header[:1].isdecimal() and all(
                plain(cell) not in ("", is_header) for cell in distinct.to_pylist()
            ):
                return table
        return None

    def _refuse_stray_quotes(self, block: str, first_line: int, numbers: Collection[int]) -> None:
        """In a file that was written without quoting, a cell that starts with a quote would swallow the next rows."""

        def is_a_row(text: str) -> bool:
            cells = text.split(self._delimiter)
            return len(cells) == len(self.header) and any(looks_numeric(cells[column]) for column in numbers)

        texts, start = block.split("\n"), 0
        with contextlib.suppress(csv.Error):
            for end, _ in _lines(io.StringIO(block), self._delimiter):
                if end - start > 1 and all(map(is_a_row, texts[start:end])):
                    raise InputError(
                        f"a quote in line {first_line + start} joins it with the next {end - start - 1:,} rows; save "
                        "the file with quoting, as pandas does"
                    )
                start = end

    def _locate(self, block: str, first_line: int, row: int) -> str:
        return f"line {self._data_lines(block, first_line, [])[row].number}"

    def pieces(
        self, columns: Sequence[int], numbers: Collection[int], habits: Habits, aligned: bool
    ) -> Iterator[Cells]:
        """With `aligned`, an empty row above others is an error: leaving it out would shift them."""

        def parse(numbered: tuple[int, str]) -> tuple[int, str, Any]:
            return *numbered, self._parse_if_regular(numbered[1], columns, numbers)

        empty_rows: list[int] = []
        first_row = 0
        with open_text(self._path) as text:
            for _ in range(self._header_line):
                read_line(text)
            for first_line, block, table in prefetched(parse, blocks(text, self._header_line + 1, True), _THREADS):
                last_line = first_line
                if numbers and '"' in block and (table is None or len(table) <= block.count("\n", 0, -1)):
                    self._refuse_stray_quotes(block, first_line, numbers)
                if table is None:
                    lines, tidied = self._data_lines(block, first_line, empty_rows), io.StringIO()
                    if not lines:
                        continue
                    padded = ((line.cells + [""] * len(self.header))[: len(self.header)] for line in lines)
                    csv.writer(tidied, delimiter=self._delimiter).writerows(padded)
                    table, last_line = self._parse(tidied.getvalue(), columns), lines[-1].number
                if aligned and empty_rows and empty_rows[0] < last_line:
                    raise InputError(f"line {empty_rows[0]} has only empty cells; fill it in or delete it")
                if len(table):
                    locate = functools.partial(self._locate, block, first_line)
                    by_place = dict(zip(columns, table.columns, strict=True))
                    yield Cells(by_place, self.header, locate, habits, is_typed=False, first_row=first_row)
                    first_row += len(table)
