"""Numbers as spreadsheets write them."""

import contextlib
import itertools
import re
from collections.abc import Iterable

_CELLS_TO_SEARCH = 2**18  # Bounds the search for a number whose decimal mark leaves no doubt.
_MAX_CHARACTERS = 400  # The largest float64 has 309 digits.
_SIGNS = str.maketrans({"−": "-", "–": "-", "\u00a0": " ", "\u202f": " ", "’": "'"})
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.I)
_LOOKS_NUMERIC = re.compile(r"[+-]?[\d.,' ]*\d[.,]?(e[+-]?\d+)? ?%?|[+-]?inf(inity)?", re.I)
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+")


def _tidy(cell: str) -> str:
    text = cell.translate(_SIGNS).strip().strip('"').removeprefix("'")
    return f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text


def looks_numeric(cell: str) -> bool:
    return len(text := _tidy(cell)) <= _MAX_CHARACTERS and _LOOKS_NUMERIC.fullmatch(text) is not None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that leaves no doubt."""
    for text in map(_tidy, itertools.islice(cells, _CELLS_TO_SEARCH)):
        marks = re.findall("[.,]", text)
        if marks and looks_numeric(text) and not _COULD_BE_THOUSANDS.fullmatch(text):
            return marks[-1]
    return None


def parse_number(cell: str, mark: str) -> float:
    """Raises a `ValueError` whose message completes "the cell ..."."""
    text = _tidy(cell)
    other = "," if mark == "." else "."
    if not text:
        raise ValueError("is empty")
    if not looks_numeric(text):
        raise ValueError(f"is {cell[:40]!r}, which is not a number")
    divisor = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").strip()
    if re.fullmatch(rf"[+-]?\d{{1,3}}([ '{other}]\d{{3}})+[{mark}]\d*", text):
        text = re.sub(f"[ '{other}]", "", text)
    if other in text or not _NUMBER.fullmatch(text.replace(mark, ".")):
        raise ValueError(
            f"is {cell[:40]!r}, which is ambiguous: the decimal mark was taken to be {mark!r}. "
            "Save the file with one decimal mark and no thousands separators"
        )
    return float(text.replace(mark, ".")) / divisor


def plainest(cell: str) -> str:
    """A whole number in its plainest spelling, so that the labels 1, 1.0 and 1,0 are one. Other text stays."""
    with contextlib.suppress(ValueError):
        value = parse_number(cell, decimal_mark([cell]) or ".")
        if value.is_integer() and abs(value) < 2**53 and '"' not in cell:  # 7" is no number.
            return str(int(value))
    return cell


def is_fraction(cell: str) -> bool:
    return looks_numeric(cell) and not plainest(cell).lstrip("-").isdecimal()


def inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not looks_numeric(text) else text
