"""Which array, or which columns, of a file hold the logits, probabilities, labels and features."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Sequence
from typing import Any

from adats_jax.errors import InputError
from adats_jax.inputs.names import is_whole, listing, plain, repeated
from adats_jax.inputs.schema import REMEMBERED_ROLES, SCORE_ROLES, SourceNames

KNOWN = {
    "logits": ("logits", "logit"),
    "probabilities": (
        "probabilities",
        "probability",
        "probas",
        "proba",
        "probs",
        "prob",
        "y_proba",
        "y_prob",
        "softmax",
    ),
    "features": ("features", "feature", "feats", "feat", "embeddings", "embedding", "emb"),
    "labels": (
        "labels",
        "label",
        "y",
        "targets",
        "target",
        "y_true",
        "true_label",
        "true_labels",
        "label_ids",
        "class",
    ),
    # A column that happens to be called weight must not change a result, so these six are read only when named.
    "groups": (),
    "sample_weight": (),
    "by": (),
    "ids": (),
    "periods": (),
    "propensity": (),
    "class_names": ("class_names", "classes"),
    "predicted": ("pred_label", "predicted_label", "prediction", "pred", "y_pred"),
    "confidence": ("confidence", "conf"),
}
# These are looked for only if no name above is found, so that a table with both kinds is not ambiguous.
_LESS_USUAL = {
    "probabilities": tuple(
        f"{start}_{end}"
        for start in ("y_pred", "pred", "predict", "predicted")
        for end in ("probabilities", "probability", "probas", "proba", "probs", "prob")
    )
}
_NUMBERED_ONLY = {"probabilities": ("p",), "features": ("f",)}


@dataclasses.dataclass(frozen=True)
class Names:
    """The user's own names, from flags. For columns: a prefix, a pattern with *, or a list with commas."""

    logits: str | None = None
    probabilities: str | None = None
    labels: str | None = None
    features: str | tuple[str, ...] | None = None
    groups: str | None = None
    sample_weight: str | None = None
    missing_label: str | None = None  # The label of an empty cell; without it, that is an error.
    ids: str | None = None
    periods: str | None = None
    propensity: str | None = None
    by: str | None = None
    remembered: SourceNames = ()  # Those that a calibrator was fitted with.

    @property
    def to_remember(self) -> SourceNames:
        return tuple((role, name) for role in REMEMBERED_ROLES if (name := self.given(role)))

    def recalling(self, available: Sequence[str]) -> "Names":
        """With each remembered name that is among these columns or arrays, unless a flag has replaced it."""
        recalled: dict[str, Any] = {}
        for role, name in self.remembered:
            is_given = any(map(self.given, interchangeable(role)))
            if not is_given and find_columns(available, role, Names(**{role: name}))[0]:  # type: ignore[arg-type]
                recalled[role] = name
        return dataclasses.replace(self, **recalled)

    def given(self, role: str) -> Any:
        return getattr(self, role, None)

    @property
    def score_roles(self) -> tuple[str, ...]:
        """Logits are preferred, because probabilities have lost digits."""
        return ("logits",) if self.logits else ("probabilities",) if self.probabilities else SCORE_ROLES


def interchangeable(role: str) -> tuple[str, ...]:
    """The role, and any that may take its place."""
    return SCORE_ROLES if role in SCORE_ROLES else (role,)


def is_less_usual(name: str) -> bool:
    return plain(name) in _LESS_USUAL["probabilities"]


def find_one(available: Sequence[str], role: str, names: Names) -> int | None:
    given = names.given(role)
    if given is not None and available.count(given) == 1:
        return available.index(given)
    wanted = KNOWN[role] if given is None else (plain(str(given)),)
    found = [index for index, name in enumerate(available) if plain(name) in wanted]
    if not found and given is None and role in _LESS_USUAL:
        found = [index for index, name in enumerate(available) if plain(name) in _LESS_USUAL[role]]
    if len(found) > 1:
        both = " and ".join(available[index] for index in found)
        raise InputError(
            f"{both} could each be the {role}" + (f"; choose with --{role}" if hasattr(names, role) else "")
        )
    return found[0] if found else None


@functools.cache
def _pattern(prefix: str) -> re.Pattern[str]:
    stem = r"[\W_]*".join(map(re.escape, plain(prefix).split("_")))
    return re.compile(
        rf"{stem}(?:[\s_.:\[(]+([+-]\d+)[\])]?|[\W_]*(\d+)[\])]?|\((.+)\)|\[(.+)\]|[\s_.:-](.+)|[\W_]*)", re.I | re.S
    )


def _suffix(name: str, prefix: str) -> str | None:
    """What follows the prefix in names like logit_3, Logit 3, logit3, logits[3], prob_-1 and prob_cat."""
    match = _pattern(prefix).fullmatch(name)
    return None if match is None else next((group.strip() for group in match.groups() if group), "")


def natural_order(text: str) -> list[tuple[int, str]]:
    if is_whole(text):
        return [(int(text), "")]
    return [
        (int(part), "") if part.isdecimal() else (-1, part) for part in re.findall(r"\d{1,100}|\D+", text.casefold())
    ]


def _with_prefix(
    header: Sequence[str], prefixes: Sequence[str], if_numbered: Sequence[str] = ()
) -> list[tuple[int, str]]:
    found, initials = [], {plain(prefix)[:1] for prefix in (*prefixes, *if_numbered)}
    for index, name in enumerate(header):
        if name[:1].casefold()[:1] in initials or "" in initials:  # A quick look first, for tables that are very wide.
            suffixes = [_suffix(name, prefix) for prefix in prefixes]
            suffixes += [suffix for prefix in if_numbered if (suffix := _suffix(name, prefix)) and suffix.isdecimal()]
            found += [(index, suffix) for suffix in suffixes if suffix is not None][:1]
    return found


def _match(header: Sequence[str], role: str, given: str | None) -> list[tuple[int, str]]:
    if given is not None and "*" in given:
        before, after = len(given.split("*")[0]), len(given.split("*")[-1])
        matches = (index for index, name in enumerate(header) if fnmatch.fnmatchcase(name.casefold(), given.casefold()))
        return [(index, header[index][before : len(header[index]) - after]) for index in matches]
    if given is not None:
        found = _with_prefix(header, [given])
        return [(index, suffix) for index, suffix in found if not suffix] or found  # risk is not also risk_band.
    return _with_prefix(header, KNOWN[role], _NUMBERED_ONLY.get(role, ())) or _with_prefix(
        header, _LESS_USUAL.get(role, ())
    )


def find_columns(header: Sequence[str], role: str, names: Names) -> tuple[list[int], tuple[str, ...]]:
    """The columns of a role, and what follows the prefix in each name. Numbered columns are put in numeric order."""
    given = names.given(role)
    if isinstance(given, tuple) or "," in (given or ""):
        wanted = given if isinstance(given, tuple) else map(str.strip, given.split(","))
        exact = {} if repeated(header) else {name: index for index, name in enumerate(header)}
        listed = [
            exact[name] if name in exact else find_one(header, "labels", Names(labels=str(name))) for name in wanted
        ]
        columns = [index for index in listed if index is not None]
        if len(columns) < len(listed):
            return [], ()
        chosen = tuple(header[index] for index in columns)
        is_numbered = all(re.search(r"\d$", name) and not is_whole(name) for name in chosen)
        return columns, tuple(map(str, range(len(columns)))) if is_numbered else chosen
    found = [(index, str(int(suffix)) if is_whole(suffix) else suffix) for index, suffix in _match(header, role, given)]
    suffixes = [suffix for _, suffix in found]
    if len({tuple(natural_order(suffix)) for suffix in suffixes}) < len(found) or ("" in suffixes and len(found) > 1):
        described = listing([header[index] for index, _ in found])
        raise InputError(f"the {role} columns ({described}) repeat or overlap; choose with --{role}")
    if role == "features" or all(map(is_whole, suffixes)):
        found.sort(key=lambda pair: natural_order(pair[1]))
    return [index for index, _ in found], tuple(suffix for _, suffix in found)
