"""Arrays of any framework, as NumPy arrays."""

from typing import Any, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from adats_jax.errors import InputError
from adats_jax.limits import MAX_COLUMNS, MAX_LOADED_BYTES
from adats_jax.names import as_text, listing
from adats_jax.runtime.records import is_jax

LISTS_OF_LABELS = (
    "If each row lists its labels, turn them into a 0 or 1 for every label, as scikit-learn's MultiLabelBinarizer "
    "does, and give multilabel=True (--multilabel)"
)
ONE_ARRAY_A_LABEL = (
    "a list with an array for each label, as MultiOutputClassifier.predict_proba gives; pass "
    "np.stack([part[:, 1] for part in probabilities], axis=1), with multilabel=True"
)
with np.errstate(invalid="ignore"):  # Some of them are NaN.
    _EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


class SparseMatrix(Protocol):
    def toarray(self) -> np.ndarray: ...


# NumPy's ArrayLike takes in lists, JAX arrays, PyTorch tensors and pandas and Polars objects.
Values = ArrayLike | SparseMatrix


def refuse_many_columns(count: int, what: str = "the table") -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{what} has {count:,} columns, past the limit of {MAX_COLUMNS:,}")


def refuse_many_bytes(size: int, what: str, limit: int = MAX_LOADED_BYTES) -> None:
    if size > limit:
        raise InputError(f"{what} takes at least {size / 2**30:,.1f} GiB, past the limit of {limit // 2**30:,} GiB")


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def as_float32(values: np.ndarray) -> np.ndarray:
    """float16 is looked up in a table. `astype` takes three times as long, which is half the time of a prediction."""
    if values.dtype == np.float16:
        return _EVERY_FLOAT16.take(values.view(np.uint16), mode="wrap")  # That mode skips a check of the bounds.
    return values.astype(np.float32, copy=False)


def text_array(values: Any) -> np.ndarray:
    """NumPy's usual strings all have the width of the longest, so one long cell would take gigabytes."""
    return np.array(values, np.dtypes.StringDType())


def cells_as_text(array: np.ndarray) -> np.ndarray:
    return text_array(list(map(as_text, array.ravel().tolist()))).reshape(array.shape)


def is_text_array(array: np.ndarray) -> bool:
    return array.dtype.kind in "UT"


def _from_list(items: Any) -> np.ndarray:
    if isinstance(items, list | tuple) and any(issubclass(kind, str) for kind in set(map(type, items))):
        return text_array(list(map(as_text, items)))
    return np.asarray(items)


def _unwrap(value: Any) -> Any:
    if hasattr(value, "detach"):  # PyTorch; NumPy has no bfloat16 to convert to.
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
        return value.numpy()
    if hasattr(value, "to_numpy"):  # pandas, Polars, Arrow
        return value.to_numpy()
    if hasattr(value, "toarray"):  # SciPy's sparse matrices
        return value.toarray()
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.filled(value.astype(np.float64), np.nan)
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        return [_unwrap(item) for item in value]
    return value


def _shape(part: Any) -> str:
    return str(tuple(part.shape)) if hasattr(part, "shape") else type(part).__name__


def _why_ragged(value: Any, name: str) -> str:
    """The error message for a value whose parts differ in shape, and so cannot form one array."""
    parts = value if isinstance(value, list | tuple) else ()
    shapes = listing(list(map(_shape, parts[:4])))
    if isinstance(value, tuple) and any(hasattr(part, "shape") for part in parts):
        return (
            f"{name} are a tuple of several outputs, shaped {shapes}, as Hugging Face's Trainer.predict gives them; "
            "pass the logits alone, which are the first of its predictions"
        )
    if name == "labels":
        return f"labels have rows of different lengths. {LISTS_OF_LABELS}. If they are sequences, pad them with -100"
    if is_one_array_a_label(value):
        return f"{name} are {ONE_ARRAY_A_LABEL}"
    return f"{name} have rows of different lengths; pad or concatenate them first"


def is_one_array_a_label(value: Any) -> bool:
    """Whether this is a list with an array of P(no) and P(yes) for each label, as `MultiOutputClassifier` gives."""
    if not (isinstance(value, list) and value and all(isinstance(part, np.ndarray) for part in value)):
        return False
    are_alike = all(part.ndim == 2 and part.dtype.kind == "f" and len(part) == len(value[0]) for part in value)
    return are_alike and all(np.allclose(part.sum(axis=1), 1) and part.shape[1] <= 2 for part in value)


def as_array(value: Any, name: str) -> np.ndarray:
    """Convert without copying where that is possible, and without looking at the values."""
    if type(value) is np.ndarray and value.dtype != object:
        return value
    try:
        array = _from_list(_unwrap(value))
        if array.dtype == object and array.ndim:  # Nullable columns, or a column of vectors.
            array = _from_list(_unwrap(array.tolist()))
    except ValueError as error:
        raise InputError(_why_ragged(value, name)) from error
    if array.ndim == 0:
        raise InputError(f"{name} must be an array with one entry per row, not {type(value).__name__}")
    return array


def as_numbers(value: Any, name: str, keeps_jax: bool = False) -> Any:
    """Like `as_array`, for real numbers only. Traced values pass through, and with `keeps_jax` any JAX array does."""
    if is_traced(value):
        return value
    array = value if keeps_jax and is_jax(value) and value.ndim else as_array(value, name)
    if hasattr(value, "columns") and array.ndim == 3 and array.shape[1] == 1:  # One column of vectors.
        array = array[:, 0]
    if array.dtype.kind in "fiub" or jax.dtypes.issubdtype(array.dtype, np.floating):
        return array
    if array.dtype == object:
        for position, item in enumerate(array.flat):
            if not isinstance(item, int | float | np.number):
                row = np.unravel_index(position, array.shape)[0]
                raise InputError(f"{name} must be numbers, but row {row} holds {item!r}")
        return array.astype(np.float64)
    columns = [
        str(column) for column in getattr(value, "columns", ()) if np.asarray(value[column]).dtype.kind not in "fiub"
    ]
    where = f", in the column {columns[0]}" if columns else ""
    raise InputError(
        f"{name} must be real numbers, but their type is {'text' if is_text_array(array) else array.dtype}{where}"
    )
