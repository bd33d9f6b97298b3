"""A user's own method, given as a function that fits and returns a function that predicts."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adats_jax.calibrators.cross_validation.cross_fitting import fold_results, with_fold_results
from adats_jax.calibrators.scaling import Features, LogitMap, Logits, Scaler, Scaling, weights_record
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import is_traced
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.rows import arrange
from adats_jax.metrics.proper_scores import PROBABILITY_FLOOR
from adats_jax.numerics.softmax import centre
from adats_jax.runtime.forking import refuse_if_forked
from adats_jax.runtime.importing import describe_error
from adats_jax.runtime.records import float32

_CHECKED_ROWS = 4096  # A scaler is tried on this many, outside `jit`.


@contextlib.contextmanager
def _explaining(failure: str, hint: str = "") -> Iterator[None]:
    """Turn any error in the user's code into an `InputError` that says what failed, and on which line."""
    try:
        yield
    except Exception as error:  # It is the user's code.
        raise InputError(f"{failure} ({describe_error(error)}){hint}") from error


@weights_record
class OwnFunction(LogitMap, kind="own-function", takes_numpy=True):
    """The scaler around a user's function. Outside `jit` that gets NumPy arrays, so it may use any library."""

    function: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    method: str = dataclasses.field(metadata={"static": True})
    has_features: bool = dataclasses.field(metadata={"static": True})

    @property
    def uses_features(self) -> bool:
        return self.has_features

    @property
    def is_own_function(self) -> bool:
        return True

    def _traced(self, logits: Logits, features: Features | None) -> Logits:
        with _explaining(f"{self.method} must be written in jax.numpy to run under jit or to export"):
            probabilities = jnp.asarray(self.function(logits, features), jnp.float32)
        if probabilities.shape != logits.shape:  # One column, for class 1.
            probabilities = jnp.stack([1 - probabilities.reshape(-1), probabilities.reshape(-1)], axis=1)
        return jnp.log(jnp.maximum(probabilities, PROBABILITY_FLOOR))

    def mapped(self, logits: Logits, features: Features | None) -> Logits:
        if is_traced(logits, features):
            return self._traced(logits, features)
        with _explaining(f"{self.method} could not predict"):
            returned = self.function(np.array(logits), None if features is None else np.array(features, np.float32))
        wanted = f"the function that {self.method} returns must give probabilities of shape {logits.shape}"
        if returned is None:
            raise InputError(f"{wanted}, but gave None")
        try:
            probabilities = arrange(None, returned, None).probabilities(slice(None))
        except InputError as error:
            raise InputError(f"{wanted}, but its {error}") from error
        if probabilities.shape != logits.shape:
            hint = "; a fold may lack a rare class" if len(probabilities) == len(logits) else ""
            raise InputError(f"{wanted}, but gave {np.shape(returned)}{hint}")
        return float32(np.log(np.maximum(probabilities, PROBABILITY_FLOOR)))


def _accepts(function: Any, *arguments: Any, **keywords: Any) -> bool:
    """Whether `function` can be called with these arguments, going by its signature."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # Some compiled functions have no signature.
        pass
    return True


def _check_scaler(scaler: Scaler, method: str, rows: ClassifierOutputs) -> None:
    """Try a user's scaler on some rows, and say plainly if it breaks the contract of `Scaler`."""
    refuse_if_forked()
    logits = centre(jnp.asarray(rows.logits))
    name = f"the scaler of {method}"
    features = jnp.asarray(rows.features) if scaler.uses_features and rows.features is not None else None
    hint = ". It got no features: that needs rows that have them, and a uses_features that is True"
    with _explaining(f"{name} could not be called", hint if features is None else ""):
        scaling = scaler(logits, features, None)  # type: ignore[arg-type]
    if not isinstance(scaling, Scaling) or np.shape(scaling.temperature) != (len(logits),):
        raise InputError(f"{name} must return a Scaling whose temperature has the shape (rows,)")
    if not (np.isfinite(scaling.temperature) & (scaling.temperature > 0)).all():
        raise InputError(f"{name} gave a temperature that is not finite and above 0")
    if scaling.correction is None:
        return
    if np.shape(scaling.correction) != logits.shape or not np.isfinite(scaling.correction).all():
        raise InputError(f"{name} must give a correction that is finite, and shaped like the logits")


def _fit_rows(fit: Callable[..., Any], task: Task, rows: ClassifierOutputs, takes_weights: bool) -> Scaler:
    """Call the user's `fit` on these rows, and give what it returns as a scaler."""
    method = task.summary.method
    options = {"sample_weight": np.array(rows.weights)} if takes_weights else {}
    hint = ". The rows have no features" if rows.features is None else ""
    with _explaining(f"{method} could not be fitted", hint):
        # Copies, since a function may work in place.
        predict = fit(*jax.tree.map(np.array, (rows.logits, rows.labels, rows.features)), **options)
    if isinstance(predict, Scaler):
        _check_scaler(predict, method, rows.take(slice(_CHECKED_ROWS)))
        return predict
    if not _accepts(predict, None, None):
        raise InputError(f"{method} must return a function of (logits, features), but returned {predict!r:.80}")
    return OwnFunction(task.temperature, function=predict, method=method, has_features=rows.features is not None)


def _fit(fit: Callable[..., Any], task: Task) -> Fitted:
    has_weights = task.rows.clean.weights is not None
    takes_weights = has_weights and _accepts(fit, None, None, None, sample_weight=None)
    notes = []
    if has_weights and not takes_weights:
        notes.append(f"{task.summary.method} takes no sample_weight, so its fit ignores the weights.")
        warn(notes[0])
    # The sample favours rare classes. A function that gets no weights must see them at their own rate, so thin them.
    sample = task.sample.clean
    survives_thinning = np.random.default_rng(task.seed).random(len(sample)) < task.sampling_factors
    is_usable = takes_weights | survives_thinning

    def refit(rows: np.ndarray) -> Scaler:
        return _fit_rows(fit, task, sample.take(rows[is_usable[rows]]), takes_weights)

    held_out = fold_results(task, refit)
    # All rows come last, so that a function that reuses one estimator is not left with a fold's fit.
    scaler = _fit_rows(fit, task, task.rows.clean, takes_weights)
    return with_fold_results(task, task.fitted(scaler, *notes), held_out)


def fit_own(fit: Callable[..., Any], tasks: list[Task]) -> list[Fitted]:
    return [_fit(fit, task) for task in tasks]
