"""A fitted calibrator, as users hold it."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adats_jax.calibrators.contents import Contents
from adats_jax.calibrators.formats import adats
from adats_jax.calibrators.scaling import Scaler, calibrate
from adats_jax.calibrators.summary import Summary
from adats_jax.errors import InputError
from adats_jax.files.atomic import write_atomically
from adats_jax.outputs.arrays import is_traced
from adats_jax.outputs.checks import Rows, arrange
from adats_jax.runtime.sharding import map_arrays, map_rows

_PROBABILITIES, _TEMPERATURES = (0,), (1,)


@functools.partial(jax.jit, static_argnums=(0,))
def _predict(wanted: tuple[int, ...], scaler: Scaler, logits: Any, features: Any, keys: Any) -> list[jax.Array]:
    results = calibrate(scaler, logits, features, keys)
    return [results[index] for index in wanted]


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibrator:
    """An immutable pytree, made by `fit` or `load`.

    Attributes:
        summary: what the fit found; print it.
        num_classes: the number of classes.
        feature_width: the width of the features it was fitted with, or None.
        class_names: the classes in column order, if they were given.
    """

    _scaler: Scaler
    summary: Summary = _static()
    num_classes: int = _static()
    feature_width: int | None = _static(None)
    class_names: tuple[str, ...] | None = _static(None)

    @property
    def method(self) -> str:
        return self.summary.method

    @property
    def uses_features(self) -> bool:
        """Whether prediction needs features."""
        return self._scaler.uses_features

    @property
    def keeps_class(self) -> bool:
        """Whether the predicted class is always the classifier's own."""
        return self._scaler.keeps_class

    def __repr__(self) -> str:
        return f"<Calibrator for {self.num_classes} classes: {' '.join(str(self.summary).splitlines())}>"

    def predict_proba(
        self, logits: Any = None, features: Any = None, *, probabilities: Any = None, key: Any = None
    ) -> Any:
        """Calibrated float32 probabilities, shaped `(..., classes)`.

        Returns a NumPy array. Inside `jax.jit` it returns a JAX array, and checks shapes but not values.
        With a PRNG `key`, `adats-paper` samples its latent as the authors' release does.
        """
        rows = arrange(logits, probabilities, features, num_classes=self.num_classes)
        return predict(self, rows, key).reshape(*rows.leading, self.num_classes)

    def temperature(
        self, logits: Any = None, features: Any = None, *, probabilities: Any = None, key: Any = None
    ) -> Any:
        """The temperature of each row, shaped `(...)`. Takes what `predict_proba` takes."""
        rows = arrange(logits, probabilities, features, num_classes=self.num_classes)
        return predict(self, rows, key, _TEMPERATURES).reshape(rows.leading)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.adats` file, atomically."""
        write_atomically(path, adats.to_bytes(contents_of(self)))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX model with a free batch size, which serves without JAX."""
        from adats_jax.calibrators.formats.onnx import export

        export(contents_of(self), path)


def contents_of(calibrator: Calibrator) -> Contents:
    return Contents(*(getattr(calibrator, field.name) for field in dataclasses.fields(calibrator)))


def load(path: str | os.PathLike[str]) -> Calibrator:
    """Open a file written by `Calibrator.save` in this or any earlier release."""
    return Calibrator(*adats.read(path))


def check_widths(calibrator: Calibrator, num_classes: int, feature_width: int | None) -> None:
    if num_classes != calibrator.num_classes:
        raise InputError(
            f"the rows have {num_classes} classes, but the calibrator was fitted on {calibrator.num_classes}"
        )
    if feature_width is None and calibrator.uses_features:
        raise InputError(f"this calibrator needs features, {calibrator.feature_width} wide, and none were given")
    if feature_width is not None and calibrator.feature_width not in (None, feature_width):
        raise InputError(
            f"features are {feature_width} wide, but the calibrator was fitted on {calibrator.feature_width}"
        )


def _traced_logits(rows: Rows) -> jax.Array:
    scores = jnp.asarray(rows.scores, jnp.float32)
    if scores.shape[1] == 1:
        scores = jnp.concatenate([1 - scores if rows.are_probabilities else jnp.zeros_like(scores), scores], axis=1)
    return jnp.log(scores) if rows.are_probabilities else scores


def predict(calibrator: Calibrator, rows: Rows, key: Any = None, wanted: tuple[int] = _PROBABILITIES) -> Any:
    """The probabilities, or the temperatures, of flattened rows."""
    check_widths(calibrator, rows.num_classes, None if rows.features is None else rows.features.shape[1])
    if not calibrator.uses_features:
        rows = dataclasses.replace(rows, features=None)
    run = functools.partial(_predict, wanted, contents_of(calibrator).scaler)
    keys = None if key is None else jax.random.key_data(jax.random.split(key, rows.scores.shape[0]))

    def read(part: slice) -> tuple:
        return rows.logits(part), rows.checked_features(part), None if keys is None else np.asarray(keys)[part]

    if not is_traced(rows.scores, rows.features, keys):
        rows.refuse_probabilities_as_logits()
        # Under `jit`, results are traced even when the rows are constants. Asking first would slow every call.
        with contextlib.suppress(jax.errors.TracerArrayConversionError):
            return map_rows(run, read, len(rows), calibrator.num_classes + (calibrator.feature_width or 0))[0]
    return run(_traced_logits(rows), None if rows.features is None else jnp.asarray(rows.features, "float32"), keys)[0]


def predict_checked(calibrator: Calibrator, logits: np.ndarray, features: np.ndarray | None) -> list[np.ndarray]:
    """Probabilities and temperatures of rows that have been through the door."""
    check_widths(calibrator, logits.shape[1], None if features is None else features.shape[1])
    used = (logits, features if calibrator.uses_features else None, None)
    run = functools.partial(_predict, _PROBABILITIES + _TEMPERATURES, contents_of(calibrator).scaler)
    return map_arrays(run, used)
