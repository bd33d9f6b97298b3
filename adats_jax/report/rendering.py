"""Tables as text, CSV, Markdown and LaTeX. Users' names stay text in each."""

import csv
import io
import re
import textwrap
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from adats_jax.files.numbers import inert
from adats_jax.report.table import Number, Table

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "–": "--",
}
TEXT_WIDTH = 110  # The widest table of a comparison fits in this.


def one_line(text: str) -> str:
    """The text without line breaks, or control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


def compact(table: Table) -> Table:
    """For reading: a leading column with one value all the way down moves into the title."""
    constant = [index for index in range(table.text_columns - 1) if len({row[index] for row in table.rows}) == 1]
    if not constant:
        return table

    def without(cells: list[Any]) -> list[Any]:
        return [cell for index, cell in enumerate(cells) if index not in constant]

    title = f"{table.title} ({', '.join(str(table.rows[0][index]) for index in constant)})"
    rows = [without(row) for row in table.rows]
    return Table(table.name, title, table.guide, without(table.columns), rows, table.text_columns - len(constant))


def display_rows(table: Table) -> list[list[str]]:
    """Cells as text, with leading cells left blank where they repeat the row above."""
    shown = []
    above: list[str] = []
    for row in table.rows:
        cells = ["–" if cell is None else one_line(str(cell)) for cell in row]
        same = 0
        while above and same < table.text_columns - 1 and above[same] == cells[same]:
            same += 1
        shown.append([""] * same + cells[same:])
        above = cells
    return shown


def wrap(text: str) -> str:
    return textwrap.fill(one_line(text), TEXT_WIDTH, break_on_hyphens=False)


def _grid(table: Table, escape: Callable[[str], str], layout: str) -> str:
    header, *rows = ([escape(cell) for cell in row] for row in (table.columns, *display_rows(table)))
    aligns = ["left" if index < table.text_columns else "right" for index in range(len(header))]
    return tabulate(rows, header, layout, disable_numparse=True, colalign=aligns)


def as_text(table: Table) -> str:
    table = compact(table)
    lines = [one_line(table.title), _grid(table, one_line, "simple")]
    guide = wrap(table.guide)
    if guide:
        lines.append(guide)
    return "\n".join(lines)


def as_csv(table: Table) -> str:
    """Plain numbers, with each standard deviation and each end of an interval in a column of its own."""
    columns: list[list[object]] = []
    for title, cells in zip(table.columns, zip(*table.rows, strict=True), strict=True):
        values = (round(cell.value, 6) if isinstance(cell, Number) else inert(one_line(cell or "")) for cell in cells)
        columns.append([inert(title), *values])
        spreads = [cell.spread if isinstance(cell, Number) else None for cell in cells]
        if any(spread is not None for spread in spreads):
            columns.append([inert(f"{title} sd"), *(spread and round(spread, 6) for spread in spreads)])
        intervals = [cell.interval if isinstance(cell, Number) else None for cell in cells]
        if any(intervals):
            for side, name in enumerate(("low", "high")):
                columns.append([inert(f"{title} {name}"), *(ends and round(ends[side], 6) for ends in intervals)])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
    return text.getvalue()


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))


def as_markdown(table: Table) -> str:
    table = compact(table)
    return f"**{_markdown(table.title)}**\n\n{_grid(table, _markdown, 'pipe')}\n\n{_markdown(table.guide)}\n"


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in one_line(text))


def as_latex(table: Table) -> str:
    """A table for the booktabs package. Cells are escaped here, since tabulate lets a leading [ or * act as markup."""
    table = compact(table)
    grid = _grid(table, _latex, "latex_raw")
    for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
        grid = grid.replace(r"\hline", rule, 1)
    title = re.sub(r"^Table \d+: (.)", lambda start: start[1].upper(), table.title)  # LaTeX numbers its tables.
    caption = _latex(f"{title}. {table.guide}")
    label = re.sub(r"[^A-Za-z0-9]+", "-", table.name)
    heads = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\label{{tab:{label}}}"]
    return "\n".join([*heads, grid, r"\end{table}", ""])


FORMATS = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}
