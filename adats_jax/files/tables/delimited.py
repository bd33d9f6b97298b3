"""CSV and TSV files, as spreadsheets and pandas save them. Arrow parses them; this finds the table in them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adats_jax.errors import InputError
from adats_jax.files.numbers import looks_numeric
from adats_jax.files.tables.arrow_table import Piece, PieceRequest, SourceTable, reporting_damage
from adats_jax.files.tables.text import TextBlock, TextFile
from adats_jax.inputs.arrays import refuse_many_columns
from adats_jax.names import plain
from adats_jax.runtime.prefetch import prefetched

_THREADS = 2  # One block is parsed while the last is converted.
_DELIMITERS = ",;\t|"
_PADDING = ' \t\u00a0"'
_HEADER_LINES = 59  # Room for any titles above the header.
_HEADER_CHARACTERS = 2**15
_TOO_MANY_CELLS = "are there decimal commas without quotes, quotes after a backslash, or unnamed row names?"


class Row(NamedTuple):
    line: int
    text: str  # As it is in the file. A quoted cell may make it several lines long.
    width: int


def _parse(
    content: bytes,
    delimiter: str,
    width: int,
    places: Sequence[int],
    numbers: Collection[int] = (),
    on_ragged: Any = None,
) -> Any:
    """The columns at these places, as text unless they are among the `numbers`."""
    types = {str(place): pa.float64() if place in numbers else pa.string() for place in places}
    return pyarrow.csv.read_csv(
        pa.py_buffer(content),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(width))), block_size=len(content) + 1, use_threads=False
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=width > 1, invalid_row_handler=on_ragged
        ),
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types, include_columns=list(types), null_values=[]),
    )


def _rows(block: TextBlock, delimiter: str) -> Iterator[Row]:
    """Rows of any width, with their lines. Asked for one column, Arrow hands over each row that has more."""
    wide: dict[int, Any] = {}
    table = _parse(block.content, delimiter, 1, [0], on_ragged=lambda row: wide.setdefault(row.number, row) and "skip")
    narrow = iter(table[0].to_pylist())
    lines = block.content.decode().split("\n")
    start = 0
    for number in range(1, len(wide) + len(table) + 1):
        text, width = (wide[number].text, wide[number].actual_columns) if number in wide else (next(narrow), 1)
        end = start + 1 + text.count("\n")
        yield Row(block.first_line + start, "\n".join(lines[start:end]), width)
        start = end


class _Likeness(NamedTuple):
    """How much a row looks like the header. Each field only settles a tie in those before it."""

    roles: int
    is_as_wide_as_the_next: bool
    words: int
    earliness: int


def _cells(row: Row, delimiter: str) -> list[str]:
    return [cell.strip(_PADDING) for cell in row.text.split(delimiter)]


def _likeness(row: Row, below: Row, delimiter: str, count_roles: Callable[[list[str]], int]) -> _Likeness:
    cells = _cells(row, delimiter)
    words = [cell for cell in cells if cell and not looks_numeric(cell)]
    is_split_wrongly = any(other in word for word in words for other in ";\t")
    roles = 0 if is_split_wrongly else count_roles(cells)
    return _Likeness(roles, row.width == below.width > 1, len(words), -row.line)


def _find_header(sample: str, count_roles: Callable[[list[str]], int]) -> tuple[Row, str]:
    """The row that is most like a header, and the delimiter that makes it so. Titles may come before it."""
    candidates = []
    for delimiter in [one for one in _DELIMITERS if one == "," or one in sample]:
        rows = [row for row in _rows(TextBlock(1, sample.encode()), delimiter) if row.text.strip(delimiter + _PADDING)]
        for row, below in zip(rows, [*rows[1:], *rows[-1:]], strict=True):
            candidates.append((_likeness(row, below, delimiter, count_roles), row, delimiter))
    if not candidates:
        raise InputError("the file is empty")
    _, row, delimiter = max(candidates, key=lambda candidate: candidate[0])
    cells = _cells(row, delimiter)
    if not count_roles(cells) and any(map(looks_numeric, cells)):
        raise InputError(
            f"the file has no header that names its scores: line {row.line} is {row.text[:40]!r}. Put a line such "
            "as label,logit_0,logit_1 above the numbers"
        )
    return row, delimiter


class Delimited(SourceTable):
    kind = "CSV"
    has_types = False

    def __init__(self, text: TextFile, count_roles: Callable[[list[str]], int]) -> None:
        lines = text.start(_HEADER_CHARACTERS).split("\n")
        if "\0" in lines[0][:64]:
            raise InputError("the file is in no format that adats reads; save the arrays with numpy.savez")
        refuse_many_columns(1 + max(line.count(delimiter) for line in lines for delimiter in _DELIMITERS))
        with reporting_damage(self.kind):
            row, self._delimiter = _find_header("\n".join([*lines[:_HEADER_LINES], ""]), count_roles)
            cells = _parse(f"{row.text}\n".encode(), self._delimiter, row.width, range(row.width)).columns
        if row.text.lstrip().startswith('{"'):
            raise InputError("this seems to be JSON Lines, with something else on its first line; delete that")
        if row.width == 1 and len(lines) > _HEADER_LINES and not count_roles([row.text]):
            raise InputError(f"there is no header within the limit of the first {_HEADER_LINES} lines")
        self._text = text
        self._header_row = row
        self._header_cells = [cell[0].as_py().strip(_PADDING) for cell in cells]
        self.header = [name.lstrip("# ") for name in self._header_cells]  # numpy.savetxt writes a #.

    def _refuse_a_stray_quote(self, row: Row) -> None:
        """In a file that was written without quoting, a cell that starts with a quote would swallow the next rows."""
        lines = [line.split(self._delimiter) for line in row.text.split("\n") if line.strip()]
        are_rows = len(lines) > 1 and all(len(cells) == len(self.header) for cells in lines)
        if are_rows and any(all(map(looks_numeric, column)) for column in zip(*lines, strict=True)):
            raise InputError(
                f"a quote in line {row.line} joins it with the next {len(lines) - 1:,} rows; save the file with "
                "quoting, as pandas does"
            )

    def _tidy(self, block: TextBlock) -> tuple[list[Row], list[int]]:
        """The rows of data, each with as many cells as the header; and the lines of rows whose cells are all empty."""
        data = []
        empty = []
        # A delimiter at the end of the header adds no column that rows must have.
        width = 1 + max((place for place, name in enumerate(self.header) if name), default=0)
        header = plain(self._header_row.text)
        for row in _rows(block, self._delimiter):
            if row.width > len(self.header) and ' "' in row.text:  # A space before a quote hides it from Arrow.
                spaceless = row.text.replace(f'{self._delimiter} "', f'{self._delimiter}"')
                row = next(_rows(TextBlock(row.line, f"{spaceless}\n".encode()), self._delimiter))
            text = row.text.rstrip(self._delimiter + " ")
            filled = row.width - row.text.count(self._delimiter, len(text))
            if not text.strip(self._delimiter + _PADDING):
                if row.width >= min(2, width):  # A blank line is no row, unless a row is one cell.
                    empty.append(row.line)
            elif text.lstrip().startswith("#") and row.width < width:  # A note is skipped.
                if "\n" in text.strip():
                    raise InputError(f"a quote in the note in line {row.line} joins it with the rows below; delete it")
            elif row.width < width or filled > len(self.header):
                cause = "is it cut short, or a note?" if row.width < width else _TOO_MANY_CELLS
                raise InputError(f"line {row.line} has {row.width} cells, but the header has {width}; {cause}")
            elif looks_numeric(text.partition(self._delimiter)[0]) or plain(text) != header:  # Joined files repeat it.
                self._refuse_a_stray_quote(row)
                data.append(row._replace(text=text + self._delimiter * (len(self.header) - filled)))
        return data, empty

    def _is_regular(self, content: bytes, table: Any, place: int) -> bool:
        """Whether each line is a row, and no cell of the first column is empty or its name again."""
        if b'"' in content and len(table) <= content.count(b"\n", 0, -1):
            return False
        name = self._header_cells[place]
        if table[0].type != pa.string():
            return not looks_numeric(name)
        return not pc.any(pc.is_in(pc.utf8_trim(table[0], _PADDING), pa.array(["", name]))).as_py()

    def _read_block(self, request: PieceRequest, block: TextBlock) -> tuple[TextBlock, Any, int, list[int]]:
        """The block, its table, a line at or before its last row of data, and its empty rows."""
        parse = functools.partial(_parse, delimiter=self._delimiter, width=len(self.header), places=request.places)
        # Most blocks hold plain numbers. Others have decimal commas or categories, and a few need tidying.
        for numbers in [request.numbers, ()] if request.numbers else [()]:
            with contextlib.suppress(pa.ArrowInvalid):
                if self._is_regular(block.content, table := parse(block.content, numbers=numbers), request.places[0]):
                    return block, table, block.first_line, []
        data, empty = self._tidy(block)
        if not data:
            return block, (), 0, empty
        return block, parse("".join(f"{row.text}\n" for row in data).encode()), data[-1].line, empty

    def _locate(self, block: TextBlock, row: int) -> str:
        return f"line {self._tidy(block)[0][row].line}"

    def pieces(self, request: PieceRequest) -> Iterator[Piece]:
        first_line = self._header_row.line + self._header_row.text.count("\n") + 1
        blocks = self._text.blocks(request.size, first_line, quote='"')
        empty_rows: list[int] = []
        with reporting_damage(self.kind):
            for block, table, last_line, empty in prefetched(
                functools.partial(self._read_block, request), blocks, _THREADS, _THREADS
            ):
                empty_rows += empty[:1]
                if request.aligned and empty_rows and empty_rows[0] < last_line:
                    raise InputError(f"line {empty_rows[0]} has only empty cells; fill it in or delete it")
                if len(table):
                    yield Piece(table, functools.partial(self._locate, block))
