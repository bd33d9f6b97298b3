"""Running `prediction.answer` on rows: NumPy's in NumPy, in checked chunks, and JAX's on their device."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from adats_jax.calibrators.reference.novelty import WIDTH_OF_NOVELTY
from adats_jax.calibrators.serving.in_jax import answer_in_jax
from adats_jax.calibrators.serving.look_up import Request, model_for
from adats_jax.calibrators.serving.prediction import Model, answer
from adats_jax.calibrators.state import State
from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import is_traced
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.names import listing
from adats_jax.runtime.chunks import join_chunks, row_slices
from adats_jax.runtime.records import by_columns, is_jax
from adats_jax.runtime.threads import on_all_cores

_CHUNK_VALUES = 2**21  # 8 MiB of float32. In a smaller chunk, Python's own time for some 300 operations would show.
_COPIES_OF_LOGITS = 8  # About this many arrays of their shape are held at once.
_MOST_CHUNK_ROWS = 16_384
# It has no counts, so that Python shows it once and not on every call.
_MISMATCHED = (
    "in some rows the features do not belong with the logits, as after the classifier was trained again. Those rows "
    "get only one temperature, and sets and thresholds promise nothing for them. Fit a new calibrator, or check "
    "that the features come from the same network and in the same order"
)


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

    def model_for_scores(self, are_probabilities: bool) -> Model:
        if self.model.head is None:
            return self.model
        return self.model._replace(head=self.state.head_for(are_probabilities))

    def _features(self, features: Any) -> Any:
        if features is None and self.needs_features:
            raise InputError(
                f"this calibrator needs features, {self.state.schema.feature_width} for each row, and none were given"
            )
        return features if self.reads_features else None

    @property
    def _with_check(self) -> tuple[str, ...]:
        """The wanted answers, and `mismatched` if the model can tell."""
        return (*self.wanted, "mismatched") if self.model.head is not None and self.needs_features else self.wanted

    def _wanted_of(self, answers: dict[str, Any]) -> dict[str, Any]:
        if "mismatched" in answers:
            is_mismatched = answers["mismatched"].any()
            if not is_traced(is_mismatched) and is_mismatched:
                warn(_MISMATCHED)
        return {name: answers[name] for name in self.wanted}

    def _chunk_rows(self) -> int:
        schema = self.state.schema
        width = _COPIES_OF_LOGITS * schema.num_classes * self.model.softmaxes
        if self.reads_features:
            encoding = self.model.preprocessing.encoding
            width += (schema.feature_width or 0) + (0 if encoding is None else len(encoding.codes))
        if self.model.reference is not None:
            width += WIDTH_OF_NOVELTY
        return max(1, min(_CHUNK_VALUES // width, _MOST_CHUNK_ROWS))

    def _in_numpy(self, model: Model, read: Callable[[slice], tuple], rows: int, are_raw: bool) -> dict[str, Any]:
        """`read` gives the logits, features and keys of a slice of the rows."""
        wanted = self._with_check

        def on_chunk(part: slice) -> dict[str, Any]:
            logits, features, keys = read(part)
            # The layout sets the order of sums, so a DataFrame would otherwise round unlike an array.
            features = None if features is None else np.ascontiguousarray(features)
            with np.errstate(all="ignore"):  # A masked class is -inf on purpose.
                return answer(model, by_columns(logits), features, keys, wanted=wanted, are_raw_logits=are_raw)

        parts = list(row_slices(rows, self._chunk_rows())) or [slice(0, 0)]
        results = on_all_cores(on_chunk, parts) if model.scaler.suits_threads else map(on_chunk, parts)
        return self._wanted_of(join_chunks(zip(parts, results, strict=True), rows))

    def on_checked(self, outputs: ClassifierOutputs) -> dict[str, np.ndarray]:
        """The answers for rows that have been checked already."""
        features = self._features(outputs.features)

        def read(part: slice) -> tuple:
            return outputs.logits[part], None if features is None else features[part], None

        return self._in_numpy(self.model, read, len(outputs), are_raw=True)

    def _check_as_a_whole(self, rows: UncheckedRows) -> None:
        """The checks of NumPy rows that are not made as each chunk is read."""
        rows.refuse_probabilities_as_logits(expects_logits=not self.state.schema.from_probabilities)
        _warn_of_new_missing_values(self.state, rows)

    def _check_on_host(self, rows: UncheckedRows) -> None:
        """Check a copy of JAX rows, so that a fault gets the message that it would get in NumPy."""
        scores, features = jax.device_get((rows.scores, rows.features))
        copy = dataclasses.replace(rows, scores=scores, features=features)
        self._check_as_a_whole(copy)
        copy.logits(slice(None))
        copy.checked_features(slice(None))

    def __call__(self, rows: UncheckedRows, key: jax.Array | None = None) -> dict[str, Any]:
        """The answers, with the leading axes that the rows came with."""
        model = self.model_for_scores(rows.are_probabilities)
        are_jax = is_jax(rows.scores, rows.features)  # Features count even if they are not read.
        rows = dataclasses.replace(rows, features=self._features(rows.features))
        keys = None if key is None else jax.random.key_data(jax.random.split(key, rows.scores.shape[0]))
        are_raw = not rows.are_probabilities or model.reference is None

        def read(part: slice) -> tuple:
            return rows.logits(part), rows.checked_features(part), None if keys is None else keys[part]

        if are_jax or is_traced(self.state.summary.counts, keys, *model):
            answers, look_sound = answer_in_jax(model, rows, keys, self._with_check, are_raw)
            if not is_traced(look_sound) and not look_sound:
                self._check_on_host(rows)
            answers = self._wanted_of(answers)
        else:
            self._check_as_a_whole(rows)
            answers = self._in_numpy(model, read, len(rows), are_raw)
        return {name: one.reshape(*rows.leading, *one.shape[1:]) for name, one in answers.items()}


def make_predictor(state: State, *wanted: str, **options: Any) -> Predictor:
    """A predictor of the `wanted` outputs of `answer`, and of any that the `options`, a `Request`'s fields, ask for."""
    state = state.for_serving
    # A target may be one of JAX's scalars, which would take NumPy rows to the device.
    request = Request(**{name: jax.device_get(value) if is_jax(value) else value for name, value in options.items()})
    wanted = tuple(dict.fromkeys([*wanted, *request.answers]))  # Each once, in order.
    return Predictor(state, model_for(state, wanted, request), wanted)
