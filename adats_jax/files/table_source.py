"""A table, as a source of classifier outputs: which columns play which role."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files import stored
from adats_jax.files.roles import Names, find_columns, find_one, interchangeable, is_less_usual
from adats_jax.files.source import TRACKING_ROLES, Arrays, OutputsFile, kept_columns
from adats_jax.inputs.columns import Columns, join_columns
from adats_jax.inputs.names import listing, positions
from adats_jax.inputs.schema import Schema
from adats_jax.inputs.segments import MISSING_SEGMENT
from adats_jax.limits import IGNORE_LABEL
from adats_jax.runtime.progress import with_progress

_TEXT_ROLES = ("groups", "ids", "periods", "by")


def _feature_columns(header: Sequence[str], names: Names, schema: Schema | None) -> list[int]:
    """Without a flag, a calibrator's own columns are looked for as well as those with a usual prefix."""
    usual = find_columns(header, "features", names)[0]
    if names.features is not None or schema is None or schema.feature_names is None:
        return usual
    known = dict.fromkeys(name if name in header else name.split("[")[0] for name in schema.feature_names)
    named = [index for index, name in enumerate(header) if name]
    places = positions([header[index] for index in named], list(known))
    own = [index for index in named if header[index] in known] if places is None else [named[at] for at in places]
    return sorted({*own, *usual}) if places is None and own else own or usual


def _is_confidence(table: Any, column: int, names: Names) -> bool:
    """Whether a lone column of probabilities is that of each row's predicted class, and not that of class 1."""
    from adats_jax.files.cells import Habits

    with contextlib.suppress(InputError, StopIteration):
        if (predicted := find_one(table.header, "predicted", names)) is None:
            return False
        if is_less_usual(table.header[column]) and find_one(table.header, "confidence", names) is not None:
            return True
        first = next(table.pieces([column, predicted], (), Habits(), False))
        values, classes = first.numbers([column]), first.labels(predicted)
        if values.shape[1] > 1 or classes.ndim > 1:
            return False
        # A threshold on the probability of class 1 would put the predicted classes in at most two runs.
        in_order = classes[np.argsort(values[:, 0], kind="stable")]
        is_mixed = np.count_nonzero(in_order[1:] != in_order[:-1]) > 1
        return bool(is_mixed and (values.min() >= 0.5 or 2 < len(np.unique(classes)) < len(classes) / 2))
    return False


def _stand_ins(header: Sequence[str], columns: dict[str, list[int]], names: Names) -> dict[str, str]:
    """A caution for each role whose remembered columns are missing, so that those with a usual name are read."""
    cautions = {}
    for remembered, name in names.remembered:
        roles = interchangeable(remembered)
        for role in roles if not any(map(names.given, roles)) else ():
            missing, found = [name] if isinstance(name, str) else name, [header[at] for at in columns.get(role, ())]
            if found and not set(found) <= set(missing):
                cautions[role] = (
                    f"lacks the calibrator's {listing(missing)}, so the {role} are read from {listing(found)}"
                )
    return cautions


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"the numbers take at least {size / 2**30:,.1f} GiB, past the limit of {limit // 2**30:,} GiB")


def from_table(
    name: str, table: Any, names: Names, schema: Schema | None, multilabel: bool, class_names: tuple[str, ...] | None
) -> OutputsFile:
    from adats_jax.files.cells import Habits
    from adats_jax.files.named_scores import find_named_scores, settle_classes

    stored.refuse_many_columns(len(table.header))
    header, suffixes, names = list(table.header), dict[str, tuple[str, ...]](), names.recalling(table.header)
    columns: dict[str, list[int]] = {}
    if (named := find_named_scores(table, names)) is not None:
        columns[named.role], suffixes["scores"] = named.columns, ("",)
        for index in named.columns:  # A pipeline's column `labels` holds the classes, and is no label.
            header[index] = f"({header[index]} of each class)"
    for role in names.score_roles if named is None else ():
        columns[role], suffixes["scores"] = find_columns(header, role, names)
        if columns[role]:
            break
    is_lone = named is None and suffixes["scores"] == ("",) and names.probabilities is None
    if is_lone and "probabilities" in columns and _is_confidence(table, columns["probabilities"][0], names):
        lone, confidence = columns.pop("probabilities"), find_one(header, "confidence", names)
        columns["confidence"], suffixes["scores"] = lone if confidence is None else [confidence], ()
    if multilabel:
        columns["labels"], suffixes["labels"] = find_columns(header, "labels", names)
    singles = (
        "labels",
        "groups",
        "sample_weight",
        "by",
        *TRACKING_ROLES,
        *(() if suffixes["scores"] else ("predicted", "confidence")),
    )
    for role in (role for role in singles if role not in columns):
        columns[role] = [] if (place := find_one(header, role, names)) is None else [place]
    columns["features"] = _feature_columns(header, names, schema)
    for place in set(columns["features"]) & set(columns["labels"]):
        raise InputError(f"the column {header[place]} is the label, so it cannot also be a feature")

    def convert(cells: Any, role: str) -> Any:
        if named is not None and role == named.role:
            return named.read(cells, classes or ())
        if role == "features":
            return cells.features(columns[role])
        if role == "by":
            return cells.names(columns[role][0], MISSING_SEGMENT)
        if role == "ids" and "binary" in str((column := cells.columns[columns[role][0]]).type):
            return np.array(column.to_pylist(), object)
        if role in _TEXT_ROLES:
            return cells.names(columns[role][0])
        if role == "labels" and named is not None and class_names is None and not multilabel:
            return named.checked_labels(cells.labels(columns[role][0]), str(names.missing_label))
        if role == "predicted" or (role == "labels" and not multilabel):
            return cells.labels(columns[role][0])
        if role == "propensity":
            return cells.optional_numbers(columns[role][0])
        return cells.numbers(columns[role])

    def chunks(
        roles: Collection[str], keep: Sequence[str], aligned: bool, limit: int = stored.MAX_STORED_BYTES
    ) -> Iterator[Arrays]:
        _check_size(table.declared_bytes([table.header[place] for role in roles for place in columns[role]]), limit)
        kept, habits = kept_columns(table.header, keep), Habits(missing_label=names.missing_label)
        if schema is not None and schema.feature_names is not None:
            habits.is_category |= zip(schema.feature_names, (one is not None for one in schema.categories), strict=True)
        used = dict.fromkeys([*(place for role in roles for place in columns[role]), *kept.values()])
        numeric = (role for role in roles if role not in ("labels", "predicted", *_TEXT_ROLES, named and named.role))
        numbers = {place for role in numeric for place in columns[role] if not habits.is_category.get(header[place])}
        numbers -= {*kept.values(), *(place for role in _TEXT_ROLES for place in columns[role])}
        for cells in table.pieces(list(used), numbers, habits, aligned):
            carried = {key: cells.columns[place] for key, place in kept.items()}
            yield {role: convert(cells, role) for role in roles} | {"kept": carried}

    def read(roles: Collection[str]) -> Arrays:
        pieces, size = [], 0
        for piece in with_progress(chunks(roles, (), False, stored.MAX_LOADED_BYTES), f"Reading {name}"):
            pieces.append(piece)
            size += sum(piece[role].nbytes for role in roles)
            _check_size(size, stored.MAX_LOADED_BYTES)
        if not pieces:
            raise InputError("there are no rows below the header")
        return {role: _join([piece[role] for piece in pieces], role) for role in roles}

    def distinct_labels() -> set[str]:
        found = np.unique(read(["labels"])["labels"]).tolist() if columns["labels"] and not multilabel else []
        return set(map(str, found)) - {str(names.missing_label), str(IGNORE_LABEL)}

    if class_names is None and schema is not None:  # A calibrator without names has the classes 0, 1, ...
        class_names = schema.class_names or tuple(map(str, range(schema.num_classes)))
    classes = None if named is None else settle_classes(named, class_names, distinct_labels)
    # One column with a bare name, such as logits, is a vector or a binary task's class 1.
    scores, labels = (
        None if suffixes.get(key, ("",)) in ((), ("",)) else suffixes[key] for key in ("scores", "labels")
    )
    roles = frozenset(role for role, places in columns.items() if places)
    holds, cautions = f"its columns are: {listing(table.header)}{table.hint}", _stand_ins(table.header, columns, names)
    return OutputsFile(name, roles, holds, chunks, read, classes, scores, labels, cautions=cautions)


def _join(pieces: list[Any], role: str) -> Any:
    if len({piece.shape[1:] for piece in pieces}) > 1:
        raise InputError(f"the vectors of the {role} differ in length")
    return join_columns(pieces) if isinstance(pieces[0], Columns) else np.concatenate(pieces)
