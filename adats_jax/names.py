"""Names of classes and columns: their spellings, and matching one list of them with another."""

import collections
import itertools
import re
import shlex
import unicodedata
from collections.abc import Sequence
from typing import Any

from adats_jax.errors import InputError

HEX_PREFIX = "\\x"  # As PostgreSQL writes bytes.
# What `str` makes of a missing value. "NA" and "null" are left out, since a class or a group may really be called so.
MISSING_AS_TEXT = frozenset(("", "None", "nan", "<NA>"))
MISSING_AS_KEY = MISSING_AS_TEXT | {"NaT"}  # For ids and segments, which may be dates.
# These keep a message to a few lines.
_SHOWN_NAMES = 30
_SHOWN_CHARACTERS = 40


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def bytes_as_id(raw: bytes) -> str:
    """Bytes as text if they are printable, and otherwise as hexadecimal, so that different ids stay different."""
    text = raw.decode(errors="surrogateescape")
    is_text = text.isprintable() and text == text.strip() and not text.startswith(HEX_PREFIX)
    return text if is_text else HEX_PREFIX + raw.hex()


def folded(name: str) -> str:
    """A key that ignores letter case, and whether an accent is a separate character, as in macOS file names."""
    return unicodedata.normalize("NFC", name.casefold())


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", folded(name)).strip("_")


def listing(names: Sequence[str]) -> str:
    shown = [name[:_SHOWN_CHARACTERS] or "(unnamed)" for name in names[:_SHOWN_NAMES]]
    more = len(names) - _SHOWN_NAMES
    if more > 0:
        return f"{', '.join(shown)} and {more:,} more"
    return ", ".join(shown) if names else "nothing"


def as_flag(flag: str, values: Sequence[str]) -> str:
    """A flag and its list of values, as they would be typed in a shell."""
    if not values:
        return flag
    separator = "=" if values[0].startswith("-") else " "  # Or the value would be taken for another flag.
    return f"{flag}{separator}{shlex.quote(','.join(values))}"


def is_whole(name: str) -> bool:
    """Python refuses to convert thousands of digits, so more than a hundred are text."""
    return re.fullmatch(r"[+-]?\d{1,100}", name) is not None


def repeated(names: Sequence[str]) -> str | None:
    """The first name that occurs twice."""
    return next((name for name, count in collections.Counter(names).items() if count > 1), None)


def _tidied(name: str) -> str:
    """A key that ignores what spreadsheets and people change in passing: case, spaces, and 1.0 or 01 for 1."""
    name = re.sub(r"^([+-]?\d+)\.0*$", r"\1", name.strip())
    return str(int(name)) if is_whole(name) else re.sub(r"[\s_]+", "_", folded(name))


def without_prefix(names: Sequence[str]) -> tuple[str, ...]:
    """prob_cat and prob_dog become cat and dog; p0 and p1 become 0 and 1."""
    agreeing = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    prefix = "".join(letters[0] for letters in agreeing)
    before_number = re.sub(r"(?<![^\W_])-$", "", prefix.rstrip("0123456789"))
    if all(is_whole(name[len(before_number) :]) for name in names):
        return tuple(str(int(name[len(before_number) :])) for name in names)
    cut = max(prefix.rfind(separator) for separator in "_ .:") + 1
    return tuple(name[cut:] for name in names)


def positions(found: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where each wanted name is among the found ones, or None if one is missing or could be either of two."""
    for spelling in (str, _tidied):
        keys = list(map(spelling, found))
        wanted_keys = list(map(spelling, wanted))
        index = {key: position for position, key in enumerate(keys)}
        if len(index) == len(keys) and len(set(wanted_keys)) == len(wanted) and index.keys() >= set(wanted_keys):
            return [index[key] for key in wanted_keys]
    return None


def counting_order(names: Sequence[str]) -> list[int] | None:
    """The order of columns that are merely counted, as logit_0, logit_1, ... are. None for any other names."""
    numbers = without_prefix(names)
    if not all(map(is_whole, numbers)):
        return None
    first = min(map(int, numbers))
    return positions(numbers, [str(first + step) for step in range(len(names))])


def mismatch(what: str, found: Sequence[str], wanted: Sequence[str]) -> InputError:
    shared = set(map(_tidied, found)) & set(map(_tidied, wanted))
    missing = [name for name in wanted if _tidied(name) not in shared]
    extra = [name for name in found if _tidied(name) not in shared]
    parts = []
    if missing:
        parts.append(f"missing: {listing(missing)}")
    if extra:
        parts.append(f"not known: {listing(extra)}")
    detail = f" ({'; '.join(parts)})" if parts else ""
    return InputError(f"the {what} are {listing(found)}, but {listing(wanted)} were expected{detail}")
