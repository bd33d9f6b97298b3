"""A file's scores and labels, brought into the order of the classes that are known."""

from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.roles import Names
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.inputs.arrays import cells_as_text, is_text_array, text_array
from adats_jax.inputs.labels import distinct_labels, numbers_from_text
from adats_jax.inputs.meaning.classes import class_order, named_by_frame, settle_names
from adats_jax.names import counting_order, is_whole, listing, mismatch, positions

_Classes = tuple[str, ...]


def _refuse_counted_labels(labels: Any, classes: _Classes, ignore_label: Any) -> None:
    """The classes were only sorted, so a label that counts them could mean any."""
    seen = distinct_labels(labels, labels.size, ignore_label)
    if labels.ndim > 1 or any(is_whole(one) and positions(classes, [one]) is None for one in seen):
        raise InputError(
            f"the labels are numbers, and the rows name their classes ({listing(classes)}); give those "
            "in the order that the labels count them, as --class-names"
        )


def _order_of_columns(file: OutputsFile, found: _Classes, classes: _Classes) -> list[int] | None:
    """Columns that spell the classes in another way are taken in their order only if a flag lists them so."""
    if file.are_scores_in_class_order:
        return None
    try:
        return class_order(found, classes, may_rename=file.are_scores_listed)
    except InputError as error:
        if file.class_names or file.are_scores_listed:
            raise
        raise InputError(f"{error}. To match them by order, list the columns with --{file.score_role}") from None


def _follow_columns(labels: Any, order: list[int], classes: _Classes, are_stated: bool, ignore_label: Any) -> Any:
    """The labels of a file whose columns of scores were reordered."""
    if labels.shape[1:] == (len(order),):
        return labels[:, order]
    seen = distinct_labels(labels, labels.size, ignore_label)
    if seen and not are_stated and not any(positions(classes, [label]) for label in seen):
        raise InputError(
            "its classes are in another order than expected, so its numbered labels are ambiguous; "
            "say which class each number stands for, with --label-names"
        )
    return labels


def with_label_names(labels: Any, names: Names, ignore_label: Any) -> Any:
    """Labels that are numbers or truth values, as the classes that --label-names gives them. Others stay."""
    label_names = names.label_names or dict(names.remembered).get("label_names")
    if labels is None or label_names is None or labels.size != len(labels):
        return labels
    distinct, inverse = np.unique(cells_as_text(labels.ravel()), return_inverse=True)
    is_ignored = np.isin(distinct, [str(ignore_label), str(names.missing_label)])
    numbers = numbers_from_text(distinct[~is_ignored], None)
    if is_text_array(numbers):
        return labels
    if len(unknown := np.setdiff1d(numbers, np.arange(len(label_names)))):
        raise InputError(f"--label-names has {len(label_names)} names, counted from 0, but a label is {unknown[0]:g}")
    distinct[~is_ignored] = text_array(label_names)[numbers.astype(int)]
    return distinct[inverse]


def file_labels(labels: Any, file: OutputsFile, ignore_label: Any) -> Any:
    """The labels, as names if the file or a flag says which classes they count."""
    if labels is not None and file.labels_are_indices:  # Its classes may be named by other numbers.
        return text_array(file.class_names)[labels]
    labels = with_label_names(labels, file.names, ignore_label)
    if labels is not None and not (file.has_class_order or file.multilabel or counting_order(file.class_names or ())):
        _refuse_counted_labels(labels, file.class_names or (), ignore_label)
    return labels


def with_classes_in_order(
    arrays: Arrays, file: OutputsFile, classes: _Classes | None, are_stated: bool, ignore_label: Any
) -> Arrays:
    """The scores and any labels, and the `class_names`: those given, or else those that the file has.

    If the `classes` `are_stated` by a flag, numbered labels count them, whatever the order of the columns.
    """
    scores = arrays[file.score_role]
    labels = arrays.get("labels")
    found = file.class_names or file.suffixes(file.score_role)
    if found is None or (len(found) == 1 and not (file.multilabel and scores.shape[-1] == 1)):  # One of vectors.
        found = None
    elif classes is None:
        is_plain = file.multilabel or found == tuple(map(str, range(len(found))))
        seen = set() if is_plain else distinct_labels(labels, len(scores), ignore_label)
        classes = file.class_names or settle_names(named_by_frame(found, seen), seen)
    elif len(found) != len(classes) or (file.class_names and positions(found, classes) is None):
        raise mismatch("classes", found, classes)
    elif (order := _order_of_columns(file, found, classes)) is not None:
        scores = scores[..., order]
        if labels is not None and not file.suffixes("labels"):
            labels = _follow_columns(labels, order, classes, are_stated and not file.class_names, ignore_label)
    if labels is not None and (label_columns := file.suffixes("labels")) and (classes or found):
        labels = labels[:, class_order(label_columns, classes or found) or slice(None)]
    return {file.score_role: scores, "labels": labels, "class_names": classes}
