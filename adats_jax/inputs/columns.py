"""Tables as arrays: DataFrames, and the columns of files. Names are kept, so that columns are matched by name."""

import collections
import contextlib
import functools
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import text_array
from adats_jax.inputs.schema import Categories, Schema
from adats_jax.names import MISSING_AS_TEXT, as_text, counting_order, listing, mismatch, positions, repeated

MAX_CATEGORIES = 1000  # Each becomes a column of its own, so this bounds the memory of a row.
OTHER_CATEGORY = "(any other value)"  # It stands for all the values that were rare in calibration, or absent.
_FEW_NEW_VALUES = 5  # Fewer may be new by chance, even if they are all the rows.
_MANY_NEW_VALUES = 0.3  # Of the rows: three times the share that makes a feature open.
_ROWS_TO_SPOT_AN_ID = 50  # In fewer rows, a true category can look like an id.


class Columns(NamedTuple):
    """`numbers` has a column for each name, with NaN where a value is missing or the column is in `text`."""

    names: tuple[str, ...]
    numbers: np.ndarray
    text: dict[int, np.ndarray]  # Categories, by column. A missing one is "".

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + sum(column.nbytes for column in self.text.values())


def join_columns(pieces: Sequence[Columns]) -> Columns:
    text = {index: np.concatenate([piece.text[index] for piece in pieces]) for index in pieces[0].text}
    return Columns(pieces[0].names, np.concatenate([piece.numbers for piece in pieces]), text)


def is_frame(value: Any) -> bool:
    """Whether this is a pandas or Polars DataFrame, or an Arrow table."""
    return hasattr(value, "columns") and len(getattr(value, "shape", ())) == 2


def frame_names(frame: Any) -> tuple[str, ...]:
    names = tuple(map(as_text, frame.column_names if hasattr(frame, "column_names") else frame.columns))
    if (name := repeated(names)) is not None:
        raise InputError(f"two columns are named {name!r}")
    return names


def _pandas_as_arrow(column: Any, name: str) -> Any:
    import pyarrow as pa

    if hasattr(column, "cat") and hasattr(column.cat.categories, "closed"):  # From pandas.cut; named as in CSV.
        column = column.cat.rename_categories(list(map(str, column.cat.categories)))
    try:
        return pa.array(column.sparse.to_dense() if hasattr(column, "sparse") else column, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"the column {name} mixes types, or has one that cannot be used ({error})") from error


def as_arrow(frame: Any) -> Any:
    import pyarrow as pa

    if not hasattr(frame, "iloc"):
        return frame.to_arrow() if hasattr(frame, "to_arrow") else frame
    names = frame_names(frame)
    return pa.table([_pandas_as_arrow(one, name) for name, (_, one) in zip(names, frame.items(), strict=True)], names)


def is_vector(column: Any) -> bool:
    return hasattr(column.type, "value_field") and not hasattr(column.type, "key_field")


def is_text(column: Any) -> bool:
    return str(column.type) in ("string", "large_string", "string_view") or hasattr(column.type, "index_type")


def is_structured(column: Any) -> bool:
    """Whether its cells are lists, records or JSON."""
    return column.type.num_fields > 0 or str(column.type) == "extension<arrow.json>"


def describe_type(column: Any) -> str:
    return str(column.type).replace("extension<arrow.json>", "JSON objects")[:80]


def as_strings(column: Any) -> Any:
    """The column as Arrow strings, with "" for a missing value."""
    import pyarrow as pa

    try:
        return column.cast("large_string").fill_null("")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # Such as intervals, or bytes that are not UTF-8.
        return pa.chunked_array(
            [["" if cell is None else as_text(cell) for cell in column.to_pylist()]], "large_string"
        )


def column_text(column: Any) -> np.ndarray:
    return as_strings(column).to_numpy(zero_copy_only=False)


def column_numbers(column: Any, name: str) -> np.ndarray:
    """A typed Arrow column, shaped (rows, 1), or (rows, width) if each cell is a vector. A missing value is NaN."""
    import pyarrow as pa
    import pyarrow.compute as pc

    shape = (len(column), 1)
    if is_vector(column) and len(column):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        odd = lengths != lengths.max()
        if odd.any():
            row = np.argmax(odd)
            raise InputError(f"the column {name} has {lengths[row]} values in row {row}, and {lengths.max()} in others")
        shape = (len(column), lengths[0])
        column = pc.list_flatten(column)
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null
    if not any(is_kind(column.type) for is_kind in kinds):
        raise InputError(
            f"the column {name} holds {describe_type(column)}, which cannot be used; convert it or leave it out"
        )
    is_narrow = pa.types.is_floating(column.type) and column.type.bit_width < 64
    return column.cast("float32" if is_narrow else "float64", safe=False).to_numpy(zero_copy_only=False).reshape(shape)


def assemble(names: Sequence[str], parts: Sequence[np.ndarray]) -> Columns | np.ndarray:
    """Each part is a column's text, shaped (rows,), or its numbers. A lone column of vectors is a plain array."""
    if len(parts) == 1 and parts[0].shape[1:] > (1,):
        return parts[0]
    expanded: list[str] = []
    text = {}
    numbers = []
    for name, part in zip(names, parts, strict=True):
        if part.ndim == 1:
            text[len(expanded)] = part
            part = np.full((len(part), 1), np.nan, np.float32)
        expanded += [name] if part.shape[1] == 1 else [f"{name}[{index}]" for index in range(part.shape[1])]
        numbers.append(part)
    with np.errstate(over="ignore"):
        return Columns(tuple(expanded), np.concatenate(numbers, axis=1, dtype=np.float32), text)


def _arrow_part(column: Any, name: str) -> np.ndarray:
    return column_text(column) if is_text(column) else column_numbers(column, name)


def _pandas_part(column: Any, name: str) -> np.ndarray:
    """The usual kinds of column skip Arrow, whose conversions would take longer than predicting a row does."""
    values = column.values
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiub":
        return values[:, None]
    if hasattr(values, "codes") and values.categories.inferred_type == "string":
        return np.append(np.asarray(values.categories, object), "")[values.codes]  # A missing value has the code -1.
    return _arrow_part(_pandas_as_arrow(column, name), name)


def frame_columns(frame: Any) -> Columns | np.ndarray:
    names = frame_names(frame)
    kinds = set(getattr(frame, "dtypes", [None]))
    if all(str(kind).startswith(("float", "int", "uint")) for kind in kinds):  # Embeddings skip the walk over columns.
        return Columns(names, frame.to_numpy(np.float32), {})
    if hasattr(frame, "iloc"):
        return assemble(names, list(map(_pandas_part, (column for _, column in frame.items()), names)))
    return assemble(names, list(map(_arrow_part, as_arrow(frame).columns, names)))


def category_key(text: str) -> str:
    """Oslo, OSLO and "Oslo. " are one category."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def usual_spellings(texts: list[str]) -> dict[str, str]:
    """For each text, the commonest spelling of its category."""
    counts = collections.Counter(texts)
    by_key = {category_key(spelling): spelling for spelling, _ in reversed(counts.most_common())}
    return {text: by_key[category_key(text)] for text in counts}


def learn_categories(columns: Columns) -> tuple[Categories, ...]:
    categories: list[Categories] = [None] * len(columns.names)
    for index, text in columns.text.items():
        spellings = set(usual_spellings(text.tolist()).values())
        found = tuple(sorted(filter(category_key, spellings)))  # Blank text is a missing value.
        categories[index] = found
        is_mostly_unique = len(text) >= _ROWS_TO_SPOT_AN_ID and 2 * len(found) > len(text)
        if len(found) > MAX_CATEGORIES or is_mostly_unique:
            raise InputError(
                f"the feature {columns.names[index]} has {len(found):,} different values in {len(text):,} rows, so it "
                f"is an id or free text; leave it out, or give it as numbers or at most {MAX_CATEGORIES:,} categories"
            )
    return tuple(categories)


def _looks_recoded(codes: np.ndarray, categories: tuple[str, ...], is_open: bool) -> bool:
    """Whether far more of the values are new than were rare in calibration."""
    present = codes[~np.isnan(codes)]
    new = int(np.count_nonzero(present == categories.index(OTHER_CATEGORY)))
    if len(categories) == 1 or new < _FEW_NEW_VALUES:
        return False
    return new == len(present) if is_open else new > _MANY_NEW_VALUES * len(present)


@functools.lru_cache(maxsize=1024)
def _code_of_key(categories: tuple[str, ...]) -> dict[str, float]:
    return {"": np.nan} | {category_key(category): code for code, category in enumerate(categories)}


def _codes(text: np.ndarray, categories: tuple[str, ...], name: str, is_open: bool) -> np.ndarray:
    known = _code_of_key(categories)
    keys = {value: category_key(value) for value in set(text.tolist())}
    codes = {value: known.get(key, known.get(OTHER_CATEGORY, np.nan)) for value, key in keys.items()}
    unknown = sorted(value for value, key in keys.items() if key not in known)
    column = np.array([codes[value] for value in text.tolist()], np.float32)
    has_other = OTHER_CATEGORY in categories
    if unknown and (not has_other or _looks_recoded(column, categories, is_open)):
        taken_for = "rare" if has_other else "missing"
        shown = listing(unknown)
        warn(f"the feature {name} has categories that calibration did not, which count as {taken_for}: {shown}")
    return column


def _text_as_numbers(text: np.ndarray, name: str) -> np.ndarray:
    with contextlib.suppress(ValueError):
        return np.where(text == "", "nan", text).astype(np.float32)
    raise InputError(f"the feature {name} holds text, but must be numbers, as it was in calibration")


def _feature_order(found: tuple[str, ...], wanted: tuple[str, ...] | None) -> list[int]:
    if wanted is None:
        return list(range(len(found)))
    if len(found) == len(wanted):
        if (order := positions(found, wanted)) is not None:
            return order
        # feature_0, feature_1, ... and emb_0, emb_1, ... only count their columns.
        ours = counting_order(found)
        theirs = counting_order(wanted)
        if ours is not None and theirs is not None:
            return [ours[rank] for rank in np.argsort(theirs)]
    raise mismatch("features", found, wanted)


def feature_matrix(columns: Columns, schema: Schema) -> np.ndarray:
    """The schema's features in its order. A category is its index among the categories, and a missing value NaN."""
    order = _feature_order(columns.names, schema.feature_names)
    if order == sorted(order) and not columns.text and not any(schema.categories):
        return columns.numbers
    matrix = columns.numbers[:, order]
    for target, source in enumerate(order):
        name = columns.names[source]
        text = columns.text.get(source)
        categories = schema.categories[target] if schema.categories else None
        if categories is not None:
            if text is None:  # Categories such as 10 and 20 may have lost their type.
                text = text_array(["" if np.isnan(value) else as_text(value) for value in matrix[:, target].tolist()])
            matrix[:, target] = _codes(text, categories, name, name in schema.open_features)
        elif text is not None:
            matrix[:, target] = _text_as_numbers(text, name)
    return matrix


def untyped_columns(array: np.ndarray, names: tuple[str, ...]) -> Columns:
    """An array of mixed values, such as `frame.to_numpy()` gives, taken to have these columns."""
    if array.shape[1:] != (len(names),):
        raise InputError(f"features have shape {array.shape}, but the calibrator has the columns {listing(names)}")
    text = {
        index: text_array(["" if as_text(cell) in MISSING_AS_TEXT else as_text(cell) for cell in column.tolist()])
        for index, column in enumerate(array.T)
    }
    return Columns(names, np.full(array.shape, np.nan, np.float32), text)
