"""Running `prediction.answer` on rows: in checked chunks from the host, or whole under `jit`."""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adats_jax.calibrators.prediction import Model, answer
from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.scaling import LogitMap
from adats_jax.calibrators.state import State
from adats_jax.calibrators.thresholds import CONFIDENCE_LEVEL, Thresholds
from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import is_traced
from adats_jax.inputs.names import listing
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.runtime.chunks import chunk_results, join_chunks, serving_size

_answer = jax.jit(answer, static_argnames=("wanted", "are_raw_logits"))


def _thresholds_for(state: State, name: str, target: Any) -> Thresholds:
    _, thresholds = state.require_reference(f"a target {name}")
    if not is_traced(target) and not (isinstance(target, numbers.Real | jax.Array) and 0 < float(target) < 1):
        raise InputError(f"{name} is {target!r}, but must be a fraction such as 0.95")
    if state.adjustment is not None and state.tracked is None:
        warn(f"this calibrator was adapted to drift, which voids the promise of {name}; fit it again on new labels")
    return thresholds


def _set_threshold(state: State, coverage: Any, per_class: bool) -> Any:
    thresholds = _thresholds_for(state, "coverage", coverage)
    if state.tracked is not None and per_class:
        warn("a tracker keeps no promise for each class, so these are the thresholds of the fit, which drift voids")
    elif state.tracked is not None:
        held = state.tracked.coverage
        if not is_traced(coverage, held) and abs(float(coverage) - float(held)) > 1e-6:
            warn(f"this calibrator's tracker holds a coverage of {float(held):.6g}; that of {coverage} is no promise")
        with jax.ensure_compile_time_eval():
            return state.tracked.for_coverage(coverage)
    with jax.ensure_compile_time_eval():
        threshold = thresholds.for_coverage(coverage, state.schema.num_classes, bool(per_class))
    if not is_traced(threshold) and (unbounded := int(np.sum(np.asarray(threshold) == 0))):
        which = f"{unbounded} of the classes, so these are" if per_class else "that, so every class is"
        warn(
            f"a coverage of {coverage} needs more independent calibration rows than there were for {which} in every set"
        )
    return threshold


def _accept_threshold(state: State, accuracy: Any) -> Any:
    thresholds = _thresholds_for(state, "accuracy", accuracy)
    with jax.ensure_compile_time_eval():
        threshold = (state.tracked or thresholds).for_accuracy(accuracy)
    if not is_traced(threshold) and np.isinf(np.asarray(threshold)):
        source, most = "calibration rows", float(np.asarray(thresholds.accuracy).max())
        if state.tracked is not None:
            source, most = "tracker's labels", state.tracked.highest_accuracy
        warn(
            f"no threshold reaches an accuracy of {accuracy} with {CONFIDENCE_LEVEL:.0%} confidence, so nothing is "
            f"accepted. The most that the {source} can promise is {most:.4f}; lower the target, or add independent rows"
        )
    return threshold


def _traced_logits(rows: UncheckedRows) -> jax.Array:
    scores = jnp.asarray(rows.scores, jnp.float32)
    if rows.is_paired:
        scores = rows.paired(1 - scores if rows.are_probabilities else jnp.zeros_like(scores), scores)
    return jnp.log(scores) if rows.are_probabilities else scores


def _warn_of_new_missing_values(state: State, rows: UncheckedRows) -> None:
    encoding, schema = state.preprocessing.encoding, state.schema
    if encoding is None or rows.features is None or not (missing := np.isnan(rows.features).any(axis=0)).any():
        return
    missing[np.asarray(encoding.sources, int)] = False
    if missing.any():
        names = [name for name, is_new in zip(schema.feature_names or (), missing, strict=True) if is_new]
        warn(f"these features had no missing values in calibration, and now get their mean: {listing(names)}")


def _with_mapped(
    read: Callable[[slice], tuple], preprocessing: Preprocessing, scaler: LogitMap
) -> Callable[[slice], tuple]:
    def read_and_map(part: slice) -> tuple:
        logits, features, keys = read(part)
        own = None if features is None or not scaler.uses_features else features.astype(np.float32)
        return logits, features, keys, scaler.mapped(*jax.tree.map(np.asarray, preprocessing)(logits, own))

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
        """Novelty reads features if it is given them, and does without otherwise."""
        reference = self.model.reference
        has_landmarks = reference is not None and reference.novelty.landmarks is not None
        return self.needs_features or (has_landmarks and not self.state.distrusts_features)

    def _features(self, features: Any) -> Any:
        if features is None and self.needs_features:
            raise InputError(
                f"this calibrator needs features, {self.state.schema.feature_width} wide, and none were given"
            )
        return features if self.reads_features else None

    def _in_chunks(
        self, read: Callable[[slice], tuple], rows: int, logits: int, features: int | None, are_raw: bool
    ) -> dict[str, np.ndarray]:
        """`logits` and `features` are how many a row has."""
        width = logits * self.model.softmaxes + (features or 0)
        model, scaler = self.model, self.model.scaler
        if isinstance(scaler, LogitMap) and scaler.runs_on_host:
            model = model._replace(scaler=scaler.without_function())
            read = _with_mapped(read, model.preprocessing, scaler) if model.calibrates_for(self.wanted) else read
        function = functools.partial(_answer, model, wanted=self.wanted, are_raw_logits=are_raw)
        answers = join_chunks(chunk_results(function, read, rows, serving_size(rows, width)), rows)
        return {name: answers[name] for name in self.wanted}

    def on_checked(self, outputs: ClassifierOutputs) -> dict[str, np.ndarray]:
        features = self._features(outputs.features)

        def read(part: slice) -> tuple:
            return outputs.logits[part], None if features is None else features[part], None

        return self._in_chunks(read, len(outputs), outputs.logits[0].size, outputs.feature_width, True)

    def __call__(self, rows: UncheckedRows, key: jax.Array | None = None) -> dict[str, Any]:
        """The answers, with the leading axes that the rows came with."""
        rows = dataclasses.replace(rows, features=self._features(rows.features))
        keys = None if key is None else jax.random.key_data(jax.random.split(key, rows.scores.shape[0]))
        are_raw, answers = not rows.are_probabilities or self.model.reference is None, None

        def read(part: slice) -> tuple:
            return rows.logits(part), rows.device_features(part), None if keys is None else np.asarray(keys)[part]

        if not is_traced(rows.scores, rows.features, keys, self.state.summary.counts):
            rows.refuse_probabilities_as_logits(expects_logits=not self.state.schema.from_probabilities)
            _warn_of_new_missing_values(self.state, rows)
            # Inside `jit`, results are traced even when the rows are constants. Then they are computed whole, below.
            with contextlib.suppress(jax.errors.TracerArrayConversionError):
                answers = self._in_chunks(read, len(rows), rows.num_classes, rows.feature_width, are_raw)
        if answers is None:
            features = None if rows.features is None else jnp.asarray(rows.features, jnp.float32)
            answers = _answer(
                self.model, _traced_logits(rows), features, keys, wanted=self.wanted, are_raw_logits=are_raw
            )
        return {name: answers[name].reshape(*rows.leading, *answers[name].shape[1:]) for name in self.wanted}


def make_predictor(
    state: State, *wanted: str, coverage: Any = None, per_class: bool = False, accuracy: Any = None
) -> Predictor:
    """`wanted` are as for `answer`. `prediction_set` needs a `coverage`, and `accepted` an `accuracy`."""
    model = state.model
    if "novelty" in wanted:
        model = model._replace(reference=state.require_reference("novelty")[0])
    if "prediction_set" in wanted:
        model = model._replace(set_threshold=_set_threshold(state, coverage, per_class))
    if "accepted" in wanted:
        model = model._replace(accept_threshold=_accept_threshold(state, accuracy))
    if state.thresholds is not None and state.tracked is None and ("prediction_set" in wanted or "accepted" in wanted):
        model = model._replace(threshold_temperature=state.thresholds.temperature)
    return Predictor(state, model, wanted)


def optional_answers(novelty: bool, coverage: float | None, accuracy: float | None) -> list[str]:
    """The answers that the options of `export_onnx` and `adats apply` add."""
    asked = {"prediction_set": coverage is not None, "accepted": accuracy is not None, "novelty": novelty}
    return [name for name, is_asked in asked.items() if is_asked]
