"""A file's scores and labels, brought into the order of the classes that are known."""

from typing import Any

from adats_jax.errors import InputError
from adats_jax.files.source import Arrays, OutputsFile
from adats_jax.inputs.arrays import is_text_array, text_array
from adats_jax.inputs.classes import class_order, settle_names
from adats_jax.inputs.labels import distinct_labels, numbers_from_text
from adats_jax.inputs.names import counting_order, is_whole, listing, mismatch, positions, without_prefix

_Classes = tuple[str, ...]


def _refuse_counted_labels(labels: Any, classes: _Classes, ignore_label: Any) -> None:
    """The classes were only sorted, so a label that counts them could mean any."""
    seen = distinct_labels(labels, labels.size, ignore_label)
    if labels.ndim > 1 or any(is_whole(one) and positions(classes, [one]) is None for one in seen):
        raise InputError(
            f"the labels are numbers, and the rows name their classes ({listing(classes)}); give those "
            "in the order that the labels count them, as --class-names"
        )


def _follow_columns(labels: Any, order: list[int], classes: _Classes, ignore_label: Any) -> Any:
    """The labels of a file whose columns of scores were reordered."""
    if labels.shape[1:] == (len(order),):
        return labels[:, order]
    seen = distinct_labels(labels, labels.size, ignore_label)
    if seen and not any(positions(classes, [label]) for label in seen):
        raise InputError("its classes are in another order than expected, so its numbered labels are ambiguous")
    return labels


def with_classes_in_order(arrays: Arrays, file: OutputsFile, classes: _Classes | None, ignore_label: Any) -> Arrays:
    """The scores and any labels, and the `class_names`: those given, or else those that the file has."""
    scores = arrays[file.score_role]
    labels = arrays.get("labels")
    found = file.class_names or file.suffixes(file.score_role)
    if labels is not None and file.labels_are_indices:  # Its classes may be named by other numbers.
        labels = text_array(file.class_names)[labels]
    if labels is not None and not (file.has_class_order or file.multilabel or counting_order(found or ())):
        _refuse_counted_labels(labels, found or (), ignore_label)
    if file.lone is not None:
        scores = file.lone.as_scores(arrays, file.score_role)
        classes = file.lone.classes
    elif found is None or (len(found) == 1 and not (file.multilabel and scores.shape[-1] == 1)):  # One of vectors.
        found = None
    elif classes is None:
        is_plain = file.multilabel or found == tuple(map(str, range(len(found))))
        seen = set() if is_plain else distinct_labels(labels, len(scores), ignore_label)
        is_prefixed = seen.isdisjoint(found) and not seen.isdisjoint(without_prefix(found))  # A flag listed them.
        classes = file.class_names or settle_names(without_prefix(found) if is_prefixed else found, seen)
    elif len(found) != len(classes) or (file.class_names and positions(found, classes) is None):
        raise mismatch("classes", found, classes)
    elif (order := class_order(found, classes)) is not None:
        scores = scores[..., order]
        if labels is not None and not file.suffixes("labels"):
            labels = _follow_columns(labels, order, classes, ignore_label)
    if labels is None:
        return {file.score_role: scores, "class_names": classes}
    if (label_columns := file.suffixes("labels")) and (classes or found):
        labels = labels[:, class_order(label_columns, classes or found) or slice(None)]
    labels = numbers_from_text(labels, classes) if is_text_array(labels) else labels
    return {file.score_role: scores, "labels": labels, "class_names": classes}
