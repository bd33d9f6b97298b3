"""Running a calibrator's pure functions on rows: in checked chunks on the host, or whole under `jit`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adats_jax.calibrators.contents import Contents, Model, calibrate, row_novelty
from adats_jax.errors import InputError, warn
from adats_jax.outputs.arrays import is_traced
from adats_jax.outputs.names import listing
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.outputs.rows import Rows
from adats_jax.runtime.sharding import map_arrays, map_rows

PROBABILITIES, TEMPERATURES = 0, 1


@functools.partial(jax.jit, static_argnums=0)
def _predict(wanted: tuple[int, ...], model: Model, logits: Any, features: Any, keys: Any) -> list[Any]:
    results = calibrate(model, logits, features, keys)
    return [results[index] for index in wanted]


_novelty = jax.jit(row_novelty, static_argnames="have_size")


def _traced_logits(rows: Rows) -> Any:
    scores = jnp.asarray(rows.scores, jnp.float32)
    if rows.is_paired:
        scores = rows.paired(1 - scores if rows.are_probabilities else jnp.zeros_like(scores), scores)
    return jnp.log(scores) if rows.are_probabilities else scores


def _warn_of_new_gaps(contents: Contents, rows: Rows) -> None:
    encoding, schema = contents.preparation.encoding, contents.schema
    if encoding is None or rows.features is None or not (missing := np.isnan(rows.features).any(axis=0)).any():
        return
    missing[np.asarray(encoding.sources, int)] = False
    if missing.any():
        names = [name for name, is_new in zip(schema.feature_names or (), missing, strict=True) if is_new]
        warn(f"these features had no missing values in calibration, and now get their mean: {listing(names)}")


def _run(contents: Contents, function: Callable[..., Any], rows: Rows, keys: Any = None) -> Any:
    def read(part: slice) -> tuple:
        return rows.logits(part), rows.device_features(part), None if keys is None else np.asarray(keys)[part]

    if not is_traced(rows.scores, rows.features, keys, contents.encoded_summary):
        rows.refuse_probabilities_as_logits(expects_logits=not contents.schema.from_probabilities)
        _warn_of_new_gaps(contents, rows)
        # Under `jit`, results are traced even when the rows are constants. Asking first would slow every call.
        with contextlib.suppress(jax.errors.TracerArrayConversionError):
            return map_rows(function, read, len(rows), rows.num_classes + (rows.feature_width or 0))
    return function(
        _traced_logits(rows), None if rows.features is None else jnp.asarray(rows.features, "float32"), keys
    )


def needed_features(contents: Contents, model: Model, features: Any) -> Any:
    """The features if the model reads them, and otherwise None."""
    if not model.scaler.uses_features:
        return None
    if features is None:
        raise InputError(f"this calibrator needs features, {contents.schema.feature_width} wide, and none were given")
    return features


def predict(contents: Contents, model: Model, rows: Rows, key: Any = None, wanted: int = PROBABILITIES) -> Any:
    rows = dataclasses.replace(rows, features=needed_features(contents, model, rows.features))
    keys = None if key is None else jax.random.key_data(jax.random.split(key, rows.scores.shape[0]))
    return _run(contents, functools.partial(_predict, (wanted,), model), rows, keys)[0]


def predict_checked(contents: Contents, model: Model, outputs: ClassifierOutputs) -> list[np.ndarray]:
    """The probabilities and temperatures of rows that have been checked already."""
    arrays = outputs.logits, needed_features(contents, model, outputs.features), None
    return map_arrays(functools.partial(_predict, (PROBABILITIES, TEMPERATURES), model), arrays)


def novelty(contents: Contents, rows: Rows) -> Any:
    def function(logits: Any, features: Any, _: None) -> Any:
        return _novelty(
            contents.preparation, contents.reference, logits, features, have_size=not rows.are_probabilities
        )

    return _run(contents, function, rows if reads_features(contents) else dataclasses.replace(rows, features=None))


def reads_features(contents: Contents) -> bool:
    """Whether novelty does, when it is given them."""
    is_distrusted = contents.adjustment is not None and contents.adjustment.temperature_without_features is not None
    return contents.schema.feature_width is not None and not is_distrusted
