"""The door: every array that enters the library is checked here, once, on the host."""

import dataclasses
import math
from typing import Any

import numpy as np

from adats_jax.errors import InputError, warn
from adats_jax.limits import IGNORE_LABEL
from adats_jax.outputs.arrays import as_numbers
from adats_jax.outputs.labels import check_class_names, class_indices
from adats_jax.outputs.record import CalibrationSet, ClassifierOutputs

_SUM_TOLERANCE = 0.02  # Room for half precision, and for probabilities rounded in a spreadsheet.
_ENOUGH_TO_TELL = 10  # A few logits can look like probabilities by chance.


@dataclasses.dataclass(frozen=True)
class Rows:
    """Arrays flattened to rows. Their shapes agree; their values are checked as they are read."""

    scores: Any
    features: Any
    are_probabilities: bool
    leading: tuple[int, ...]
    prefix: str = ""
    first_row: int = 0

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def name(self) -> str:
        return self.prefix + ("probabilities" if self.are_probabilities else "logits")

    @property
    def num_classes(self) -> int:
        return max(2, self.scores.shape[1])

    def _refuse(self, bad: Any, part: Any, problem: str) -> None:
        if bad.any():
            first = np.argmax(bad)
            row = int((part.start or 0) + first if isinstance(part, slice) else part[first])
            index = [int(axis) for axis in np.unravel_index(row, self.leading)]
            where = f" (index {[index[0] + self.first_row, *index[1:]]})" if len(index) > 1 else ""
            raise InputError(f"{problem}, first in row {row + self.first_row * math.prod(self.leading[1:])}{where}")

    def _floats(self, part: Any) -> np.ndarray:
        scores = self.scores[part]
        return scores.astype(np.float64 if scores.dtype.itemsize > 4 else np.float32, copy=False)

    def probabilities(self, part: Any) -> np.ndarray:
        """Checked probabilities, with a single column made into two."""
        values = self._floats(part)
        self._refuse(~np.isfinite(values).all(axis=1), part, f"{self.name} hold NaN or infinity")
        outside = ((values < 0) | (values > 1 + 1e-5)).any(axis=1)
        self._refuse(outside, part, f"{self.name} lie outside 0 to 1 (are they logits, or percentages?)")
        if values.shape[1] == 1:
            return np.concatenate([np.maximum(1 - values, 0), values], axis=1)
        unnormalised = np.abs(values.sum(axis=1) - 1) > _SUM_TOLERANCE
        self._refuse(unnormalised, part, f"{self.name} do not sum to 1 (is a class missing?)")
        return values

    def logits(self, part: Any) -> np.ndarray:
        """Checked float32 logits, with a single column made into two."""
        if self.are_probabilities:
            with np.errstate(divide="ignore"):
                values = np.log(self.probabilities(part).astype(np.float64))
        else:
            values = self._floats(part)
            if values.shape[1] == 1:
                values = np.concatenate([np.zeros_like(values), values], axis=1)
        top = values.max(axis=1, keepdims=True)
        self._refuse(~(top < np.inf), part, f"{self.name} hold NaN or +inf")
        self._refuse(top == -np.inf, part, f"{self.name} are -inf for every class")
        if values.dtype == np.float64:  # Centre first, or rounding could tie the top two.
            with np.errstate(over="ignore"):
                return (values - top).astype(np.float32)
        return values

    def checked_features(self, part: Any) -> np.ndarray | None:
        if self.features is None:
            return None
        with np.errstate(over="ignore"):
            values = self.features[part].astype(np.float32, copy=False)
        self._refuse(~np.isfinite(values).all(axis=1), part, f"{self.prefix}features hold NaN or infinity")
        return values

    def refuse_probabilities_as_logits(self, part: Any = slice(None)) -> None:
        if self.are_probabilities:
            return
        sample = self.scores[part[:4096]] if isinstance(part, np.ndarray) else self.scores[:4096]
        if not len(sample) or not (sample.min() >= 0 and sample.max() <= 1):
            return
        message = (
            f"{self.name} look like probabilities; pass them as {self.prefix}probabilities= "
            "(--probabilities on the command line), or they would go through a second softmax"
        )
        few = len(sample) < _ENOUGH_TO_TELL
        if sample.shape[1] == 1:
            if not few:
                raise InputError(message)
            warn(message)
        else:
            tolerance = 1e-4 if few and sample.dtype.itemsize > 2 else _SUM_TOLERANCE
            if (np.abs(sample.astype(np.float64).sum(axis=1) - 1) <= tolerance).all():
                raise InputError(message)


def arrange(
    logits: Any, probabilities: Any, features: Any, *, num_classes: int | None = None, prefix: str = ""
) -> Rows:
    """Check shapes and flatten the leading axes. With `num_classes`, a lone row may come as a vector."""
    if (logits is None) == (probabilities is None):
        raise InputError(f"give either {prefix}logits or {prefix}probabilities=, and not both")
    name = prefix + ("probabilities" if logits is None else "logits")
    scores = as_numbers(probabilities if logits is None else logits, name)
    features = None if features is None else as_numbers(features, f"{prefix}features")
    if scores.ndim <= 1:
        lone_row = len(scores.shape) == 1 and len(scores) == num_classes
        if num_classes == 2:  # Two numbers are two binary rows, unless one row of features comes with them.
            lone_row = lone_row and features is not None and features.ndim == 1
        scores = scores if lone_row else scores[..., None]
    leading, columns = scores.shape[:-1], scores.shape[-1]
    if columns == 0:
        raise InputError(f"{name} have shape {scores.shape}, with no classes")
    rows = math.prod(leading)
    if features is not None:
        if features.shape[: len(leading)] == leading:
            features = features.reshape(rows, math.prod(features.shape[len(leading) :]))
        elif features.ndim != 2 or len(features) != rows:
            raise InputError(
                f"{prefix}features have shape {features.shape}, but {name} have shape {scores.shape}; "
                "they must describe the same rows"
            )
        if features.shape[1] == 0:
            raise InputError(f"{prefix}features have no columns; leave them out to calibrate from the logits alone")
    return Rows(scores.reshape(rows, columns), features, logits is None, leading, prefix)


def labelled_rows(
    rows: Rows, labels: Any, class_names: Any, ignore_label: Any
) -> tuple[Any, np.ndarray, tuple[str, ...] | None]:
    """The rows that count, their class indices, and the class names."""
    if labels is None:
        raise InputError("labels are missing")
    if not len(rows):
        raise InputError(f"{rows.name} have no rows")
    names = check_class_names(class_names, rows.num_classes)
    indices = class_indices(labels, rows.leading, rows.num_classes, names, ignore_label, rows.name)
    if indices.max() < 0:
        raise InputError(f"every label is the ignored label, {ignore_label!r}")
    part = slice(None) if indices.min() >= 0 else np.flatnonzero(indices >= 0)
    return part, indices[part], names


def _read(rows: Rows, part: Any, labels: np.ndarray, names: tuple[str, ...] | None) -> ClassifierOutputs:
    rows.refuse_probabilities_as_logits(part)
    return ClassifierOutputs(rows.logits(part), labels, rows.checked_features(part), names)


def _split_copies(array: Any, name: str, like: Any) -> list[np.ndarray]:
    array = as_numbers(array, name)
    if array.shape == like.shape:
        return [array]
    if array.shape[1:] == like.shape and len(array):
        return list(array)
    raise InputError(f"{name} have shape {array.shape}, but must be {like.shape} or (copies, *{like.shape})")


def check_calibration_set(
    logits: Any = None,
    labels: Any = None,
    *,
    features: Any = None,
    probabilities: Any = None,
    augmented_logits: Any = None,
    augmented_probabilities: Any = None,
    augmented_features: Any = None,
    class_names: Any = None,
    ignore_label: Any = IGNORE_LABEL,
) -> CalibrationSet:
    """Check labelled rows and their perturbed copies, and drop the ignored rows."""
    rows = arrange(logits, probabilities, features)
    part, indices, names = labelled_rows(rows, labels, class_names, ignore_label)
    clean = _read(rows, part, indices, names)
    if augmented_logits is None and augmented_probabilities is None:
        if augmented_features is not None:
            raise InputError("augmented_features need augmented_logits")
        return CalibrationSet(clean)
    if augmented_logits is not None and augmented_probabilities is not None:
        raise InputError("give either augmented_logits or augmented_probabilities, and not both")
    if (augmented_features is None) != (features is None):
        raise InputError("give augmented_features exactly when features are given")
    as_logits = augmented_logits is not None
    scores = _split_copies(
        augmented_logits if as_logits else augmented_probabilities,
        "augmented_logits" if as_logits else "augmented_probabilities",
        as_numbers(probabilities if logits is None else logits, rows.name),
    )
    extra: list[Any] = [None] * len(scores)
    if features is not None:
        extra = _split_copies(augmented_features, "augmented_features", as_numbers(features, "features"))
        if len(extra) != len(scores):
            raise InputError(f"there are {len(scores)} copies of the logits, but {len(extra)} of the features")
    copies = (
        arrange(copy if as_logits else None, None if as_logits else copy, copy_features, prefix="augmented_")
        for copy, copy_features in zip(scores, extra, strict=True)
    )
    return CalibrationSet(clean, tuple(_read(copy, part, indices, names) for copy in copies))
