"""Which array, or which columns, of a file hold the logits, probabilities, labels and features."""

import dataclasses
import fnmatch
import re
import unicodedata
from collections.abc import Sequence

from adats_jax.errors import InputError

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
    features: str | None = None

    def given(self, role: str) -> str | None:
        return getattr(self, role, None)

    @property
    def score_roles(self) -> tuple[str, ...]:
        """Logits are preferred, because probabilities have lost digits."""
        return ("logits",) if self.logits else ("probabilities",) if self.probabilities else ("logits", "probabilities")


def folded(name: str) -> str:
    """The same in any letter case, and whether an accent is its own character, as in macOS file names, or not."""
    return unicodedata.normalize("NFC", name.casefold())


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", folded(name)).strip("_")


def listing(names: Sequence[str]) -> str:
    shown = [name[:40] or "(unnamed)" for name in names[:30]]
    return ", ".join(shown) + (f" and {len(names) - 30:,} more" if len(names) > 30 else "") if names else "nothing"


def find_one(available: Sequence[str], role: str, names: Names) -> int | None:
    given = names.given(role)
    if given is not None and available.count(given) == 1:
        return available.index(given)
    wanted = KNOWN[role] if given is None else (plain(given),)
    found = [index for index, name in enumerate(available) if plain(name) in wanted]
    if len(found) > 1:
        both = " and ".join(available[index] for index in found)
        raise InputError(
            f"{both} could each be the {role}" + (f"; choose with --{role}" if hasattr(names, role) else "")
        )
    return found[0] if found else None


def _suffix(name: str, prefix: str) -> str | None:
    """What follows the prefix in names like logit_3, Logit 3, logit3, logits[3] and prob_cat."""
    stem = r"[\W_]*".join(map(re.escape, plain(prefix).split("_")))
    match = re.fullmatch(rf"{stem}(?:[\W_]*(\d+)[\])]?|\((.+)\)|\[(.+)\]|[\s_.:-](.+)|[\W_]*)", name, re.I | re.S)
    return None if match is None else next((group.strip() for group in match.groups() if group), "")


def _natural(text: str) -> list[tuple[int, str]]:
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


def _is_one_run(numbers: list[int], columns: int) -> bool:
    """Numbering may start at 0 or at 1."""
    return numbers in (list(range(columns)), list(range(1, columns + 1)))


def find_columns(header: Sequence[str], role: str, names: Names) -> tuple[list[int], tuple[str, ...] | None]:
    """The columns of a role in class order, and the class names if the header gives them."""
    given = names.given(role)
    if given is not None and "," in given:
        listed = [find_one(header, "labels", Names(labels=name.strip())) for name in given.split(",")]
        columns = [index for index in listed if index is not None]
        if len(columns) < len(listed):
            return [], None
        numbered = all(re.search(r"\d$", header[index]) for index in columns)
        return columns, None if numbered else tuple(header[index] for index in columns)
    found = _match(header, role, given)
    suffixes = [suffix for _, suffix in found]
    described = f"the {role} columns ({listing([header[index] for index, _ in found])})"
    if len({tuple(_natural(suffix)) for suffix in suffixes}) < len(found) or ("" in suffixes and len(found) > 1):
        raise InputError(f"{described} repeat or overlap; choose with --{role}")
    numbers = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    if role != "features" and numbers and not _is_one_run(numbers, len(found)):
        raise InputError(f"{described} are not numbered in one run from 0; list them in class order with --{role}")
    if role == "features" or numbers:  # A fixed order, so that files may arrange their columns as they like.
        return [index for index, _ in sorted(found, key=lambda pair: _natural(pair[1]))], None
    return [index for index, _ in found], tuple(suffixes) if len(found) > 1 else None
