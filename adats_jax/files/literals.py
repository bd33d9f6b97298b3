"""Lists and dictionaries in a cell of text, as JSON, pandas and NumPy write them."""

import ast
import contextlib
import json
from typing import Any

_MAX_LITERAL = 2**20  # Of a cell in Python's notation, whose parser takes some hundred bytes for each character.


def parse_literal(cell: Any) -> Any:
    """Any other cell is left as it is."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    if len(cell) < _MAX_LITERAL:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy leaves out the commas, and Python would then join the texts.
            return ast.literal_eval(cell.replace("' '", "', '").replace("'\n '", "', '"))
    with contextlib.suppress(ValueError):
        return list(map(float, cell.strip("[] ").split()))
    return cell
