"""Scores and features as rows. Shapes and names are checked at once, and values as each chunk is read."""

import dataclasses
import math
from typing import Any

import numpy as np

from adats_jax.errors import InputError, check_whole_number, warn
from adats_jax.inputs.arrays import ONE_ARRAY_A_LABEL, as_array, as_float32, as_numbers, is_one_array_a_label, is_traced
from adats_jax.inputs.columns import Columns, feature_matrix, frame_columns, frame_names, is_frame, untyped_columns
from adats_jax.inputs.meaning.classes import class_order, warn_if_unmatched
from adats_jax.inputs.meaning.lone_score import refuse_moved_column, refuse_unstated, stated_class
from adats_jax.inputs.schema import Schema
from adats_jax.limits import SUM_TOLERANCE
from adats_jax.runtime.chunks import chunk_slices
from adats_jax.runtime.records import namespace

_ROWS_TO_TELL = 10  # A few logits can look like probabilities by chance.
_PERCENTAGE_TOTALS = 100, 255  # The second is that of a model that was quantised to 8 bits.
_ONE_VS_REST = (
    "are they one-vs-rest scores, each class against the rest? If a row may have several labels, give "
    "multilabel=True (--multilabel), and otherwise divide each row by its sum"
)
_SAMPLE_VALUES = 2**20  # Bounds the time spent on telling logits from probabilities.


def _sum_to_one(values: np.ndarray) -> np.ndarray:
    """Whether each row sums to 1. A row rounded to 2, 3 or 4 decimals may miss by half a last digit for each class."""
    miss = np.abs(values.sum(axis=1, dtype=np.float64) - 1)
    close = miss <= SUM_TOLERANCE
    doubtful = np.flatnonzero(~close & (miss < 0.5))
    if not len(doubtful):
        return close
    for digits in (2, 3, 4):
        is_rounded = np.abs(values[doubtful] - values[doubtful].round(digits)).max(axis=1) < 1e-7
        close[doubtful] |= is_rounded & (miss[doubtful] <= 0.5001 * values.shape[1] / 10**digits)
    return close


def _percentage_total(values: np.ndarray) -> int | None:
    """The number, of `_PERCENTAGE_TOTALS`, that every row sums to. None if there is none, or chance may explain it."""
    values = values.astype(np.float64)
    if values.min() < 0 or np.count_nonzero(values, axis=1).max() < 2:
        return None
    rounding = 0 if (values % 1).any() else values.shape[1]  # Whole numbers may each have lost up to 1.
    for total in _PERCENTAGE_TOTALS:
        miss = np.abs(values.sum(axis=1) - total).max()
        tolerance = min(SUM_TOLERANCE * total + rounding, total / 4) if len(values) >= _ROWS_TO_TELL else 1e-3
        if miss <= tolerance:
            return total
    return None


def _to_float32(values: np.ndarray, top: np.ndarray) -> np.ndarray:
    """Narrow logits to float32. `top` is each row's largest logit.

    A row is shifted only if its offset would drown the differences between classes, since novelty reads their size.
    """
    spread = top - values.min(axis=-1, keepdims=True)
    offset = np.where(np.abs(top) > np.minimum(1e3 * spread, 1e4), top, 0)
    with np.errstate(over="ignore"):
        narrow = (values - offset).astype(np.float32)
        ceiling = (top - offset).astype(np.float32)
    # Rounding must not tie a runner-up with the top class.
    below_ceiling = ceiling - np.maximum(np.abs(np.spacing(ceiling)), 1e-30)
    return np.where(values < top, np.minimum(narrow, below_ceiling), narrow)


@dataclasses.dataclass(frozen=True)
class UncheckedRows:
    """Rows whose shapes are right, and whose values are checked as they are read. Prediction reads them just once."""

    scores: Any
    features: Any
    are_probabilities: bool
    leading: tuple[int, ...]
    prefix: str = ""
    first_row: int = 0
    multilabel: bool = False
    stated_class: int | None = None  # The class of a lone score, if anything says so.
    feature_names: tuple[str, ...] | None = None  # Only a table's features have names, and may have missing values.
    class_axis: int | None = None  # The axis of the classes in the input, if it was not the last.

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def name(self) -> str:
        return self.prefix + ("probabilities" if self.are_probabilities else "logits")

    @property
    def num_classes(self) -> int:
        return self.scores.shape[1] if self.multilabel else max(2, self.scores.shape[1])

    @property
    def feature_width(self) -> int | None:
        return None if self.features is None else self.features.shape[1]

    @property
    def is_paired(self) -> bool:
        """Whether each score stands for a two-class choice: a binary task with one column, or a multi-label task."""
        return self.multilabel or self.scores.shape[1] == 1

    @property
    def lone_class(self) -> int | None:
        """The class of the score, if there is one a row."""
        if self.multilabel or self.scores.shape[1] > 1:
            return None
        return 1 if self.stated_class is None else self.stated_class

    def aligned(self, values: Any, name: str) -> Any:
        """Move the class axis of labels, weights and the like to the end, as for the scores. It may have length 1."""
        if self.class_axis is None or values is None or isinstance(values, str):
            return values
        array = as_array(values, name)
        return np.moveaxis(array, self.class_axis, -1) if array.ndim == len(self.leading) + 1 else array

    def restored(self, answer: Any) -> Any:
        """Move the class axis of a result, if it has one, back to where the input had it."""
        if self.class_axis is None or answer.ndim == len(self.leading):
            return answer
        return namespace(answer).moveaxis(answer, -1, self.class_axis)

    def paired(self, no: Any, yes: Any) -> Any:
        sides = (yes, no) if self.lone_class == 0 else (no, yes)
        pairs = yes.__array_namespace__().stack(sides, axis=-1)
        return pairs if self.multilabel else pairs[:, 0]

    def _refuse(self, bad: Any, part: Any, problem: str) -> None:
        if bad.any():
            first = np.argmax(bad.reshape(len(bad), -1).any(axis=1))
            row = int((part.start or 0) + first if isinstance(part, slice) else part[first])
            index = [int(axis) for axis in np.unravel_index(row, self.leading)]
            where = f" (index {[index[0] + self.first_row, *index[1:]]})" if len(index) > 1 else ""
            raise InputError(f"{problem}, first in row {row + self.first_row * math.prod(self.leading[1:])}{where}")

    def _floats(self, part: Any) -> np.ndarray:
        scores = self.scores[part]
        return scores.astype(np.float64, copy=False) if scores.dtype.itemsize > 4 else as_float32(scores)

    def _refuse_percentages(self, values: np.ndarray) -> None:
        if not self.is_paired and (total := _percentage_total(values)) is not None:
            raise InputError(
                f"each row of the {self.name} sums to {total}, so they are probabilities on that scale; divide each "
                f"row by its sum, and pass them as {self.prefix}probabilities=. In a table, a cell may end in %"
            )

    def probabilities(self, part: Any) -> np.ndarray:
        """Checked probabilities, with a single column made into two."""
        values = self._floats(part)
        self._refuse(~np.isfinite(values), part, f"{self.name} hold NaN or infinity")
        outside = (values < 0) | (values > 1 + 1e-5)
        if outside.any():
            self._refuse_percentages(values)
            doubt = "are they logits? If they are percentages, divide them by 100"
            self._refuse(outside, part, f"{self.name} lie outside 0 to 1 ({doubt})")
        if self.is_paired:
            return self.paired(np.maximum(1 - values, 0), values)
        is_off = ~_sum_to_one(values)
        if is_off.any():
            total = values[np.argmax(is_off)].sum()
            missing = "is a class missing? For just the top few, see from_top_logprobs. Or " if total < 1 else ""
            self._refuse(is_off, part, f"{self.name} do not sum to 1, but to {total:.3g} ({missing}{_ONE_VS_REST})")
        return values

    def logits(self, part: Any) -> np.ndarray:
        """Checked float32 logits, with a single column made into two."""
        if self.are_probabilities:
            with np.errstate(divide="ignore"):
                values = np.log(self.probabilities(part), dtype=np.float64)
        else:
            values = self._floats(part)
            if self.is_paired:
                values = self.paired(np.zeros_like(values), values)
        top = values.max(axis=-1, keepdims=True)
        self._refuse(~(top < np.inf), part, f"{self.name} hold NaN or +inf")
        self._refuse(top == -np.inf, part, f"{self.name} are -inf for every class")
        return _to_float32(values, top) if values.dtype == np.float64 else values

    def predicted_classes(self) -> np.ndarray:
        """The class that the uncalibrated classifier predicts for each row."""
        parts = chunk_slices(len(self), self.num_classes)
        return np.concatenate([self.logits(part).argmax(axis=-1) for part in parts])

    def flattened(self) -> "UncheckedRows":
        return dataclasses.replace(self, leading=(len(self),))

    def checked_features(self, part: Any) -> np.ndarray | None:
        if self.features is None:
            return None
        with np.errstate(over="ignore"):
            values = as_float32(self.features[part])
        if self.feature_names is None:
            self._refuse(~np.isfinite(values), part, f"{self.prefix}features hold NaN or infinity")
        else:
            infinite = np.isinf(values)
            if infinite.any():
                name = self.feature_names[np.argwhere(infinite)[0, 1]]
                self._refuse(infinite, part, f"{self.prefix}features hold infinity in the column {name}")
        return values

    def refuse_probabilities_as_logits(self, part: Any = slice(None), expects_logits: bool = False) -> None:
        """A few rows can sum to 1 by chance, so with `expects_logits` they get only a warning."""
        if self.are_probabilities:
            return
        count = max(_ROWS_TO_TELL, min(4096, _SAMPLE_VALUES // self.scores.shape[1]))
        sample = self.scores[part[:count]] if isinstance(part, np.ndarray) else self.scores[:count]
        if not len(sample) or not sample.min() >= 0:
            return
        if sample.max() > 1:
            self._refuse_percentages(sample)
            return
        few = (sample.size if self.is_paired else len(sample)) < _ROWS_TO_TELL
        if not self.is_paired and not _sum_to_one(sample.astype(np.float64)).all():
            return
        message = (
            f"{self.name} look like probabilities; pass them as {self.prefix}probabilities= "
            "(--probabilities on the command line), or they would go through a second softmax"
        )
        is_exact = not self.is_paired and np.abs(sample.sum(axis=1, dtype=np.float64) - 1).max() <= 1e-4
        if not few or (is_exact and not expects_logits):
            raise InputError(message)
        if self.is_paired or (is_exact and (sample % 1).any()):
            warn(message)


def _class_axis(shape: tuple[int, ...], given: int | None, usual: int | None, classes: int | None) -> int | None:
    """The axis of the classes, counted from 0, or None if it is the last."""
    lengths = (1, 2) if classes == 2 else (classes,)  # A binary task may have one column.
    if given is not None:
        axis = check_whole_number(given, f"class_axis, for scores of shape {shape},", -len(shape), len(shape) - 1)
    elif usual is not None and -len(shape) <= usual < len(shape) and shape[usual] in lengths:
        axis = usual
    else:
        return None
    return None if axis % len(shape) == len(shape) - 1 else axis % len(shape)


def arrange(
    logits: Any,
    probabilities: Any,
    features: Any,
    *,
    num_classes: int | None = None,
    prefix: str = "",
    multilabel: bool = False,
    class_axis: int | None = None,
    usual_axis: int | None = None,
    keeps_jax: bool = False,
) -> UncheckedRows:
    """Check shapes and flatten the leading axes. With `num_classes`, a lone row may come as a vector.

    Without a `class_axis`, the classes are on the `usual_axis` if that has the length for them, and else on the last.
    All arrays become NumPy's, but for traced ones, and with `keeps_jax` for any of JAX's.
    """
    if (logits is None) == (probabilities is None):
        raise InputError(f"give either {prefix}logits or {prefix}probabilities=, and not both")
    name = prefix + ("probabilities" if logits is None else "logits")
    if multilabel and is_one_array_a_label(probabilities):
        raise InputError(f"{name} are {ONE_ARRAY_A_LABEL}")
    scores = as_numbers(probabilities if logits is None else logits, name, keeps_jax)
    features = None if features is None else as_numbers(features, f"{prefix}features", keeps_jax)
    class_axis = _class_axis(scores.shape, class_axis, usual_axis, num_classes)
    if class_axis is not None:
        if features is not None and features.ndim == scores.ndim:
            features = namespace(features).moveaxis(features, class_axis, -1)
        scores = namespace(scores).moveaxis(scores, class_axis, -1)
    if scores.ndim <= 1:
        lone_row = len(scores.shape) == 1 and len(scores) == num_classes
        if num_classes == 2 and not multilabel:  # Two numbers are two rows, unless one row of features comes too.
            is_named = hasattr(logits, "columns")
            lone_row = lone_row and (is_named or (features is not None and features.ndim == 1))
        scores = scores if lone_row else scores[..., None]
    leading = scores.shape[:-1]
    columns = scores.shape[-1]
    if columns == 0:
        raise InputError(f"{name} have shape {scores.shape}, with no classes")
    rows = math.prod(leading)
    if features is not None:
        if features.shape[: len(leading)] == leading:
            features = features.reshape(rows, math.prod(features.shape[len(leading) :]))
        elif features.ndim != 2 or len(features) != rows:
            hint = ", and if the channels come first, give class_axis" if scores.ndim > 2 and class_axis is None else ""
            raise InputError(
                f"{prefix}features have shape {features.shape}, but {name} have shape {scores.shape}; "
                f"they must describe the same rows{hint}"
            )
        if features.shape[1] == 0:
            raise InputError(f"{prefix}features have no columns; leave them out to calibrate from the logits alone")
    return UncheckedRows(
        scores=scores.reshape(rows, columns),
        features=features,
        are_probabilities=logits is None,
        leading=leading,
        prefix=prefix,
        multilabel=multilabel,
        class_axis=class_axis,
    )


def score_columns(scores: Any) -> tuple[str, ...] | None:
    """The names of a DataFrame's columns. A Series is a DataFrame of one column."""
    name = getattr(scores, "name", None) if hasattr(scores, "to_frame") else None
    if isinstance(scores, np.ndarray):  # That of `from_top_logprobs` has names, even as a lone row.
        return getattr(scores, "columns", None)
    if is_frame(scores):
        return frame_names(scores)
    return (name,) if isinstance(name, str) and name else None


def in_class_order(
    rows: UncheckedRows, found: tuple[str, ...] | None, schema: Schema, probability_of: Any
) -> UncheckedRows:
    """Match the columns of scores to the schema's classes. `found` are the columns' names, if they have any."""
    if rows.lone_class is not None:
        # pandas calls an unnamed column 0, which says nothing about its class.
        column = found[0] if found and len(found) == 1 and found != ("0",) else None
        return dataclasses.replace(rows, stated_class=stated_class(column, probability_of, schema))
    if probability_of is not None:
        raise InputError("probability_of (--probability-of) is for one score a row, and not for one for each class")
    if found is None or len(found) != rows.scores.shape[1]:
        return rows
    order = class_order(found, schema.score_names, schema.class_names, may_rename=True)
    return rows if order is None else dataclasses.replace(rows, scores=rows.scores[:, order])


def as_features(features: Any) -> Any:
    return frame_columns(features) if is_frame(features) else features


def arrange_like(
    schema: Schema,
    logits: Any,
    probabilities: Any,
    features: Any,
    prefix: str = "",
    class_axis: int | None = None,
    probability_of: Any = None,
    keeps_jax: bool = False,
) -> UncheckedRows:
    """`arrange` for rows that must be like those of a fit. Whatever has names is matched by them."""
    features = as_features(features)
    if any(schema.categories) and not (features is None or isinstance(features, Columns) or is_traced(features)):
        features = untyped_columns(np.atleast_2d(as_array(features, "features")), schema.feature_names or ())
    is_table = isinstance(features, Columns)
    matrix = feature_matrix(features, schema) if is_table else features
    options: Any = {"num_classes": schema.num_classes, "prefix": prefix, "multilabel": schema.multilabel}
    options |= {"class_axis": class_axis, "usual_axis": schema.class_axis, "keeps_jax": keeps_jax}
    rows = arrange(logits, probabilities, matrix, **options)
    if rows.num_classes != schema.num_classes:
        hint = "; if the class axis is not last, give class_axis" if schema.num_classes in rows.leading[1:] else ""
        raise InputError(
            f"the rows have {rows.num_classes} classes, but the calibrator was fitted on {schema.num_classes}{hint}"
        )
    if None not in (rows.feature_width, schema.feature_width) and rows.feature_width != schema.feature_width:
        raise InputError(
            f"features are {rows.feature_width} wide, but the calibrator was fitted on {schema.feature_width}"
        )
    found = None if rows.class_axis is not None else score_columns(probabilities if logits is None else logits)
    if found is not None and len(found) > 1:
        refuse_moved_column(found, schema)
        warn_if_unmatched(found, schema.score_names, schema.class_names)
    rows = in_class_order(rows, found, schema, probability_of)
    if rows.lone_class is not None and rows.stated_class is None:
        refuse_unstated(schema)
    return dataclasses.replace(rows, feature_names=schema.feature_names) if schema.feature_names else rows
