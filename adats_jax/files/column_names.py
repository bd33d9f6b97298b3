"""Finding columns or arrays by a name, a prefix, a pattern or a list."""

import fnmatch
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from adats_jax.errors import InputError
from adats_jax.names import is_whole, listing, plain

_plain = functools.lru_cache(2**13)(plain)  # A header is searched once for each group of names.


class Match(NamedTuple):
    place: int
    suffix: str  # What follows the prefix: 3 in logit_3, cat in prob_cat, and nothing in logits.


def natural_order(text: str) -> list[tuple[int, str]]:
    if is_whole(text):
        return [(int(text), "")]
    return [
        (int(part), "") if part.isdecimal() else (-1, part) for part in re.findall(r"\d{1,100}|\D+", text.casefold())
    ]


def named(header: Sequence[str], *names: str) -> list[int]:
    """The places of these names: as they are spelt, or else in any letter case and with any punctuation."""
    if len(names) == 1 and header.count(names[0]) == 1:
        return [header.index(names[0])]
    wanted = set(map(plain, names))
    return [place for place, name in enumerate(header) if _plain(name) in wanted]


def only(header: Sequence[str], places: Sequence[int], what: str, flag: str | None = None) -> list[int]:
    if len(places) > 1:
        both = " and ".join(header[place] for place in places)
        raise InputError(f"{both} could each be the {what}" + (f"; choose with {flag}" if flag else ""))
    return list(places)


@functools.cache
def _pattern(prefixes: tuple[str, ...]) -> re.Pattern[str]:
    """It fits names like logits, logit_3, Logit 3, logit3, logits[3], prob_-1, prob_cat and .pred_cat."""
    stems = "|".join(r"[\W_]*".join(map(re.escape, plain(prefix).split("_"))) for prefix in prefixes)
    suffixes = r"[\s_.:\[(]+([+-]\d+)[\])]?|[\W_]*(\d+)[\])]?| ?\((.+)\)|\[(.+)\]|[\s_.:-](.+)|[\W_]*"
    return re.compile(rf"\.?(?:{stems})(?:{suffixes})", re.I | re.S)


def prefixed(header: Sequence[str], *prefixes: str) -> list[Match]:
    matches = enumerate(map(_pattern(prefixes).fullmatch, header))
    return [Match(place, next(filter(None, match.groups()), "").strip()) for place, match in matches if match]


def like(header: Sequence[str], pattern: str) -> list[Match]:
    before, *_, after = map(len, pattern.split("*"))
    fits = re.compile(fnmatch.translate(pattern), re.I).match
    return [Match(place, name[before : len(name) - after]) for place, name in enumerate(header) if fits(name)]


def _listed(header: Sequence[str], names: Sequence[str]) -> list[Match]:
    exact = {name: [place] for place, name in enumerate(header)} if len(set(header)) == len(header) else {}
    found = [exact.get(name) or only(header, named(header, name), name) for name in map(str, names)]
    if not all(found):
        return []
    are_numbered = all(re.search(r"\d$", header[place]) and not is_whole(header[place]) for (place,) in found)
    return [Match(place, str(index) if are_numbered else header[place]) for index, (place,) in enumerate(found)]


def in_order(header: Sequence[str], found: Sequence[Match], role: str) -> list[Match]:
    """Numbered columns, and all features, in numeric order."""
    found = [Match(place, str(int(suffix)) if is_whole(suffix) else suffix) for place, suffix in found]
    keys = {match: tuple(natural_order(match.suffix)) for match in found}
    if len(set(keys.values())) < len(found) or (() in keys.values() and len(found) > 1):
        described = listing([header[match.place] for match in found])
        raise InputError(f"the {role} columns ({described}) repeat or overlap; choose with --{role}")
    are_numbered = all(is_whole(match.suffix) for match in found)
    return sorted(found, key=keys.__getitem__) if role == "features" or are_numbered else found


def flagged(header: Sequence[str], given: str | tuple[str, ...], role: str) -> list[Match]:
    """What a flag names: a column, a list of them in class order, a pattern with *, or a prefix."""
    if isinstance(given, tuple):
        return _listed(header, given)
    if header.count(given) == 1:
        return [Match(header.index(given), "")]
    if "," in given:
        return _listed(header, [name.strip() for name in given.split(",")])
    found = like(header, given) if "*" in given else prefixed(header, given)
    return in_order(header, [match for match in found if not match.suffix] or found, role)  # risk is not risk_band.
