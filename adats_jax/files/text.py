"""A text file, gzipped or not, as blocks of whole lines."""

import codecs
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from adats_jax.errors import InputError

MAX_TEXT_BYTES = 2**36  # Four characters for each byte of numbers that can be loaded.
MAX_LINE_CHARACTERS = 2**24  # 16 characters for each column of the widest array.
# Tables of numbers shrink 2 to 50 times, and one line over and over up to 1,000 times. Small files may do either.
_MAX_EXPANSION, _FREE_BYTES = 200, 2**22
_BLOCK_CHARACTERS = 2**23  # Large enough that Arrow's work outweighs Python's for each block.


def _as_windows_text(error: Any) -> tuple[str, int]:
    """Excel saves CSV as Windows-1252. A detector would not do: the first accent may come long after any sample."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("adats-cp1252", _as_windows_text)


def refuse_if_it_expands(path: Path) -> None:
    """Unpacking is far quicker than parsing, so a pass of its own finds a small file that would take hours."""
    with open_text(path) as text:
        stream, size = text.buffer, 0
        while isinstance(stream, gzip.GzipFile) and (more := len(stream.read(2**20))):
            size += more
            if size > min(MAX_TEXT_BYTES, _FREE_BYTES + _MAX_EXPANSION * stream.fileobj.tell()):  # type: ignore[union-attr]
                raise InputError(
                    f"the file unpacks past the limit of {_MAX_EXPANSION} times its size, or of "
                    f"{MAX_TEXT_BYTES // 2**30} GiB; if that is meant, unpack it first"
                )


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"the file is past the limit of {MAX_TEXT_BYTES // 2**30} GiB for text")
    with path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "adats-cp1252") as text:
                yield text
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise InputError(f"the file is truncated or damaged ({error})") from error


def _without_marks(text: str) -> str:
    """Files that were joined end to end have byte-order and end-of-file marks inside."""
    return text.replace("\ufeff", "").replace("\x1a", "") if "\ufeff" in text or "\x1a" in text else text


def read_line(text: TextIO) -> str:
    line = text.readline(MAX_LINE_CHARACTERS)
    if len(line) == MAX_LINE_CHARACTERS:
        raise InputError(f"the file has a line past the limit of {MAX_LINE_CHARACTERS:,} characters")
    return _without_marks(line)


def blocks(text: TextIO, first_line: int, has_quoted_lines: bool) -> Iterator[tuple[int, str]]:
    """Each block, after the number of its first line. A block does not end inside a quoted cell."""
    while start := text.read(_BLOCK_CHARACTERS):
        parts = [_without_marks(start), read_line(text)]
        quotes, extra = sum(part.count('"') for part in parts if '"' in part) if has_quoted_lines else 0, 0
        while quotes % 2 and extra < MAX_LINE_CHARACTERS and (line := read_line(text)):
            parts.append(line)
            quotes, extra = quotes + line.count('"'), extra + len(line)
        block = "".join(parts)
        yield first_line, block
        # str.count takes a third as long as parsing.
        first_line += int(np.count_nonzero(np.frombuffer(block.encode(errors="replace"), np.uint8) == ord("\n")))
