"""JSON Lines: an object for each row."""

import json
import re
from collections.abc import Iterator
from typing import Any

from adats_jax.errors import InputError
from adats_jax.files.table import Table, records_as_arrow
from adats_jax.files.text import TextFile

_HEADER_CHARACTERS = 2**23  # A column must appear this early.
_SPACE = re.compile(r"\s*")


def _records(first_line: int, block: str) -> Iterator[dict[str, Any]]:
    decoder = json.JSONDecoder()
    end = 0
    while (start := _SPACE.match(block, end).end()) < len(block):  # type: ignore[union-attr]
        try:
            record, end = decoder.raw_decode(block, start)
            if not isinstance(record, dict):
                raise ValueError("it is not an object")
        except (ValueError, RecursionError) as error:
            line = first_line + block.count("\n", 0, start)
            cause = getattr(error, "msg", str(error)[:80])
            raise InputError(f"the file is not valid JSON Lines, or is truncated (line {line}: {cause})") from None
        yield record


class JsonLines(Table):
    kind = "JSON Lines"
    has_types = False  # Numbers are often in quotes.

    def __init__(self, text: TextFile) -> None:
        self._text = text
        keys = {key: None for record in _records(*next(text.blocks(_HEADER_CHARACTERS))) for key in record}
        self.header = [key for key in keys if key.isprintable()]

    def batches(self, names: list[str], size: int) -> Iterator[Any]:
        for first_line, block in self._text.blocks(size):
            yield records_as_arrow(list(_records(first_line, block)), names)
