"""Labelled rows are checked here, once, on the host. Everything after trusts them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.columns import Columns, feature_matrix, learn_categories
from adats_jax.inputs.labels import LabelKind, distinct_labels, read_labels, refuse_ambiguous_truth
from adats_jax.inputs.meaning.agreement import Reading, check_agreement
from adats_jax.inputs.meaning.classes import check_class_names, class_of_yes, class_order, named_by_frame, settle_names
from adats_jax.inputs.meaning.lone_score import refuse_unstated
from adats_jax.inputs.meaning.positive import choose_positive
from adats_jax.inputs.meaning.refutation import sample_by_class
from adats_jax.inputs.per_class import restoring_shares
from adats_jax.inputs.per_row import check_counts, check_segments, check_weights, group_codes, group_ids
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.rows import UncheckedRows, arrange, as_features, in_class_order, score_columns
from adats_jax.inputs.schema import Categories, Schema
from adats_jax.limits import IGNORE_LABEL
from adats_jax.names import as_flag, is_whole
from adats_jax.runtime.chunks import chunk_slices


class Labelled(NamedTuple):
    """Rows whose labels agree with their scores. The values of scores and features are checked as they are read.

    The arrays have an entry for each row that counts. The other rows are ignored, or have no weight.
    """

    rows: UncheckedRows
    schema: Schema
    labels: np.ndarray
    kept: np.ndarray | None = None  # The positions of the rows that count. None if every row counts once.
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None
    segments: np.ndarray | None = None
    segment_names: tuple[Any, ...] = ()
    label_kind: LabelKind = "names"

    def source(self, part: Any) -> Any:
        """The positions in the original input of some of the kept rows."""
        return part if self.kept is None else self.kept[part]

    def with_values(self, logits: np.ndarray, features: np.ndarray | None) -> ClassifierOutputs:
        return ClassifierOutputs(
            logits=logits,
            labels=self.labels,
            features=features,
            class_names=self.schema.class_names,
            groups=self.groups,
            weights=self.weights,
            segments=self.segments,
            segment_names=self.segment_names,
            positive=self.schema.positive_column,
            lacks_positive=self.schema.lacks_positive,
        )

    def read(self) -> ClassifierOutputs:
        """Check the values a chunk at a time, so that little memory is needed and sound float32 input is not copied."""
        rows = self.rows

        def gather(given: np.ndarray, read: Callable[[Any], Any]) -> np.ndarray:
            whole = None
            for part in chunk_slices(len(self.labels), given.shape[1]):
                chunk = read(self.source(part))
                if not np.may_share_memory(chunk, given):
                    if whole is None:
                        whole = np.empty((len(self.labels), *chunk.shape[1:]), np.float32)
                    whole[part] = chunk
            return given if whole is None else whole

        rows.refuse_probabilities_as_logits(self.source(slice(None)))
        logits = gather(rows.scores, rows.logits)
        features = None if rows.features is None else gather(rows.features, rows.checked_features)
        return self.with_values(logits, features)


def _learn_features(features: Any) -> tuple[Any, tuple[str, ...] | None, tuple[Categories, ...]]:
    """The features as a matrix, and if they came in a table, its columns' names and categories."""
    features = as_features(features)
    if not isinstance(features, Columns):
        return features, None, ()
    categories = learn_categories(features)
    matrix = feature_matrix(features, Schema(0, feature_names=features.names, categories=categories))
    return matrix, features.names, categories


def _learn_classes(
    found: tuple[str, ...] | None, rows: UncheckedRows, labels: Any, class_names: Any, ignore_label: Any
) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
    """The names of the classes, and those of their columns of scores. `found` are the latter, in the order given."""
    class_names = check_class_names(class_names, rows.num_classes)
    if found is None or len(found) != rows.num_classes:
        return class_names, None
    if class_names is None:
        seen = distinct_labels(labels, len(rows), ignore_label)
        class_names = settle_names(named_by_frame(found, seen), seen)
    order = class_order(found, class_names, may_rename=True) or range(len(found))
    return class_names, tuple(found[index] for index in order)


def _with_labels(
    rows: UncheckedRows, schema: Schema, labels: Any, ignore_label: Any, class_shares: Any, per_row: dict[str, Any]
) -> Labelled:
    """`per_row` may have `groups`, `sample_weight`, `counts` and `by`."""
    if labels is None:
        raise InputError("labels are missing")
    if not len(rows):
        raise InputError(f"{rows.name} have no rows")
    given = {name: rows.aligned(values, name) for name, values in per_row.items() if values is not None}
    indices, kind = read_labels(rows.aligned(labels, "labels"), rows.leading, schema, ignore_label, rows.name)
    codes = group_codes(group_ids(given.get("groups"), rows.leading))
    weights = check_weights(given.get("sample_weight"), rows.leading)
    counts = check_counts(given.get("counts"), rows.leading, rows.num_classes + (rows.feature_width or 0))
    segments, segment_names = check_segments(given["by"], rows.leading) if "by" in given else (None, ())
    weights = restoring_shares(indices, weights, counts, class_shares, schema)

    is_kept = (indices >= 0).any(axis=1) if rows.multilabel else indices >= 0
    if weights is not None:
        is_kept &= weights > 0
    kept = None
    if counts is not None:
        kept = np.repeat(np.arange(len(rows)), counts * is_kept)
    elif not is_kept.all():
        kept = np.flatnonzero(is_kept)
    if kept is not None and not len(kept):
        message = f"every label is the ignored label, {ignore_label!r}, or is missing"
        if weights is not None or counts is not None:
            message += ", or has no weight"
        raise InputError(message)

    def kept_rows(array: Any) -> Any:
        return array if kept is None or array is None else array[kept]

    return Labelled(
        rows=rows,
        schema=schema,
        kept=kept,
        labels=kept_rows(indices),
        groups=kept_rows(codes),
        weights=kept_rows(weights),
        segments=kept_rows(segments),
        segment_names=segment_names,
        label_kind=kind,
    )


def _check_agreement(labelled: Labelled, ordered_by: Any) -> None:
    rows = labelled.rows
    schema = labelled.schema
    chosen = sample_by_class(labelled.labels, schema.num_classes)
    sample = ClassifierOutputs(
        logits=rows.logits(labelled.source(chosen)),
        labels=labelled.labels[chosen],
        groups=None if labelled.groups is None else labelled.groups[chosen],
        weights=None if labelled.weights is None else labelled.weights[chosen],
    )
    check_agreement(sample, Reading(schema, labelled.label_kind, rows.lone_class, ordered_by))


def _refuse_yes_first(schema: Schema, kind: LabelKind) -> None:
    """Beside columns such as prob_yes and prob_no, the label 1 may mean yes, or may count to the second."""
    names = schema.class_names
    if names is not None and kind == "indices" and not schema.multilabel and class_of_yes(names) == 0:
        raise InputError(
            f"the label 1 may mean {names[0]}, or may count to the second column, {names[1]}; give the classes in the "
            f"order that the labels count them, as class_names={[*names[::-1]]} "
            f"({as_flag('--class-names', names[::-1])}) or the other way round"
        )


def _remembering(schema: Schema, rows: UncheckedRows, found: tuple[str, ...] | None, scores: Any) -> Schema:
    """The schema with what later rows need: a lone score's class, and the columns for the command to look for."""
    remembered: dict[str, Any] = {}
    if found and not isinstance(scores, np.ndarray) and not any(map(is_whole, found)):
        remembered[rows.name] = schema.score_names or found[0]
    if rows.lone_class is not None:
        remembered["probability_of"] = schema.classes[rows.lone_class]
    return dataclasses.replace(schema, source_names=tuple(remembered.items()))


def check_labelled(
    logits: Any = None,
    labels: Any = None,
    features: Any = None,
    *,
    probabilities: Any = None,
    class_names: Any = None,
    ignore_label: Any = IGNORE_LABEL,
    multilabel: bool = False,
    class_axis: int | None = None,
    probability_of: Any = None,
    positive: Any = None,
    class_shares: Any = None,
    trust_labels: bool = False,
    **per_row: Any,
) -> Labelled:
    """Check labelled rows, and learn their schema. The arguments are those of `fit`."""
    features, feature_names, categories = _learn_features(features)
    rows = arrange(logits, probabilities, features, multilabel=multilabel, class_axis=class_axis)
    scores = probabilities if logits is None else logits
    found = None if rows.class_axis is not None else score_columns(scores)
    names, score_names = _learn_classes(found, rows, labels, class_names, ignore_label)
    schema = Schema(
        num_classes=rows.num_classes,
        feature_width=rows.feature_width,
        class_names=names,
        feature_names=feature_names,
        categories=categories,
        score_names=score_names,
        from_probabilities=rows.are_probabilities,
        multilabel=multilabel,
        class_axis=None if rows.class_axis is None else int(class_axis or 0),
    )
    rows = dataclasses.replace(in_class_order(rows, found, schema, probability_of), feature_names=feature_names)
    labelled = _with_labels(rows, schema, labels, ignore_label, class_shares, per_row)

    # Which class is positive may depend on the labels. So what depends on it is checked only now.
    schema = dataclasses.replace(schema, positive=choose_positive(positive, schema, labelled.labels, labelled.weights))
    refuse_ambiguous_truth(labelled.label_kind, schema)
    if class_names is None:
        _refuse_yes_first(schema, labelled.label_kind)
    if rows.lone_class is not None and rows.stated_class is None:
        refuse_unstated(schema)

    labelled = labelled._replace(schema=_remembering(schema, rows, found, scores))
    if not trust_labels:
        _check_agreement(labelled, "columns" if class_names is None else "argument")
    return labelled


def check_labelled_like(
    schema: Schema, rows: UncheckedRows, labels: Any, ignore_label: Any, trust_labels: bool, **per_row: Any
) -> Labelled:
    """Check the labels of rows that are already in the form of a fit's `schema`."""
    labelled = _with_labels(rows, schema, labels, ignore_label, None, per_row)
    if not trust_labels:
        _check_agreement(labelled, "calibrator")
    return labelled
