"""Labelled rows are checked here, once, on the host. Everything after trusts them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.anonymity import merge_rare_categories
from adats_jax.inputs.arrays import as_numbers
from adats_jax.inputs.classes import check_class_names, class_order, named_by_frame, settle_names
from adats_jax.inputs.columns import Columns, feature_matrix, is_frame, learn_categories
from adats_jax.inputs.labels import class_indices, distinct_labels, label_matrix
from adats_jax.inputs.names import is_whole
from adats_jax.inputs.per_class import restoring_shares
from adats_jax.inputs.per_row import check_segments, check_weights, group_codes, group_ids
from adats_jax.inputs.positive import choose_positive
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.inputs.rows import UncheckedRows, arrange, arrange_like, as_features, in_class_order, score_columns
from adats_jax.inputs.schema import Categories, Schema
from adats_jax.limits import IGNORE_LABEL
from adats_jax.runtime.chunks import chunk_slices


class Targets(NamedTuple):
    """Which rows count, with their labels, groups, weights and segments. The others are ignored or have no weight."""

    kept: np.ndarray | None  # None if every row counts.
    labels: np.ndarray
    groups: np.ndarray | None
    weights: np.ndarray | None
    segments: np.ndarray | None = None
    segment_names: tuple[Any, ...] = ()

    def source(self, part: slice) -> slice | np.ndarray:
        """The positions in the original input of a slice of the kept rows."""
        return part if self.kept is None else self.kept[part]


def as_outputs(logits: np.ndarray, features: np.ndarray | None, targets: Targets, schema: Schema) -> ClassifierOutputs:
    return ClassifierOutputs(
        logits=logits,
        labels=targets.labels,
        features=features,
        class_names=schema.class_names,
        groups=targets.groups,
        weights=targets.weights,
        segments=targets.segments,
        segment_names=targets.segment_names,
        positive=schema.positive_column,
    )


def with_positive(schema: Schema, positive: Any, targets: Targets) -> Schema:
    return dataclasses.replace(schema, positive=choose_positive(positive, schema, targets.labels, targets.weights))


def read_outputs(rows: UncheckedRows, targets: Targets, schema: Schema) -> ClassifierOutputs:
    """Check the values a chunk at a time, so that little memory is needed and sound float32 input is not copied."""

    def gather(given: np.ndarray, read: Callable[[Any], Any]) -> np.ndarray:
        whole = None
        for part in chunk_slices(len(targets.labels), given.shape[1]):
            chunk = read(targets.source(part))
            if not np.may_share_memory(chunk, given):
                if whole is None:
                    whole = np.empty((len(targets.labels), *chunk.shape[1:]), np.float32)
                whole[part] = chunk
        return given if whole is None else whole

    rows.refuse_probabilities_as_logits(targets.source(slice(None)))
    logits = gather(rows.scores, rows.logits)
    features = None if rows.features is None else gather(rows.features, rows.checked_features)
    return as_outputs(logits, features, targets, schema)


def learn_schema(
    logits: Any,
    probabilities: Any,
    features: Any,
    labels: Any,
    class_names: Any,
    ignore_label: Any,
    multilabel: bool,
    class_axis: int | None = None,
) -> tuple[UncheckedRows, Schema]:
    features = as_features(features)
    names = None
    categories = tuple[Categories, ...]()
    if isinstance(features, Columns):
        names = features.names
        categories = learn_categories(features)
        features = feature_matrix(features, Schema(0, feature_names=names, categories=categories))
    rows = arrange(logits, probabilities, features, multilabel=multilabel, class_axis=class_axis)
    class_names = check_class_names(class_names, rows.num_classes)
    scores = probabilities if logits is None else logits
    score_names = None
    found = None if rows.class_axis is not None else score_columns(scores)
    if found is not None and len(found) == rows.num_classes:
        if class_names is None:
            seen = distinct_labels(labels, len(rows), ignore_label)
            class_names = settle_names(named_by_frame(found, seen), seen)
        order = class_order(found, class_names, may_rename=True) or range(len(found))
        score_names = tuple(found[index] for index in order)
    schema = Schema(
        num_classes=rows.num_classes,
        feature_width=rows.feature_width,
        class_names=class_names,
        feature_names=names,
        categories=categories,
        score_names=score_names,
        from_probabilities=rows.are_probabilities,
        multilabel=multilabel,
        class_axis=None if rows.class_axis is None else int(class_axis or 0),
    )
    rows = dataclasses.replace(in_class_order(rows, found, schema), feature_names=names)
    if found and not isinstance(scores, np.ndarray) and not any(map(is_whole, found)) and not rows.is_of_class_zero:
        # So that the command finds a DataFrame's columns in later files.
        schema = dataclasses.replace(schema, source_names=((rows.name, score_names or found[0]),))
    return rows, schema


def check_targets(
    rows: UncheckedRows,
    schema: Schema,
    labels: Any,
    ignore_label: Any,
    groups: Any = None,
    sample_weight: Any = None,
    by: Any = None,
    class_shares: Any = None,
) -> Targets:
    if labels is None:
        raise InputError("labels are missing")
    if not len(rows):
        raise InputError(f"{rows.name} have no rows")
    labels = rows.aligned(labels, "labels")
    groups = rows.aligned(groups, "groups")
    sample_weight = rows.aligned(sample_weight, "sample_weight")
    by = rows.aligned(by, "by")
    if rows.multilabel:
        indices = label_matrix(labels, (*rows.leading, rows.num_classes), schema.class_names, ignore_label)
        is_kept = (indices >= 0).any(axis=1)
    else:
        indices = class_indices(labels, rows.leading, rows.num_classes, schema.class_names, ignore_label, rows.name)
        is_kept = indices >= 0
    codes = group_codes(group_ids(groups, rows.leading))
    weights = check_weights(sample_weight, rows.leading)
    weights = restoring_shares(indices, weights, class_shares, schema)
    segments, segment_names = (None, ()) if by is None else check_segments(by, rows.leading)
    if weights is not None:
        is_kept &= weights > 0
    if not is_kept.any():
        message = f"every label is the ignored label, {ignore_label!r}, or is missing"
        if weights is not None:
            message += ", or has no weight"
        raise InputError(message)
    kept = None if is_kept.all() else np.flatnonzero(is_kept)

    def kept_rows(array: Any) -> Any:
        return array if kept is None or array is None else array[kept]

    return Targets(
        kept=kept,
        labels=kept_rows(indices),
        groups=kept_rows(codes),
        weights=kept_rows(weights),
        segments=kept_rows(segments),
        segment_names=segment_names,
    )


def _split_copies(array: Any, name: str, like: Any) -> list[Any]:
    if isinstance(array, list | tuple) and array and is_frame(array[0]):
        return list(array)
    if is_frame(array) or isinstance(array, Columns):
        return [array]
    array = as_numbers(array, name)
    shape = like.shape if hasattr(like, "shape") else as_numbers(like, name).shape
    if array.shape == tuple(shape):
        return [array]
    if array.shape[1:] == tuple(shape) and len(array):
        return list(array)
    raise InputError(f"{name} have shape {array.shape}, but must be {shape} or (copies, *{shape})")


def check_calibration_set(
    logits: Any = None,
    labels: Any = None,
    features: Any = None,
    *,
    probabilities: Any = None,
    augmented_logits: Any = None,
    augmented_probabilities: Any = None,
    augmented_features: Any = None,
    class_names: Any = None,
    ignore_label: Any = IGNORE_LABEL,
    groups: Any = None,
    sample_weight: Any = None,
    multilabel: bool = False,
    by: Any = None,
    class_shares: Any = None,
    class_axis: int | None = None,
    positive: Any = None,
) -> CalibrationSet:
    """Check labelled rows and their perturbed copies, and drop those that are ignored or have no weight."""
    rows, schema = learn_schema(
        logits, probabilities, features, labels, class_names, ignore_label, multilabel, class_axis
    )
    targets = check_targets(rows, schema, labels, ignore_label, groups, sample_weight, by, class_shares)
    schema = with_positive(schema, positive, targets)
    if augmented_logits is None and augmented_probabilities is None:
        if augmented_features is not None:
            raise InputError("augmented_features need augmented_logits")
        return merge_rare_categories(CalibrationSet(read_outputs(rows, targets, schema), (), schema))
    if augmented_logits is not None and augmented_probabilities is not None:
        raise InputError("give either augmented_logits or augmented_probabilities, and not both")
    if (augmented_features is None) != (features is None):
        raise InputError("give augmented_features exactly when features are given")
    as_logits = augmented_logits is not None
    name = "augmented_logits" if as_logits else "augmented_probabilities"
    like = probabilities if logits is None else logits
    scores = _split_copies(augmented_logits if as_logits else augmented_probabilities, name, like)
    if features is None:
        extra = [None] * len(scores)
    else:
        extra = _split_copies(augmented_features, "augmented_features", features)
    if len(extra) != len(scores):
        raise InputError(f"there are {len(scores)} copies of the logits, but {len(extra)} of the features")
    copies = []
    for copy, copy_features in zip(scores, extra, strict=True):
        own_logits, own_probabilities = (copy, None) if as_logits else (None, copy)
        arranged = arrange_like(schema, own_logits, own_probabilities, copy_features, "augmented_")
        if len(arranged) != len(rows):
            raise InputError(f"{name} have {len(arranged):,} rows, but must match the {len(rows):,} clean rows")
        copies.append(read_outputs(arranged, targets, schema))
    return merge_rare_categories(CalibrationSet(read_outputs(rows, targets, schema), tuple(copies), schema))
