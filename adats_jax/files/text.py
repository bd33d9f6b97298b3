"""Lines of a text file, in whichever encoding it was saved."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adats_jax.errors import InputError

MAX_TEXT_BYTES = 2**36
MAX_LINE_CHARACTERS = 2**24


def _as_windows_text(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("adats-cp1252", _as_windows_text)


def _encoding(start: bytes, path: Path) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for zeros, encoding in ((start[1::2], "utf-16-le"), (start[::2], "utf-16-be")):
        if len(zeros) > 3 and zeros.count(0) == len(zeros) and start.count(0) == len(zeros):
            return encoding
    if b"\0" in start:
        raise InputError(f"{path} is not .npz, .safetensors, CSV or TSV; save the arrays with numpy.savez")
    return "utf-8-sig"


@contextlib.contextmanager
def text_lines(path: Path) -> Iterator[Iterator[str]]:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_TEXT_BYTES // 2**30} GiB for a text file")
    with path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw

        def lines(text: io.TextIOWrapper) -> Iterator[str]:
            while line := text.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(f"{path} has a line past the limit of {MAX_LINE_CHARACTERS:,} characters")
                yield line.replace("\ufeff", "").replace("\x1a", "")

        try:
            with io.TextIOWrapper(stream, _encoding(stream.peek(64)[:64], path), "adats-cp1252") as text:
                yield lines(text)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is truncated or damaged ({error})") from error
