"""JSON Lines: an object for each row."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.json

from adats_jax.errors import InputError
from adats_jax.files.tables.arrow_table import SourceTable, column_of, records_as_arrow
from adats_jax.files.tables.text import TextFile

_HEADER_CHARACTERS = 2**23  # A column must appear this early.
_TYPED_FROM = 256  # The values of a column that give Arrow its type.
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


class JsonLines(SourceTable):
    """Arrow parses the columns of plain values, and `json` those of objects, whose keys differ from row to row."""

    kind = "JSON Lines"
    has_types = False  # Numbers are often in quotes.

    def __init__(self, text: TextFile) -> None:
        self._text = text
        self._samples: dict[str, list[Any]] = {}
        for record in _records(1, text.start(_HEADER_CHARACTERS)):
            for name, value in record.items():
                if len(sample := self._samples.setdefault(name, [])) < _TYPED_FROM and value is not None:
                    sample.append(value)
        self.header = [name for name in self._samples if name.isprintable()]

    def batches(self, names: list[str], size: int) -> Iterator[Any]:
        types = pa.schema({name: column_of(self._samples[name]).type for name in names})
        options = pyarrow.json.ParseOptions(explicit_schema=types, unexpected_field_behavior="ignore")
        for first_line, block in self._text.blocks(size):
            content = pa.py_buffer(block.strip())
            whole_block = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
            try:
                table = pyarrow.json.read_json(pa.BufferReader(content), whole_block, options)
            except pa.ArrowException as error:  # There are objects, or values of several types.
                if "specified twice" in str(error):
                    raise
                table = records_as_arrow(list(_records(first_line, block.decode())), names)
            yield table
