"""The one step that gives columns or arrays their roles. A new tool's names of columns go into the tables here."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from adats_jax.errors import InputError
from adats_jax.files.column_names import Match, flagged, in_order, like, named, only, prefixed
from adats_jax.files.numbers import looks_numeric
from adats_jax.inputs.schema import COLUMN_ROLES, REMEMBERED_ROLES, SCORE_ROLES, Schema, SourceNames
from adats_jax.names import counting_order, positions

_PROBABILITY = ("probabilities", "probability", "probas", "proba", "probs", "prob")
_PREDICTED = ("y_pred", "pred", "predict", "predicted", "prediction")
# For each role, groups of names. A later group is tried only if no name of an earlier one is found.
_USUAL: dict[str, list[tuple[str, ...]]] = {
    "logits": [("logits", "logit")],
    "probabilities": [
        (*_PROBABILITY, "y_proba", "y_prob", "softmax"),
        tuple(f"{start}_{end}" for start in _PREDICTED for end in _PROBABILITY),
    ],
    "features": [("features", "feature", "feats", "feat", "embeddings", "embedding", "emb")],
    "labels": [
        ("labels", "label", "y", "targets", "target", "y_true", "true_label", "true_labels", "label_ids", "class"),
        ("true_class", "truth", "ground_truth", "actual"),
    ],
    "predicted": [
        tuple(f"{start}_{end}" for start in _PREDICTED for end in ("label", "class")),
        (*_PREDICTED, "predictions", "y_hat", "yhat"),
    ],
    "class_names": [("class_names", "classes")],
}
_IF_NUMBERED = {"probabilities": "p", "features": "f"}
_PROBABILITY_PATTERNS = (".pred_*", "prediction_score_*", "predicted_*_probs")  # tidymodels, PyCaret, BigQuery ML.
# These hold the scores only if their cells are records or dictionaries, as from a pipeline or a language model.
_NESTED = (
    "top_logprobs",
    "logprobs",
    "logprobs_result",
    "logprobsresult",
    "scores",
    "choices",
    "candidates",
    "content",
    "response",
)
CONFIDENCE = ("confidence", "conf", "prediction_score")
# Roles of one column. A column that happens to be called weight must not change a result, so most have no usual name.
_SINGLE = ("labels", "groups", "sample_weight", "counts", "by", "ids", "periods", "propensity")
Places = dict[str, list[Match]]


@dataclasses.dataclass(frozen=True)
class Names:
    """The user's own names, from flags. For columns: a prefix, a pattern with *, or a list with commas."""

    logits: str | None = None
    probabilities: str | None = None
    labels: str | None = None
    features: str | tuple[str, ...] | None = None
    groups: str | None = None
    sample_weight: str | None = None
    counts: str | None = None
    missing_label: str | None = None  # The label of an empty cell; without it, that is an error.
    ids: str | None = None
    periods: str | None = None
    propensity: str | None = None
    by: str | None = None
    predicted: str | None = None
    probability_of: str | None = None  # The class of a lone column of scores.
    label_names: tuple[str, ...] | None = None  # The classes that the labels 0, 1, ... stand for.
    remembered: SourceNames = ()  # Those that a calibrator was fitted with.

    def given(self, role: str) -> Any:
        return getattr(self, role, None)

    @property
    def to_remember(self) -> SourceNames:
        return tuple((role, name) for role in REMEMBERED_ROLES if (name := self.given(role)))

    @property
    def unflagged(self) -> SourceNames:
        """The remembered names that no flag has replaced."""
        flags = {role for role in REMEMBERED_ROLES if self.given(role)}
        replaced = flags | set(SCORE_ROLES) if flags & set(SCORE_ROLES) else flags
        return tuple((role, name) for role, name in self.remembered if role not in replaced)

    def recalling(self, header: Sequence[str]) -> "Names":
        """With each remembered name that is among these columns or arrays, as if a flag gave it."""
        columns = ((role, name) for role, name in self.unflagged if role in COLUMN_ROLES)
        recalled: Any = {role: name for role, name in columns if flagged(header, name, role)}
        return dataclasses.replace(self, **recalled)

    @property
    def score_roles(self) -> tuple[str, ...]:
        """Logits are preferred, because probabilities have lost digits."""
        return ("logits",) if self.logits else ("probabilities",) if self.probabilities else SCORE_ROLES


def _first(groups: Any) -> Any:
    return next(filter(None, groups), [])


def _whole_names(header: Sequence[str], role: str, names: Names) -> list[Match]:
    groups = _USUAL.get(role, []) if names.given(role) is None else [(str(names.given(role)),)]
    return [Match(place, "") for place in _first(named(header, *group) for group in groups)]


def find_one(header: Sequence[str], role: str, names: Names) -> list[Match]:
    """A role's column or array, if there is one."""
    found = _whole_names(header, role, names)
    only(header, [match.place for match in found], role, f"--{role}" if hasattr(names, role) else None)
    return found


def _find_many(header: Sequence[str], role: str, names: Names) -> list[Match]:
    """A role's columns, by their prefix."""
    if names.given(role) is not None:
        return flagged(header, names.given(role), role)
    groups = [prefixed(header, *group) for group in _USUAL[role]]
    if role in _IF_NUMBERED:
        groups[0] += [match for match in prefixed(header, _IF_NUMBERED[role]) if match.suffix.isdecimal()]
    if role == "probabilities":
        of_tools = _first(like(header, pattern) for pattern in _PROBABILITY_PATTERNS)
        # Those tools keep every input column, and one may be called prob_rain.
        own = [match.place for match in of_tools] or named(header, "prediction_score")
        only(header, [match.place for match in _first(groups)[:1]] + own[:1], "probabilities", "--probabilities")
        groups.append(of_tools)
    return in_order(header, _first(groups), role)


def _find_scores(header: Sequence[str], names: Names, find: Any, is_nested: Callable[[int], bool]) -> Places:
    # tidymodels' .pred_class has the prefix of its probabilities.
    others = ["" if re.fullmatch(r"\.pred_class", name, re.I) else name for name in header]
    for role in names.score_roles:
        if found := find(others, role, names):
            return {role: found}
    if len(names.score_roles) == 1:
        return {}
    nested = _first([place] for name in _NESTED for place in named(header, name) if is_nested(place))
    return {
        "probabilities": [Match(place, "") for place in nested or only(header, named(header, *CONFIDENCE), "scores")]
    }


def _find_features(header: Sequence[str], names: Names, schema: Schema | None) -> list[Match]:
    """Without a flag, a calibrator's own columns are looked for as well as those with a usual prefix."""
    usual = _find_many(header, "features", names)
    if names.features is not None or schema is None or schema.feature_names is None:
        return usual
    known = dict.fromkeys(name if name in header else name.split("[")[0] for name in schema.feature_names)
    with_names = [place for place, name in enumerate(header) if name]
    if (order := positions([header[place] for place in with_names], list(known))) is not None:
        return [Match(with_names[index], "") for index in order]
    own = {place for place in with_names if header[place] in known}  # The check of the rows names those that lack.
    return [Match(place, "") for place in sorted(own | {match.place for match in usual})] if own else usual


def _without(header: Sequence[str], taken: Sequence[Match]) -> list[str]:
    places = {match.place for match in taken}
    return ["" if place in places else name for place, name in enumerate(header)]


def has_predictions(header: Sequence[str], names: Names) -> bool:
    return bool(_whole_names(header, "predicted", names))


def _with_predicted(header: Sequence[str], places: Places, names: Names) -> Places:
    """The predicted class matters only beside a lone column of scores."""
    scores = _first(map(places.get, SCORE_ROLES))
    if len(scores) == 1 or names.predicted:
        places["predicted"] = _whole_names(_without(header, [*scores, *places.get("labels", ())]), "predicted", names)
    return {role: found for role, found in places.items() if found}


def array_roles(header: Sequence[str], names: Names) -> Places:
    places = _find_scores(header, names, find_one, lambda _: False)
    places |= {role: find_one(header, role, names) for role in (*_SINGLE, "features", "class_names")}
    return _with_predicted(header, places, names)


def find_scores(header: Sequence[str], names: Names, is_nested: Callable[[int], bool]) -> Places:
    return _find_scores(header, names, _find_many, is_nested)


def table_roles(header: Sequence[str], scores: Places, names: Names, schema: Schema | None, multilabel: bool) -> Places:
    """All the roles, given the `find_scores`. A column that a flag names is never taken for another usual role."""
    rest = _without(header, [match for found in scores.values() for match in found])
    free = _without(rest, _whole_names(header, "predicted", names) if names.predicted else ())
    places = dict(scores)
    for role in _SINGLE:
        find = _find_many if multilabel and role == "labels" else find_one
        places[role] = find(free if role == "labels" else header, role, names)
    places["features"] = _find_features(header, names, schema)
    if both := {match.place for match in places["features"]} & {match.place for match in places["labels"]}:
        raise InputError(f"the column {header[min(both)]} is the label, so it cannot also be a feature")
    return _with_predicted(header, places, names)


def count_roles(names: Names, cells: list[str]) -> int:
    """How much a row of a CSV file looks like its header."""
    cells = [cell.lstrip("# ") for cell in cells]  # numpy.savetxt writes a #.
    names = names.recalling(list(dict.fromkeys(cells)))
    try:
        scores = find_scores(cells, names, lambda _: True)
        found = [cells[match.place] for match in _first(scores.values())]
        is_pattern = "*" in (names.logits or names.probabilities or "")
        if is_pattern and any(map(looks_numeric, found)) and (counting_order(found) is None or "." in found[0]):
            return 0  # A pattern fits a row of numbers too.
        return bool(found) + sum(bool(find_one(cells, role, names)) for role in ("labels", "ids"))
    except InputError:  # Names that clash are a header's too, and are refused once it is chosen.
        return 1
