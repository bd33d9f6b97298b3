"""Labels in their many forms, as class indices."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.arrays import LISTS_OF_LABELS, ONE_ARRAY_A_LABEL, as_array, cells_as_text, text_array
from adats_jax.inputs.columns import frame_names, is_frame
from adats_jax.inputs.meaning.classes import class_order
from adats_jax.inputs.schema import Schema
from adats_jax.names import MISSING_AS_TEXT, as_flag, as_text, is_whole, listing, positions, without_prefix

_TRUTH = {"false": "0", "true": "1"}
# Labels may name their classes. Otherwise they count them: from 0, or from False.
LabelKind = Literal["names", "indices", "truth values"]


class ReadLabels(NamedTuple):
    indices: np.ndarray  # As in `ClassifierOutputs`, with -1 where there is no label.
    kind: LabelKind


def distinct_labels(labels: Any, num_rows: int, ignore_label: Any) -> set[str]:
    """The labels as text. One-hot rows, which have no names, give none."""
    if labels is None or (array := as_array(labels, "labels")).size != num_rows:
        return set()
    values = set(array.ravel().tolist()) if array.dtype == object else np.unique(array).tolist()
    return set(map(as_text, values)) - {as_text(ignore_label)}


def _from_dummies(frame: Any, classes: Sequence[str], has_names: bool) -> np.ndarray:
    """One-hot columns in class order. `pandas.get_dummies` sorts them, and leaves out a class that has no row."""
    found = frame_names(frame)
    hot = as_array(frame, "labels")
    for spelling in (found, without_prefix(found)):
        if (places := positions(classes, spelling)) is not None:
            ordered = np.zeros((len(hot), len(classes)), hot.dtype)
            ordered[:, places] = hot
            return ordered
    order = class_order(found, tuple(classes) if has_names else None, may_rename=True)
    return hot[:, order] if order else hot


def _flatten(labels: np.ndarray, leading: tuple[int, ...], num_classes: int, scores_name: str) -> np.ndarray:
    if labels.shape in (leading, (*leading, 1), (math.prod(leading),)):
        return labels.reshape(-1)
    if labels.shape != (*leading, num_classes):
        shape = (*leading, num_classes)
        hint = "give one label a row"
        if labels.ndim == 2 and labels.shape[::-1] == leading and num_classes == 2:
            hint = f"they seem to be {ONE_ARRAY_A_LABEL}"
        elif labels.shape == leading[1:]:
            hint += (
                f". If the first axis of {scores_name} holds several draws, as from an ensemble or dropout, average "
                "their probabilities over it. If they are a tuple of several outputs, as from Trainer.predict, "
                "pass the first alone"
            )
        elif labels.shape[:-1] == leading:
            hint += f". {LISTS_OF_LABELS}"
        for axis in range(len(leading)):
            if labels.shape in (shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :])):
                hint = (
                    f"the class axis seems to be axis {axis}: give class_axis={axis}, "
                    f"or use moveaxis({scores_name}, {axis}, -1)"
                )
        raise InputError(f"labels have shape {labels.shape}, but {scores_name} have {leading} rows; {hint}")
    hot = labels.reshape(-1, num_classes)
    valid = ((hot == 1).sum(axis=1) == 1) & ((hot == 0).sum(axis=1) == num_classes - 1)
    if not valid.all():
        raise InputError(
            f"labels have one column per class, but row {np.argmin(valid)} is not one-hot; soft labels are not "
            f"supported, and several labels a row need multilabel=True (for a binary task with extra axes, pass "
            f"{scores_name}[..., None]; if the channels come first, give class_axis)"
        )
    return (hot == 1).argmax(axis=1)


def _look_up(labels: np.ndarray, names: Sequence[str] | None, ignore_label: Any, num_classes: int) -> np.ndarray:
    """Indices of labels that are names, with -1 for the ignored one."""
    comparable = cells_as_text(labels) if labels.dtype == object else labels
    distinct, first_row, inverse = np.unique(comparable, return_index=True, return_inverse=True)
    known = {name: index for index, name in enumerate(names or map(str, range(num_classes)))}
    if set(map(str.casefold, known)) == set(_TRUTH):
        known |= {_TRUTH[name.casefold()]: index for name, index in known.items()}
    if ignore_label is not None or "None" not in known:  # A class may be called that.
        known[as_text(ignore_label)] = -1
    texts = [as_text(label) for label in distinct.tolist()]
    for row, text in sorted(zip(first_row, texts, strict=True)):
        if text in known:
            continue
        if text.startswith("[") and not positions(names or (), [text]):
            raise InputError(f"row {row} has the label {text[:40]!r}, which is no class. {LISTS_OF_LABELS}")
        if names is None:
            raise InputError(
                f"row {row} has the label {text[:40]!r}, which is not a class index; for labels that are names, give "
                "the classes in column order as class_names= (--class-names on the command line). If it marks a row "
                "with no label, give it as ignore_label (--ignore-label)"
            )
        match = positions(names, [text]) or positions(names, [_TRUTH.get(text.casefold(), text)])
        if match is None:
            raise InputError(f"row {row} has the label {text[:40]!r}, which is not among the classes: {listing(names)}")
        known[text] = match[0]
    return np.array([known[text] for text in texts], np.int32)[inverse]


def _are_names(labels: np.ndarray, names: Sequence[str] | None, ignore_label: Any) -> bool:
    """Whether labels are class names rather than column indices.

    Numbers and truth values are names if the classes are named so, as scikit-learn's `classes_` may be.
    """
    if labels.dtype.kind in "USOT":
        return True
    if names is None:
        return False
    if labels.dtype == bool:
        return set(map(str.casefold, names)) in (set(_TRUTH), set(_TRUTH.values()))
    if all(is_whole(name) or name.casefold() in _TRUTH for name in names):
        return True
    return positions(names, list(distinct_labels(labels, len(labels), ignore_label))) is not None


def numbers_from_text(labels: np.ndarray, names: Sequence[str] | None) -> np.ndarray:
    """A file's labels are text. Unless they name classes, they are numbers. Beside names, truth values stay text."""
    texts = labels.ravel().tolist()  # A dictionary finds them several times faster than sorting would.
    with contextlib.suppress(ValueError):
        values = {text: float(text if names else _TRUTH.get(text.casefold(), text)) for text in set(texts)}
        if not any(positions(names or (), [text]) for text in values):
            return np.fromiter(map(values.get, texts), np.float64).reshape(labels.shape)
    return labels


def _check_indices(labels: np.ndarray, num_classes: int, ignore_label: Any, scores_name: str) -> np.ndarray:
    if labels.dtype.kind not in "iu":
        labels = labels.astype(np.float64)
        whole = np.isfinite(labels) & (labels == np.round(labels))
        if not whole.all():
            row = np.argmin(whole)
            raise InputError(f"labels must be whole numbers, but row {row} has {labels[row]}")
    ignored = labels == ignore_label if isinstance(ignore_label, int | np.integer) else np.zeros(len(labels), bool)
    kept = labels[~ignored]
    if len(kept) and (kept.min() < 0 or kept.max() >= num_classes):
        values = np.unique(kept).astype(int).tolist()
        hint = "; to leave rows out, name their label as ignore_label" if kept.min() < 0 else ""
        if len(values) == num_classes:
            hint = f". If these are the classes in column order, give class_names={values} (--class-names)"
        raise InputError(
            f"labels run from {int(kept.min())} to {int(kept.max())}, but {scores_name} have {num_classes} classes; "
            f"labels start at 0{hint}"
        )
    return np.where(ignored, np.int32(-1), labels.astype(np.int32))


def _truth_as_indices(labels: np.ndarray, schema: Schema, ignore_label: Any) -> np.ndarray | None:
    """0 for False and 1 for True, if the labels are truth values and the classes have two other names."""
    names = schema.class_names or ()
    if len(names) != 2 or any(is_whole(name) or name.casefold() in _TRUTH for name in names):
        return None
    if labels.dtype == bool:
        return labels.astype(np.int32)
    if labels.dtype.kind not in "UOT" or not len(labels):
        return None
    meanings = {"false": 0, "true": 1, as_text(ignore_label).casefold(): -1}
    try:
        indices = np.fromiter((meanings[as_text(label).casefold()] for label in labels), np.int32)
    except KeyError:
        return None
    return indices if indices.max() >= 0 else None


def refuse_ambiguous_truth(kind: LabelKind, schema: Schema) -> None:
    """True usually stands for the second class, and usually for the positive one. Those must not differ."""
    if kind == "truth values" and schema.positive == 0 and schema.class_names is not None:
        first, second = schema.class_names
        raise InputError(
            f"the labels are True and False, and True may mean {first}, the positive class, or {second}, the second; "
            f"give the labels as the names of their classes, as numpy.where(labels, {first!r}, {second!r}) does. For a "
            f"file, say which class False and True stand for ({as_flag('--label-names', [second, first])})"
        )


def class_indices(
    labels: Any, leading: tuple[int, ...], schema: Schema, ignore_label: Any, scores_name: str
) -> ReadLabels:
    """One int32 index a row, with -1 for a row that is left out."""
    names = schema.class_names
    if is_frame(labels) and labels.shape[1] > 1 and len(leading) == 1:
        labels = _from_dummies(labels, schema.classes, names is not None)
    given = as_array(labels, "labels")
    flat = _flatten(given, leading, schema.num_classes, scores_name)
    if flat.size != given.size:  # One-hot columns are matched as the columns of scores are.
        return ReadLabels(flat.astype(np.int32), "names")
    if (indices := _truth_as_indices(flat, schema, ignore_label)) is not None:
        refuse_ambiguous_truth("truth values", schema)
        return ReadLabels(indices, "truth values")
    if _are_names(flat, names, ignore_label):
        return ReadLabels(_look_up(flat, names, ignore_label, schema.num_classes), "names")
    return ReadLabels(_check_indices(flat, schema.num_classes, ignore_label, scores_name), "indices")


def class_of(label: Any, class_names: tuple[str, ...] | None) -> int | None:
    """The index of one label from a file, or None if it is no class. Without names, the classes are 0 and 1."""
    with contextlib.suppress(InputError):
        labels = numbers_from_text(text_array([as_text(label)]), class_names)
        schema = Schema(len(class_names or "01"), class_names=class_names)
        (index,), _ = class_indices(labels, (1,), schema, None, "scores")
        if index >= 0:
            return int(index)
    return None


def _optional_class_indices(labels: Any, leading: tuple[int, ...], schema: Schema, *rest: Any) -> ReadLabels:
    """`class_indices`, where None, NaN or an empty text is a row without a label too."""
    array = as_array(labels, "labels")
    if array.size != math.prod(leading) or array.dtype.kind not in "fOUT":
        return class_indices(labels, leading, schema, *rest)
    flat = array.ravel()
    is_missing = np.isin(text_array(flat), list(MISSING_AS_TEXT - set(schema.class_names or ())))
    if is_missing.all():
        return ReadLabels(np.full(len(flat), -1, np.int32), "names")
    filled = np.where(is_missing, flat[np.argmin(is_missing)], flat)  # Rows keep their numbers, for any message.
    indices, kind = class_indices(filled, leading, schema, *rest)
    return ReadLabels(np.where(is_missing, np.int32(-1), indices), kind)


def _spellings(ignore_label: Any) -> list[str]:
    """The texts that count as the ignored label. NaN stands for any kind of missing value."""
    if ignore_label is None:
        return []
    text = as_text(ignore_label)
    return list(MISSING_AS_TEXT) if text in MISSING_AS_TEXT else [text]


def _label_matrix(
    labels: Any, shape: tuple[int, ...], class_names: tuple[str, ...] | None, ignore_label: Any
) -> np.ndarray:
    """The 0 or 1 of each row and label of a multi-label task, with -1 for a cell that is not known."""
    matrix = as_array(labels, "labels")
    if matrix.shape != shape:
        hint = f". {LISTS_OF_LABELS}" if matrix.shape[:1] == shape[:1] else ""
        raise InputError(f"multi-label labels must be a matrix of 0 and 1 shaped {shape}, not {matrix.shape}{hint}")
    if is_frame(labels):
        order = class_order(frame_names(labels), class_names, may_rename=True)
        if order:
            matrix = matrix[:, order]
    matrix = matrix.reshape(-1, shape[-1])
    if matrix.dtype.kind not in "fiub":  # A frame's None or NA, or text such as "?".
        texts = cells_as_text(matrix)
        is_one = np.isin(texts, ["1", "True"])
        is_zero = np.isin(texts, ["0", "False"])
        is_unknown = np.isin(texts, _spellings(ignore_label))
    else:
        is_one = matrix == 1
        is_zero = matrix == 0
        is_unknown = matrix != matrix if "nan" in _spellings(ignore_label) else matrix == ignore_label
    bad = ~(is_one | is_zero | is_unknown)
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise InputError(
            f"with multilabel=True, labels must be 0 or 1, but row {row} has {matrix[row, column]}; if that marks a "
            f"cell that is not known, give it as ignore_label (--ignore-label). {LISTS_OF_LABELS}"
        )
    return np.where(is_unknown, np.int32(-1), is_one.astype(np.int32))


def read_labels(
    labels: Any, leading: tuple[int, ...], schema: Schema, ignore_label: Any, scores_name: str, may_lack: bool = False
) -> ReadLabels:
    """The labels of either kind of task. If they `may_lack`, a missing value is no error."""
    if schema.multilabel:
        shape = (*leading, schema.num_classes)
        return ReadLabels(_label_matrix(labels, shape, schema.class_names, ignore_label), "names")
    read = _optional_class_indices if may_lack else class_indices
    return read(labels, leading, schema, ignore_label, scores_name)
