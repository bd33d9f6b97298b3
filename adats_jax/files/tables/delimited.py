"""CSV and TSV files, as spreadsheets and pandas save them.

The header is found once, among the first lines. Arrow then parses each block. It takes only rows of one width, and
knows no line numbers, so Python's `csv` splits a block that has anything else in it.
"""

import csv
import functools
import io
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adats_jax.errors import InputError
from adats_jax.files.numbers import looks_numeric
from adats_jax.files.tables.arrow_table import Piece, PieceRequest, SourceTable
from adats_jax.files.tables.text import MAX_LINE_CHARACTERS, TextBlock, TextFile
from adats_jax.inputs.arrays import refuse_many_columns
from adats_jax.names import plain
from adats_jax.runtime.prefetch import prefetched

_THREADS = 2  # One block is parsed while the last is converted.
_DELIMITERS = ",;\t|"
_HEADER_LINES = 59  # Room for any titles above the header.
_HEADER_CHARACTERS = 2**15
_TOO_MANY_CELLS = "are there decimal commas without quotes, quotes after a backslash, or unnamed row names?"


class Row(NamedTuple):
    line: int
    lines: list[str]  # As they are in the file. A quoted cell may span several.
    cells: list[str]


def _rows(text: str, delimiter: str, first_line: int = 1) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))  # It cannot be set for one reader.
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            yield Row(first_line + start, lines[start : reader.line_num], cells)
            start = reader.line_num
    except csv.Error as error:
        raise InputError(f"a quote in line {first_line + start} is never closed ({error})") from error


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _names(row: Row) -> list[str]:
    return [cell.strip().lstrip("# ") for cell in row.cells]  # numpy.savetxt writes a #.


class _Likeness(NamedTuple):
    """How much a row looks like the header. Each field only settles a tie in those before it."""

    roles: int
    is_as_wide_as_the_next: bool
    words: int
    earliness: int


def _likeness(row: Row, below: Row, count_roles: Callable[[list[str]], int]) -> _Likeness:
    names = _names(row)
    words = [name for name in names if name and not looks_numeric(name)]
    is_split_wrongly = any(delimiter in word for word in words for delimiter in ";\t")
    roles = 0 if is_split_wrongly else count_roles(names)
    return _Likeness(roles, len(row.cells) == len(below.cells) > 1, len(words), -row.line)


def _find_header(sample: str, count_roles: Callable[[list[str]], int]) -> tuple[Row, str]:
    """The row that is most like a header, and the delimiter that makes it so. Titles may come before it."""
    candidates = []
    for delimiter in [one for one in _DELIMITERS if one == "," or one in sample]:
        rows = [row for row in _rows(sample, delimiter) if not _is_blank(row.cells)]
        for row, below in zip(rows, rows[1:] + rows[-1:], strict=True):
            candidates.append((_likeness(row, below, count_roles), row, delimiter))
    if not candidates:
        raise InputError("the file is empty")
    likeness, row, delimiter = max(candidates, key=lambda candidate: candidate[0])
    if not likeness.roles and any(map(looks_numeric, row.cells)):
        raise InputError(
            f"the file has no header that names its scores: line {row.line} is {row.lines[0].strip()[:40]!r}. Put a "
            "line such as label,logit_0,logit_1 above the numbers"
        )
    return row, delimiter


class Delimited(SourceTable):
    has_types = False

    def __init__(self, text: TextFile, count_roles: Callable[[list[str]], int]) -> None:
        lines = text.start(_HEADER_CHARACTERS).split("\n")
        if "\0" in lines[0][:64]:
            raise InputError("the file is in no format that adats reads; save the arrays with numpy.savez")
        refuse_many_columns(1 + max(line.count(delimiter) for line in lines for delimiter in _DELIMITERS))
        row, self._delimiter = _find_header("\n".join(lines[:_HEADER_LINES]), count_roles)
        self._text = text
        self._header_row = row
        self.header = _names(row)
        if row.lines[0].lstrip().startswith('{"'):
            raise InputError("this seems to be JSON Lines, with something else on its first line; delete that")
        if len(self.header) == 1 and len(lines) > _HEADER_LINES and not count_roles(self.header):
            raise InputError(f"there is no header within the limit of the first {_HEADER_LINES} lines")
        while self.header and not self.header[-1]:  # A delimiter at the end adds no column that rows must have.
            self.header.pop()

    def _refuse_a_stray_quote(self, row: Row) -> None:
        """In a file that was written without quoting, a cell that starts with a quote would swallow the next rows."""
        lines = [line.split(self._delimiter) for line in row.lines if line.strip()]
        are_rows = len(lines) > 1 and all(len(cells) == len(self._header_row.cells) for cells in lines)
        if are_rows and any(all(map(looks_numeric, column)) for column in zip(*lines, strict=True)):
            raise InputError(
                f"a quote in line {row.line} joins it with the next {len(lines) - 1:,} rows; save the file with "
                "quoting, as pandas does"
            )

    def _repeats_header(self, row: Row) -> bool:
        """Files that were joined do, each in its own case and spacing. Numbers, as in 0,1,2, must be just the same."""
        header = self._header_row.cells
        if looks_numeric(row.cells[0]):
            return row.cells == header
        return plain(" ".join(row.cells)) == plain(" ".join(header))

    def _data_rows(self, block: TextBlock) -> tuple[list[Row], list[int]]:
        """The rows of data, without notes and repeated headers; and the lines of rows whose cells are all empty."""
        data = []
        empty = []
        width = len(self.header)
        for row in _rows(block.content.decode(), self._delimiter, block.first_line):
            is_short = len(row.cells) < width
            if _is_blank(row.cells):
                if len(row.cells) > 1 or width == 1:  # A blank line is no row, unless a row is one cell.
                    empty.append(row.line)
            elif self._repeats_header(row) or (is_short and row.cells[0].startswith("#")):
                continue
            elif is_short or not _is_blank(row.cells[len(self._header_row.cells) :]):
                cause = "is it cut short, or a note?" if is_short else _TOO_MANY_CELLS
                raise InputError(f"line {row.line} has {len(row.cells)} cells, but the header has {width}; {cause}")
            else:
                if len(row.lines) > 1:
                    self._refuse_a_stray_quote(row)
                data.append(row)
        return data, empty

    def _regular_table(self, content: bytes, places: list[int], numbers: Collection[int]) -> Any:
        """Arrow's table. None unless each line is a row of data, with a plain number at each place of `numbers`."""
        names = list(map(str, range(len(self._header_row.cells))))
        types = {names[place]: pa.float64() if place in numbers else pa.string() for place in places}
        reading = pyarrow.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False)
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter, newlines_in_values=True, ignore_empty_lines=len(names) > 1
        )
        converting = pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=types, include_columns=list(types), null_values=[]
        )
        try:
            table = pyarrow.csv.read_csv(pa.py_buffer(content), reading, parsing, converting)
        except pa.ArrowInvalid:
            return None
        if b'"' in content and len(table) <= content.count(b"\n", 0, -1):
            return None
        # An empty row or a repeated header shows in any column.
        name = self._header_row.cells[places[0]].strip()
        if places[0] in numbers:
            return None if looks_numeric(name) else table
        is_irregular = pc.is_in(pc.utf8_trim(table[0], ' \t\u00a0"'), pa.array(["", name]))
        return None if pc.any(is_irregular).as_py() else table

    def _read_block(self, request: PieceRequest, block: TextBlock) -> tuple[TextBlock, Any, int, list[int]]:
        """The block, its table, a line at or before its last row of data, and its empty rows."""
        table = self._regular_table(block.content, request.places, request.numbers)
        if table is None and request.numbers:  # It has decimal commas, gaps or categories, which `Cells` reads.
            table = self._regular_table(block.content, request.places, ())
        if table is not None:
            return block, table, block.first_line, []
        data, empty = self._data_rows(block)
        table = pa.table({str(place): [row.cells[place] for row in data] for place in request.places})
        return block, table, data[-1].line if data else 0, empty

    def _locate(self, block: TextBlock, row: int) -> str:
        data, _ = self._data_rows(block)
        return f"line {data[row].line}"

    def pieces(self, request: PieceRequest) -> Iterator[Piece]:
        first_line = self._header_row.line + len(self._header_row.lines)
        blocks = self._text.blocks(request.size, first_line, quote='"')
        read_block = functools.partial(self._read_block, request)
        empty_rows: list[int] = []
        for block, table, last_line, empty in prefetched(read_block, blocks, _THREADS, _THREADS):
            empty_rows += empty[:1]
            if request.aligned and empty_rows and empty_rows[0] < last_line:
                raise InputError(f"line {empty_rows[0]} has only empty cells; fill it in or delete it")
            if len(table):
                yield Piece(table, functools.partial(self._locate, block))
