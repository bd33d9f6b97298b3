"""A text file, gzipped or not, as blocks of whole lines."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from adats_jax.errors import InputError

MAX_TEXT_BYTES = 2**36  # Four characters for each byte of numbers that can be loaded.
MAX_LINE_CHARACTERS = 2**24  # 16 characters for each column of the widest array.
_MAX_EXPANSION = 200  # Tables of numbers shrink 2 to 50 times, and one line over and over up to 1,000 times.
_FREE_BYTES = 2**22  # A small file may expand by any factor.
_SAMPLE_BYTES = 2**14
# Left to choose among all encodings, a detector takes a short Western file for Korean.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    with path.open("rb") as raw:
        try:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"the file is truncated or damaged ({error})") from error
        except UnicodeError as error:
            raise InputError(
                f"the file is not all UTF-8, UTF-16 or Windows-1252; save it as UTF-8 ({error})"
            ) from error


def _telling_sample(path: Path) -> bytes:
    """The first part that is not plain ASCII, if any. The same quick pass enforces the limits of size."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"the file is past the limit of {MAX_TEXT_BYTES // 2**30} GiB for text")
    sample = b""
    with _unpacked(path) as stream:
        packed = getattr(stream, "fileobj", stream)
        while part := stream.read(_SAMPLE_BYTES):
            if not sample and (not part.isascii() or b"\0" in part):
                sample = part + stream.read(_SAMPLE_BYTES)  # The first may end within its only accent.
            if stream.tell() > min(MAX_TEXT_BYTES, _FREE_BYTES + _MAX_EXPANSION * packed.tell()):
                raise InputError(
                    f"the file unpacks past the limit of {_MAX_EXPANSION} times its size, or of "
                    f"{MAX_TEXT_BYTES // 2**30} GiB; if that is meant, unpack it first"
                )
    return sample


def _read_line(text: TextIO) -> str:
    line = text.readline(MAX_LINE_CHARACTERS)
    if len(line) == MAX_LINE_CHARACTERS:
        raise InputError(f"the file has a line past the limit of {MAX_LINE_CHARACTERS:,} characters")
    return line


class TextBlock(NamedTuple):
    first_line: int
    content: bytes  # As UTF-8, which is what Arrow parses.


class TextFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._encoding = "utf-8"
        if sample := _telling_sample(path):
            import chardet  # It takes 30 MB and a tenth of a second, which plain ASCII is spared.

            self._encoding = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"

    def start(self, characters: int) -> str:
        return next((block.content.decode() for block in self.blocks(characters)), "")

    def blocks(self, characters: int, first_line: int = 1, quote: str = "") -> Iterator[TextBlock]:
        """None ends between two of `quote`."""
        # Any other legacy encoding passes for Windows-1252, and must not stop a file from a column that is not used.
        errors = "strict" if self._encoding.lower().startswith("utf") else "backslashreplace"
        with _unpacked(self._path) as stream, io.TextIOWrapper(stream, self._encoding, errors) as text:
            for _ in range(first_line - 1):
                _read_line(text)
            while block := text.read(characters):
                block += _read_line(text)
                is_quoted = bool(quote) and quote in block and block.count(quote) % 2
                while is_quoted and len(block) < characters + MAX_LINE_CHARACTERS and (line := _read_line(text)):
                    block += line
                    is_quoted ^= line.count(quote) % 2
                # Files that were joined end to end have byte-order and end-of-file marks inside.
                content = block.replace("\ufeff", "").replace("\x1a", "").encode()
                del block
                yield TextBlock(first_line, content)
                # bytes.count takes a third as long as parsing.
                first_line += int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))
