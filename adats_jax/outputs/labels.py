"""Labels in their many forms, as class indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.errors import InputError
from adats_jax.outputs.arrays import as_array


def check_class_names(class_names: Any, num_classes: int) -> tuple[str, ...] | None:
    if class_names is None:
        return None
    names = tuple(_as_text(name) for name in as_array(class_names, "class_names").ravel().tolist())
    if len(names) != num_classes:
        raise InputError(f"there are {len(names)} class names for {num_classes} classes")
    if len(set(names)) != len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"the class name {repeated!r} is given twice")
    return names


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _flatten(labels: np.ndarray, leading: tuple[int, ...], num_classes: int, scores_name: str) -> np.ndarray:
    if labels.shape in (leading, (*leading, 1), (math.prod(leading),)):
        return labels.reshape(-1)
    if labels.shape != (*leading, num_classes):
        raise InputError(
            f"labels have shape {labels.shape}, but {scores_name} have {leading} rows; give one label a row"
        )
    hot = labels.reshape(-1, num_classes)
    valid = ((hot == 1).sum(axis=1) == 1) & ((hot == 0).sum(axis=1) == num_classes - 1)
    if not valid.all():
        raise InputError(
            f"labels have one column per class, but row {np.argmin(valid)} is not one-hot; soft labels and several "
            f"labels a row are not supported (for a binary task with extra axes, pass {scores_name}[..., None])"
        )
    return (hot == 1).argmax(axis=1)


def _look_up(labels: np.ndarray, names: Sequence[str] | None, ignore_label: Any) -> np.ndarray:
    """Indices of text labels, with -1 for the ignored one."""
    texts = labels if labels.dtype.kind == "U" else np.array([_as_text(label) for label in labels.tolist()])
    distinct, first_row, inverse = np.unique(texts, return_index=True, return_inverse=True)
    known = {name: index for index, name in enumerate(names or ())} | {_as_text(ignore_label): -1}
    for text, row in sorted(zip(distinct.tolist(), first_row, strict=True), key=lambda pair: pair[1]):
        if text in known:
            continue
        if names is None:
            raise InputError(
                f"row {row} has the label {text!r}, which is not a class index; for labels that are names, give "
                "the classes in column order as class_names= (--class-names on the command line)"
            )
        raise InputError(f"row {row} has the label {text!r}, which is not among the classes: {', '.join(names[:20])}")
    return np.array([known[text] for text in distinct.tolist()], np.int32)[inverse]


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
        hint = "; to leave rows out, name their label as ignore_label" if kept.min() < 0 else ""
        raise InputError(
            f"labels run from {int(kept.min())} to {int(kept.max())}, but {scores_name} have {num_classes} classes; "
            f"labels start at 0{hint}"
        )
    return np.where(ignored, np.int32(-1), labels.astype(np.int32))


def class_indices(
    labels: Any,
    leading: tuple[int, ...],
    num_classes: int,
    class_names: tuple[str, ...] | None,
    ignore_label: Any,
    scores_name: str,
) -> np.ndarray:
    """One int32 index a row, with -1 for a row that is left out."""
    given = as_array(labels, "labels")
    flat = _flatten(given, leading, num_classes, scores_name)
    # Classes named 1, 2, 3 (scikit-learn's `classes_`) make numeric labels names too. One-hot rows are positions.
    numbered = class_names is not None and all(name.lstrip("-").isdigit() for name in class_names)
    if flat.dtype.kind in "USOT" or (numbered and flat.size == given.size and flat.dtype != bool):
        return _look_up(flat, class_names, ignore_label)
    return _check_indices(flat, num_classes, ignore_label, scores_name)
