"""JSON Lines. Arrow parses just the columns in use, so the others may hold anything."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from adats_jax.errors import InputError
from adats_jax.files.stored import refuse_many_columns
from adats_jax.files.text import blocks, open_text
from adats_jax.files.typed import Typed

_SPACE = re.compile(r"\s*")
_TYPED_FROM = 256  # The rows whose values give Arrow its types. A block that they do not fit is read in Python.


def _records(block: str, first_line: int) -> Iterator[dict[str, Any]]:
    decoder, at = json.JSONDecoder(), 0
    while (start := _SPACE.match(block, at).end()) < len(block):  # type: ignore[union-attr]
        try:
            record, at = decoder.raw_decode(block, start)
            if not isinstance(record, dict):
                raise ValueError("it is not an object")
        except (ValueError, RecursionError) as error:
            line, cause = first_line + block.count("\n", 0, start), getattr(error, "msg", str(error)[:80])
            raise InputError(f"the file is not valid JSON Lines, or is truncated (line {line}: {cause})") from None
        yield record


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(one, dict | list) for one in value))


def _column(values: list[Any]) -> Any:
    """Objects stay as JSON, since Arrow would give every row the keys of all rows. Mixed values become text."""
    is_nested = any(map(_is_nested, values))
    # Arrow would read true as 1 among fractions.
    if not is_nested and not {bool, float} <= set(map(type, values)):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values)
    texts = [
        value if value is None or (isinstance(value, str) and not is_nested) else json.dumps(value) for value in values
    ]
    column = pa.array([text and text.encode(errors="replace") for text in texts], pa.string())
    return column.cast(pa.json_()) if is_nested else column


def _by_arrow(block: str, types: Any) -> Any:
    """None if the block does not have these types."""
    if any(isinstance(field.type, pa.BaseExtensionType) for field in types):
        return None
    content = block.encode(errors="replace").strip()
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            pyarrow.json.ParseOptions(explicit_schema=types, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowException as error:
        if "specified twice" in str(error):
            raise
        return None


def open_json_lines(path: Path) -> Typed:
    """Its columns are the keys in its first block."""
    samples: dict[str, list[Any]] = {}
    with open_text(path) as text:
        for record in _records(*next(blocks(text, 1, has_quoted_lines=False))[::-1]):
            for name, value in record.items():
                if len(sample := samples.setdefault(name, [])) < _TYPED_FROM and value is not None:
                    sample.append(value)
    refuse_many_columns(len(samples))

    def read(names: list[str]) -> Iterator[Any]:
        types = pa.schema({name: _column(samples[name]).type for name in names})
        with open_text(path) as text:
            for first_line, block in blocks(text, 1, has_quoted_lines=False):
                if (table := _by_arrow(block, types)) is None:
                    rows = [[record.get(name) for name in names] for record in _records(block, first_line)]
                    table = pa.table({name: _column([row[at] for row in rows]) for at, name in enumerate(names)})
                yield table

    return Typed("JSON Lines", [name for name in samples if name.isprintable()], read, may_quote_numbers=True)
