"""Fitting `adats` and `adats-fused`, which are kept only if they beat one temperature out of fold, and `auto`.

docs/methods.md has the formulas, in the order of the steps here.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from adats_jax.calibrators.folds import MIN_BLOCKS, fold_blocks
from adats_jax.calibrators.methods import DEFAULT_METHOD, FUSED_METHOD
from adats_jax.calibrators.methods.adaptive.model import (
    StackedPosterior,
    StackedTemperature,
    from_stack,
    nearest_factor,
    tempered_logs,
)
from adats_jax.calibrators.methods.adaptive.perturbation import Perturbation, fit_detector, mixed, with_severity
from adats_jax.calibrators.methods.adaptive.pooling import MAX_COLUMNS, Pooling
from adats_jax.calibrators.methods.adaptive.stack import CrossFittedStack, Predictors, fit_stack
from adats_jax.calibrators.methods.adaptive.stacking_set import StackingSet, build_stacking_set
from adats_jax.calibrators.methods.baselines.linear import fit_vector
from adats_jax.calibrators.out_of_fold import OutOfFold, one_temperature_results, row_results
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.errors import InputError
from adats_jax.limits import MAX_FLAGGED_CLASSES
from adats_jax.numerics.effective_size import effective_size, errors_for_95_percent, standard_error
from adats_jax.numerics.softmax import Logits, scale
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import AnyArray, float32

_MIN_MISTAKES = 25  # Some three for each weight of the stack. With fewer, a lucky fit can do real harm.
# The gain must be over 1 + 300 / n standard errors, and 3.5 at most. With few rows a handful of mistakes decides the
# gain, and its standard error is then too small. Chosen on the calibration rows of the sets in docs/results.md.
_EXTRA_ERRORS_TIMES_SIZE, _MOST_ERRORS = 300, 3.5
_PRIOR_LOG_ODDS, _BISECTIONS = (-5.0, 3.0), 7  # From a gate that is nearly always shut to one nearly always open.
# With augmented rows, clean rows may end up as far behind one temperature as they were ahead. These two bounds on that
# are shares of its NLL, and were set on cifar10-resnet20's corruptions.
_LEAST_COST = 0.002  # This much is spent even if there was no gain.
_MOST_LOSS = 0.01


class _Gain(NamedTuple):
    """The share of one temperature's NLL that was saved, and its standard error."""

    value: float
    error: float


def _tempered_results(
    temperature: AnyArray, pooling: Pooling | None, logits: Logits, labels: AnyArray, correction: Logits
) -> tuple:
    logs = tempered_logs(temperature, logits)
    correction = from_stack(pooling, correction, logs)
    results = row_results(scale(logs, 1 / nearest_factor(logs, correction, stop_early=True)), labels)
    return results, None if pooling is not None else (logs + correction).argmax(axis=-1) != logs.argmax(axis=-1)


def _fused_results(
    temperature: AnyArray, pooling: Pooling | None, logits: Logits, labels: AnyArray, correction: Logits
) -> tuple:
    logs = tempered_logs(temperature, logits)
    return row_results(logs + from_stack(pooling, correction, logs), labels), None


@dataclasses.dataclass(frozen=True)
class _CrossValidation:
    """Scores the stacking set's rows. `copy` is 0 for the clean rows, and counts their perturbed copies from 1."""

    task: Task
    stacking: StackingSet
    keeps_class: bool
    is_memorised: np.ndarray  # For each row of the task's sample. Remembering an input is claimed as no gain.

    def baseline(self, copy: int = 0) -> OutOfFold:
        if copy == 0:
            return self.task.baseline.take(self.stacking.rows)
        results = one_temperature_results(self.task.sample.copies[copy - 1], self.task.temperature)
        return results.take(self.stacking.rows)

    def results(self, correction: AnyArray, copy: int = 0) -> OutOfFold:
        """Of the method, given each row's out-of-fold correction."""
        outputs, rows = (self.task.sample.clean, *self.task.sample.copies)[copy], self.stacking.rows
        function = Partial(
            _tempered_results if self.keeps_class else _fused_results, self.task.temperature, self.stacking.pooling
        )
        results, is_held = map_rows(function, outputs.logits, outputs.labels[rows], correction, rows=rows)
        return OutOfFold(rows, *results)._replace(sampling_factors=self.stacking.sampling_factors, is_held=is_held)

    def gain(self, baseline_nll: np.ndarray, nll: np.ndarray) -> _Gain:
        weights = self.stacking.weights
        saved = (baseline_nll - nll) / max(np.average(baseline_nll, weights=weights), 1e-12)
        saved[self.is_memorised[self.stacking.rows]] = 0
        return _Gain(float(np.average(saved, weights=weights)), standard_error(saved, weights, self.stacking.units))


def _fit_perturbation(
    validation: _CrossValidation, clean_stack: CrossFittedStack, baseline: OutOfFold
) -> tuple[Perturbation, list[OutOfFold]]:
    """Fit the detector and the second stack. Also returns the results on the clean rows and on each copy."""
    stacking, folds = validation.stacking, validation.stacking.folds
    logs = [one.logs for one in stacking.inputs]
    projected = [one.projected for one in stacking.inputs if one.projected and validation.task.store_features]
    detector, log_odds = fit_detector(logs, projected, stacking.weights, stacking.blocks, folds)
    predictors = [with_severity(one.predictors, odds) for one, odds in zip(stacking.inputs, log_odds, strict=True)]
    copies = len(logs) - 1
    joined: Predictors = {name: np.concatenate([one[name] for one in predictors[1:]]) for name in predictors[0]}
    labels, weights = np.tile(stacking.labels, (copies, 1)), np.tile(stacking.weights / copies, copies)
    perturbed_stack = fit_stack(np.concatenate(logs[1:]), joined, labels, weights, np.tile(folds, copies))
    if_clean, if_perturbed = (
        [one.out_of_fold(own, folds) for own in predictors] for one in (clean_stack, perturbed_stack)
    )

    def results(prior: float, copy: int = 0) -> OutOfFold:
        return validation.results(mixed(if_clean[copy], if_perturbed[copy], log_odds[copy] + float32(prior)), copy)

    # Bisect for the largest prior log-odds of perturbation at which the gain on clean rows stays above `least_gain`.
    clean_gain = validation.gain(baseline.nll, results(-np.inf).nll).value
    least_gain = min(clean_gain - _LEAST_COST, max(-clean_gain, -_MOST_LOSS))
    low, high = _PRIOR_LOG_ODDS
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        gain = validation.gain(baseline.nll, results(middle).nll).value
        low, high = (middle, high) if gain > least_gain else (low, middle)
    each = [results(low, copy) for copy in range(copies + 1)]
    return Perturbation(detector, perturbed_stack.whole, float32(low)), each


def _why_too_few(task: Task, blocks: np.ndarray) -> str | None:
    clean = task.sample.clean
    if (groups := blocks.max() + 1) < MIN_BLOCKS <= len(clean):
        return (
            f"The rows form only {groups} independent groups, too few to check a gain on. Copies of a row are one "
            "group, and so are the rows under one index of a leading axis, unless groups= says otherwise"
        )
    if np.sum(clean.logits.argmax(axis=-1) != clean.labels) < _MIN_MISTAKES:
        return f"Under {_MIN_MISTAKES} mistakes are too few to learn from"
    return None


def _stacked(task: Task, blocks: np.ndarray) -> tuple[StackingSet, CrossFittedStack]:
    """`adats` and `adats-fused` have these in common, so a comparison of the two works them out once."""
    key = "stack", len(task.sample.copies)
    if key not in task.cache:
        stacking = build_stacking_set(task, blocks)
        logs, predictors, _ = stacking.inputs[0]
        task.cache[key] = stacking, fit_stack(logs, predictors, stacking.labels, stacking.weights, stacking.folds)
    return task.cache[key]


def _fall_back(task: Task, kind: type[StackedTemperature], reason: str, *notes: str, **findings: Any) -> Fitted:
    """To one temperature; or for `adats-fused`, if that is biased, to a slope and a bias for each class."""
    clean = task.sample.clean
    may_rescale = kind is StackedPosterior and not clean.multilabel and clean.num_classes <= MAX_FLAGGED_CLASSES
    if not may_rescale or task.bias().worst is None:
        return task.fall_back(*notes, f"{reason}, so it fell back to one temperature.", **findings)
    (fitted,) = fit_vector([task])
    note = f"{reason}, and one temperature is biased, so it fell back to the method vector."
    return fitted._replace(summary=dataclasses.replace(fitted.summary, notes=(*fitted.summary.notes, *notes, note)))


def _fit(task: Task, kind: type[StackedTemperature]) -> Fitted:
    clean = task.sample.clean
    assert clean.groups is not None
    if clean.multilabel and clean.num_classes > MAX_COLUMNS:
        raise InputError(f"{task.summary.method} takes up to {MAX_COLUMNS:,} labels; use the method temperature")
    blocks, is_memorised = fold_blocks(clean, clean.groups)
    if reason := _why_too_few(task, blocks):
        return _fall_back(task, kind, reason)
    stacking, stack = _stacked(task, blocks)
    notes = [] if task.projection is not None else ["No features were given, so it works from the logits alone."]
    if len(stacking.rows) < len(task.rows.clean):
        notes.append(f"Its stack was fitted on a sample of {len(stacking.rows):,} of the rows.")
    if is_memorised.any():
        notes.append(f"The gain counts nothing for the {is_memorised.mean():.0%} of rows that have a common input.")

    validation = _CrossValidation(task, stacking, keeps_class=kind is StackedTemperature, is_memorised=is_memorised)
    baseline, perturbation = validation.baseline(), None
    if task.sample.copies:
        perturbation, (held_out, *copies) = _fit_perturbation(validation, stack, baseline)
        before = np.mean([validation.baseline(copy + 1).nll for copy in range(len(copies))], axis=0)
        after = np.mean([copy.nll for copy in copies], axis=0)
        notes.append(f"On the augmented rows it gains {validation.gain(before, after).value:.2%}.")
        tested = validation.gain(baseline.nll + before, held_out.nll + after)
    else:
        held_out = validation.results(stack.out_of_fold(stacking.inputs[0].predictors, stacking.folds))
        tested = validation.gain(baseline.nll, held_out.nll)

    gain, error = validation.gain(baseline.nll, held_out.nll)
    reach = error * errors_for_95_percent(stacking.weights, stacking.units)
    gain, low, high = float32([gain, gain - reach, gain + reach]).tolist()  # As they would come back from `jit`.
    findings = {"gain": gain, "gain_interval": (low, high)}
    errors_needed = min(_MOST_ERRORS, 1 + _EXTRA_ERRORS_TIMES_SIZE / effective_size(stacking.weights, stacking.units))
    is_clear = tested.value > errors_needed * tested.error + 1e-5
    # A class bias is evidence enough that one temperature will not do.
    if not (is_clear or (kind is StackedPosterior and tested.value > 0 and task.bias().worst is not None)):
        return _fall_back(task, kind, "The folds showed no gain beyond noise", *notes, **findings)
    scaler = kind(
        task.temperature,
        stack.whole,
        stacking.pooling,
        task.projection,
        stacking.gaussians,
        stacking.neighbourhood,
        perturbation,
    )
    changed = 0 if scaler.keeps_class else task.changed_rows(held_out)
    return task.fitted(scaler, *notes, held_out=held_out, changed=changed, **findings)


def fit_adats(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, StackedTemperature) for task in tasks]


def fit_fused(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, StackedPosterior) for task in tasks]


def _fit_auto(task: Task) -> Fitted:
    kept = _fit(task.named(DEFAULT_METHOD), StackedTemperature)
    if (bias := task.bias(kept.held_out)).worst is None:
        fitted, why = kept, f"auto chose {DEFAULT_METHOD}: the folds showed no class bias."
    else:
        fitted = _fit(task.named(FUSED_METHOD), StackedPosterior)
        why = (
            f"auto chose {FUSED_METHOD}, which may change the predicted class: out of fold, {DEFAULT_METHOD} "
            f"{bias.finding(task.rows.schema.class_names)}."
        )
    return fitted._replace(summary=dataclasses.replace(fitted.summary, notes=(*fitted.summary.notes, why)))


def fit_auto(tasks: list[Task]) -> list[Fitted]:
    return list(map(_fit_auto, tasks))
