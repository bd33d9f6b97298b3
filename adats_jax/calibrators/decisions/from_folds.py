"""Step 3 of a fit: from a method's out-of-fold probabilities to the thresholds of its decisions."""

from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.cross_validation.cross_fitting import scaler_results
from adats_jax.calibrators.cross_validation.out_of_fold import AllClasses, OutOfFold, one_temperature_results
from adats_jax.calibrators.decisions.flags import Flags, fit_flags
from adats_jax.calibrators.decisions.thresholds import Thresholds, fit_label_thresholds, fit_thresholds
from adats_jax.calibrators.methods import DEFAULT_METHOD
from adats_jax.calibrators.scaling import LogitMap, OneTemperature
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.inputs.dependence.independence import input_codes
from adats_jax.limits import MAX_FLAGGED_CLASSES


class DecisionRules(NamedTuple):
    thresholds: Thresholds | None  # For `predict_set` and `accept`.
    flags: Flags | None  # For `flag`.
    bias_note: str | None  # If the probabilities have a class bias that the method was not allowed to mend.


class _Evidence(NamedTuple):
    """The out-of-fold results that thresholds are set by."""

    results: OutOfFold
    temperature: np.ndarray  # It gives every class's probability, if the results do not hold those.
    are_own: bool  # False if the method has no such results, and those of one temperature stand in.


def _results_to_decide_by(task: Task, fitted: Fitted) -> _Evidence:
    if fitted.held_out is not None:
        return _Evidence(fitted.held_out, task.temperature, are_own=True)
    if not isinstance(fitted.scaler, OneTemperature):
        return _Evidence(task.baseline, task.temperature, are_own=False)
    temperature = np.asarray(fitted.scaler.temperature)
    if np.array_equal(temperature, task.temperature):
        return _Evidence(task.baseline, task.temperature, are_own=True)
    return _Evidence(one_temperature_results(task.sample.clean, temperature), temperature, are_own=True)


def _bias_note(fitted: Fitted, finding: str, are_own: bool) -> str:
    subject = fitted.summary.method if are_own and not isinstance(fitted.scaler, OneTemperature) else "One temperature"
    return (
        f"{subject} leaves the probabilities biased: it {finding}. A method that keeps the predicted class cannot "
        f"correct that, but the default method, {DEFAULT_METHOD}, can: fit again with it."
    )


def fit_decisions(task: Task, fitted: Fitted, notes_bias: bool) -> DecisionRules:
    """The thresholds of a fit. If it `notes_bias`, this also tests a fit that keeps the class for a class bias."""
    clean = task.sample.clean
    results, temperature, are_own = _results_to_decide_by(task, fitted)
    every_class = AllClasses.of(results, clean, temperature)

    flags = None
    if clean.num_classes <= MAX_FLAGGED_CLASSES:
        # A step function, such as isotonic regression, may tie rows in the final fit that the folds kept apart.
        may_be_step_function = are_own and isinstance(fitted.scaler, LogitMap) and not fitted.scaler.uses_features
        final = None
        if may_be_step_function:
            final = scaler_results(fitted.scaler, clean.take(every_class.rows)).probabilities
        flags = fit_flags(every_class, input_codes(clean)[every_class.rows], task.owners.size, final)

    thresholds = None
    if not clean.multilabel:
        # The classes that had a probability of 0 all get the same floor.
        has_ties = task.preprocessing.floor is not None and clean.num_classes > 2
        thresholds = fit_thresholds(results, clean, None if are_own else temperature, task.owners.size, has_ties)
    elif flags is not None:
        thresholds = fit_label_thresholds(every_class, task.owners.size)

    bias_note = None
    if notes_bias and fitted.scaler.keeps_class and task.has_mistakes:
        bias = every_class.bias(clean.positive)
        if bias.worst is not None:
            bias_note = _bias_note(fitted, bias.finding(clean.class_names), are_own)
    return DecisionRules(thresholds, flags, bias_note)
