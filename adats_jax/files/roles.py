"""Which array, or which columns, of a file hold the logits, probabilities, labels and features."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Sequence
from typing import Any

from adats_jax.errors import InputError
from adats_jax.inputs.names import is_whole, listing, plain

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

    def given(self, role: str) -> Any:
        return getattr(self, role, None)

    @property
    def score_roles(self) -> tuple[str, ...]:
        """Logits are preferred, because probabilities have lost digits."""
        return ("logits",) if self.logits else ("probabilities",) if self.probabilities else ("logits", "probabilities")


def find_one(available: Sequence[str], role: str, names: Names) -> int | None:
    given = names.given(role)
    if given is not None and available.count(given) == 1:
        return available.index(given)
    wanted = KNOWN[role] if given is None else (plain(str(given)),)
    found = [index for index, name in enumerate(available) if plain(name) in wanted]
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


def _natural(text: str) -> list[tuple[int, str]]:
    if is_whole(text):
        return [(int(text), "")]
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.findall(r"\d+|\D+", text.casefold())]


def _match(header: Sequence[str], role: str, given: str | None) -> list[tuple[int, str]]:
    if given is not None and "*" in given:
        before, after = len(given.split("*")[0]), len(given.split("*")[-1])
        matches = (index for index, name in enumerate(header) if fnmatch.fnmatchcase(name.casefold(), given.casefold()))
        return [(index, header[index][before : len(header[index]) - after]) for index in matches]
    found = []
    for index, name in enumerate(header):
        suffixes = [_suffix(name, prefix) for prefix in (KNOWN[role] if given is None else (given,))]
        short = (_suffix(name, prefix) for prefix in (_NUMBERED_ONLY.get(role, ()) if given is None else ()))
        suffixes += [suffix for suffix in short if suffix and suffix.isdecimal()]
        found += [(index, suffix) for suffix in suffixes if suffix is not None][:1]
    return found


def find_columns(header: Sequence[str], role: str, names: Names) -> tuple[list[int], tuple[str, ...]]:
    """The columns of a role, and what follows the prefix in each name. Numbered columns are put in numeric order."""
    given = names.given(role)
    if isinstance(given, tuple) or "," in (given or ""):
        wanted = given if isinstance(given, tuple) else map(str.strip, given.split(","))
        listed = [find_one(header, "labels", Names(labels=str(name))) for name in wanted]
        columns = [index for index in listed if index is not None]
        if len(columns) < len(listed):
            return [], ()
        chosen = tuple(header[index] for index in columns)
        is_numbered = all(re.search(r"\d$", name) and not is_whole(name) for name in chosen)
        return columns, tuple(map(str, range(len(columns)))) if is_numbered else chosen
    found = [(index, str(int(suffix)) if is_whole(suffix) else suffix) for index, suffix in _match(header, role, given)]
    suffixes = [suffix for _, suffix in found]
    if len({tuple(_natural(suffix)) for suffix in suffixes}) < len(found) or ("" in suffixes and len(found) > 1):
        described = listing([header[index] for index, _ in found])
        raise InputError(f"the {role} columns ({described}) repeat or overlap; choose with --{role}")
    if role == "features" or all(map(is_whole, suffixes)):
        found.sort(key=lambda pair: _natural(pair[1]))
    return [index for index, _ in found], tuple(suffix for _, suffix in found)
