"""Running `prediction.answer` on rows: in checked chunks from the host, or whole under `jit`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adats_jax.calibrators.look_up import Request, model_for
from adats_jax.calibrators.prediction import Model, answer
from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.scaling import LogitMap
from adats_jax.calibrators.state import State
from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import is_traced
from adats_jax.inputs.names import listing
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.runtime.chunks import chunk_results, join_chunks, serving_size

_answer = jax.jit(answer, static_argnames=("wanted", "are_raw_logits"))
# It has no counts, so that Python shows it once and not on every call.
_MISMATCHED = (
    "in some rows the features do not belong with the logits, as after the classifier was trained again. Those rows "
    "get only one temperature, and sets and thresholds promise nothing for them. Fit a new calibrator, or check "
    "that the features come from the same network and in the same order"
)


def _traced_logits(rows: UncheckedRows) -> jax.Array:
    """The rows' logits inside `jit`, where their values cannot be checked."""
    scores = jnp.asarray(rows.scores, jnp.float32)
    if rows.is_paired:  # Each score is for "yes", and needs one for "no" beside it.
        no = 1 - scores if rows.are_probabilities else jnp.zeros_like(scores)
        scores = rows.paired(no, scores)
    return jnp.log(scores) if rows.are_probabilities else scores


def _warn_of_new_missing_values(state: State, rows: UncheckedRows) -> None:
    encoding = state.preprocessing.encoding
    schema = state.schema
    if encoding is None or rows.features is None:
        return
    missing = np.isnan(rows.features).any(axis=0)
    if not missing.any():
        return
    missing[np.asarray(encoding.sources, int)] = False  # These columns have indicators.
    if missing.any():
        names = [name for name, is_new in zip(schema.feature_names or (), missing, strict=True) if is_new]
        warn(
            "these features had no missing values in calibration, so each missing one is replaced by the feature's "
            f"mean: {listing(names)}"
        )


def _with_mapped(
    read: Callable[[slice], tuple], preprocessing: Preprocessing, scaler: LogitMap
) -> Callable[[slice], tuple]:
    """Extend `read` to run a user's Python function on each chunk, since that cannot run inside `jit`."""

    def read_and_map(part: slice) -> tuple:
        logits, features, keys = read(part)
        used_features = None
        if features is not None and scaler.uses_features:
            used_features = features.astype(np.float32)
        on_host = jax.tree.map(np.asarray, preprocessing)
        mapped = scaler.mapped(*on_host(logits, used_features))
        return logits, features, keys, mapped

    return read_and_map


class Predictor(NamedTuple):
    """A calibrator with its thresholds looked up, ready to give the `wanted` answers for any number of rows."""

    state: State
    model: Model
    wanted: tuple[str, ...]

    @property
    def needs_features(self) -> bool:
        return self.model.uses_features and self.model.calibrates_for(self.wanted)

    @property
    def reads_features(self) -> bool:
        """Whether features are used when given. Novelty uses them if it can, but does not need them."""
        reference = self.model.reference
        has_landmarks = reference is not None and reference.novelty.landmarks is not None
        return self.needs_features or (has_landmarks and not self.state.distrusts_features)

    @property
    def flagged_class(self) -> int | str | None:
        """The class that the answer `flagged` marks, if it is wanted and is of one class."""
        if self.model.flag_class is None:
            return None
        column = int(np.argmax(self.model.flag_class))
        return dataclasses.replace(self.state.schema, positive=column).positive_label

    def _features(self, features: Any) -> Any:
        if features is None and self.needs_features:
            raise InputError(
                f"this calibrator needs features, {self.state.schema.feature_width} for each row, and none were given"
            )
        return features if self.reads_features else None

    def _in_chunks(
        self,
        model: Model,
        read: Callable[[slice], tuple],
        rows: int,
        logit_width: int,
        feature_width: int | None,
        are_raw: bool,
    ) -> dict[str, np.ndarray]:
        """The answers in NumPy. `read` gives the logits, features and keys of a slice of the rows."""
        width = logit_width * self.model.softmaxes + (feature_width or 0)
        scaler = model.scaler
        if isinstance(scaler, LogitMap) and scaler.runs_on_host:
            model = model._replace(scaler=scaler.without_function())
            if model.calibrates_for(self.wanted):
                read = _with_mapped(read, model.preprocessing, scaler)
        checks = ("mismatched",) if model.head is not None and self.needs_features else ()
        function = functools.partial(_answer, model, wanted=self.wanted + checks, are_raw_logits=are_raw)
        answers = join_chunks(chunk_results(function, read, rows, serving_size(rows, width)), rows)
        if checks and answers["mismatched"].any():
            warn(_MISMATCHED)
        return {name: answers[name] for name in self.wanted}

    def on_checked(self, outputs: ClassifierOutputs) -> dict[str, np.ndarray]:
        """The answers for rows that have been checked already."""
        features = self._features(outputs.features)

        def read(part: slice) -> tuple:
            return outputs.logits[part], None if features is None else features[part], None

        return self._in_chunks(
            self.model, read, len(outputs), outputs.logits[0].size, outputs.feature_width, are_raw=True
        )

    def __call__(self, rows: UncheckedRows, key: jax.Array | None = None) -> dict[str, Any]:
        """The answers, with the leading axes that the rows came with."""
        model = self.model
        if model.head is not None:
            model = model._replace(head=self.state.head_for(rows.are_probabilities))
        rows = dataclasses.replace(rows, features=self._features(rows.features))
        keys = None if key is None else jax.random.key_data(jax.random.split(key, rows.scores.shape[0]))
        are_raw = not rows.are_probabilities or self.model.reference is None
        answers = None

        def read(part: slice) -> tuple:
            chunk_keys = None if keys is None else np.asarray(keys)[part]
            return rows.logits(part), rows.device_features(part), chunk_keys

        if not is_traced(rows.scores, rows.features, keys, self.state.summary.counts):
            rows.refuse_probabilities_as_logits(expects_logits=not self.state.schema.from_probabilities)
            _warn_of_new_missing_values(self.state, rows)
            # Inside `jit`, results are traced even when the rows are constants. Then they are computed whole, below.
            with contextlib.suppress(jax.errors.TracerArrayConversionError):
                answers = self._in_chunks(model, read, len(rows), rows.num_classes, rows.feature_width, are_raw)
        if answers is None:
            features = None if rows.features is None else jnp.asarray(rows.features, jnp.float32)
            answers = _answer(model, _traced_logits(rows), features, keys, wanted=self.wanted, are_raw_logits=are_raw)
        return {name: answers[name].reshape(*rows.leading, *answers[name].shape[1:]) for name in self.wanted}


def make_predictor(state: State, *wanted: str, **options: Any) -> Predictor:
    """A predictor of the `wanted` outputs of `answer`, and of any that the `options`, a `Request`'s fields, ask for."""
    request = Request(**options)
    wanted = tuple(dict.fromkeys([*wanted, *request.answers]))  # Each once, in order.
    return Predictor(state, model_for(state, wanted, request), wanted)
