"""Fitting `auto` and `adats`. They are one stack: `auto` gives its posterior, and `adats` the nearest temperature.

docs/methods.md has the model, in the order of the steps here.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.cross_validation.folds import fold_blocks
from adats_jax.calibrators.cross_validation.out_of_fold import OutOfFold, one_temperature_results, row_results
from adats_jax.calibrators.methods.adaptive.blending import blend_by_gain_of_trees, blend_with_uncalibrated
from adats_jax.calibrators.methods.adaptive.close_calls import find_calls, fit_margin
from adats_jax.calibrators.methods.adaptive.gains import BaselineLosses, gain
from adats_jax.calibrators.methods.adaptive.perturbation import Perturbation, fit_detector, mixed, with_severity
from adats_jax.calibrators.methods.adaptive.pooling import MAX_COLUMNS
from adats_jax.calibrators.methods.adaptive.predictors.boosting import is_too_large_for_trees
from adats_jax.calibrators.methods.adaptive.predictors.fitting import with_fitted_predictors
from adats_jax.calibrators.methods.adaptive.refinement import fit_refinement
from adats_jax.calibrators.methods.adaptive.stack import CrossFittedStack, Predictors, fit_stack
from adats_jax.calibrators.methods.adaptive.stacked import StackedPosterior, StackedTemperature, tempered_logs
from adats_jax.calibrators.methods.adaptive.stacking_set import StackingSet
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.errors import InputError
from adats_jax.numerics.softmax import Logits
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import NumpyOrJax, float32

_PRIOR_LOG_ODDS = (-5.0, 3.0)  # From a gate that is nearly always shut to one nearly always open.
_BISECTIONS = 7
# Learning from augmented rows costs some NLL on clean rows. A gain of g over one temperature may become a loss of g,
# within these two bounds. They are shares of its NLL, and were set on cifar10-resnet20's corruptions.
_LEAST_COST = 0.002  # This much may be spent even if there was no gain.
_MOST_LOSS = 0.01  # The loss is no larger, however large the gain was.


def _row_results(scaler: StackedTemperature, logits: Logits, labels: NumpyOrJax, correction: Logits) -> tuple:
    return row_results(scaler.calibrated_logits(tempered_logs(scaler.temperature, logits), correction), labels)


@dataclasses.dataclass(frozen=True)
class _CrossValidation:
    """Scores the stacking set's rows. `copy` is 0 for the clean rows, and counts their augmented copies from 1."""

    task: Task
    stacking: StackingSet
    last_step: StackedTemperature  # A scaler with no predictors, which turns a correction into probabilities.
    is_memorised: np.ndarray  # For each row. Remembering an input is claimed as no gain.

    def baseline(self, copy: int = 0) -> OutOfFold:
        """The results of one temperature."""
        if copy == 0:
            return self.task.baseline.take(self.stacking.rows)
        results = one_temperature_results(self.task.sample.augmented[copy - 1], self.task.temperature)
        return results.take(self.stacking.rows)

    def results(self, correction: NumpyOrJax, copy: int = 0) -> OutOfFold:
        """The method's results, given each row's out-of-fold correction."""
        outputs = (self.task.sample.clean, *self.task.sample.augmented)[copy]
        rows = self.stacking.rows
        function = functools.partial(_row_results, self.last_step)
        results = map_rows(function, outputs.logits, outputs.labels[rows], correction, rows=rows)
        return OutOfFold(rows, *results)._replace(sampling_factors=self.stacking.sampling_factors)

    def gain(self, baseline_nll: np.ndarray, nll: np.ndarray) -> float:
        """The share of the baseline's NLL that the method saves, from each row's NLL under both."""
        return gain(self.stacking, baseline_nll, np.where(self.is_memorised, baseline_nll, nll)).value


def _fit_perturbation(
    validation: _CrossValidation, clean_stack: CrossFittedStack
) -> tuple[Perturbation, list[OutOfFold]]:
    """Fit the detector and the second stack. Also returns the results on the clean rows and on each copy."""
    stacking = validation.stacking
    folds = validation.stacking.folds
    logs = [one.logs for one in stacking.inputs]
    projected = [one.projected for one in stacking.inputs if one.projected]
    owners = validation.task.owners.take(stacking.rows)
    detector, log_odds = fit_detector(logs, projected, stacking.weights, folds, owners)
    predictors = [with_severity(one.predictors, odds) for one, odds in zip(stacking.inputs, log_odds, strict=True)]
    copies = len(logs) - 1
    joined: Predictors = {name: np.concatenate([one[name] for one in predictors[1:]]) for name in predictors[0]}
    targets = np.tile(stacking.targets, (copies, 1, 1))
    weights = np.tile(stacking.weights / copies, copies)
    perturbed_stack = fit_stack(
        np.concatenate(logs[1:]), joined, targets, weights, np.tile(folds, copies), stacking.prior
    )
    if_clean = [clean_stack.out_of_fold(one, folds) for one in predictors]
    if_perturbed = [perturbed_stack.out_of_fold(one, folds) for one in predictors]

    def results(prior: float, copy: int = 0) -> OutOfFold:
        correction = mixed(if_clean[copy], if_perturbed[copy], log_odds[copy] + float32(prior))
        return validation.results(correction, copy)

    # Bisect for the largest prior log-odds of perturbation at which the gain on clean rows stays above `least_gain`.
    baseline = validation.baseline()
    clean_gain = validation.gain(baseline.nll, results(-np.inf).nll)
    allowed_loss = min(clean_gain, _MOST_LOSS)
    least_gain = min(clean_gain - _LEAST_COST, -allowed_loss)
    low, high = _PRIOR_LOG_ODDS
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if validation.gain(baseline.nll, results(middle).nll) > least_gain:
            low = middle
        else:
            high = middle
    each = [results(low, copy) for copy in range(copies + 1)]
    return Perturbation(detector, perturbed_stack.whole, float32(low)), each


class _Stacked(NamedTuple):
    """What `auto` and `adats` have in common."""

    stacking: StackingSet
    stack: CrossFittedStack
    correction: np.ndarray  # The stack's out-of-fold correction to each clean row.
    is_memorised: np.ndarray  # For each row of the task's sample.
    baseline_losses: BaselineLosses


def _clean_stack(stacking: StackingSet) -> CrossFittedStack:
    logs, predictors, _ = stacking.inputs[0]

    def stack_of(chosen: Predictors) -> CrossFittedStack:
        return fit_stack(logs, chosen, stacking.targets, stacking.weights, stacking.folds, stacking.prior)

    stack = stack_of(predictors)
    if stacking.trees is not None:
        without_trees = stack_of({name: one for name, one in predictors.items() if name != "trees"})
        stack = blend_by_gain_of_trees(stack, without_trees, stacking)
    return blend_with_uncalibrated(stack, stacking)


def _stacked(task: Task) -> _Stacked:
    """Fit the stack. The result is cached on the task, so that a comparison of the methods fits it only once."""
    clean = task.sample.clean
    assert clean.groups is not None
    if clean.multilabel and clean.num_classes > MAX_COLUMNS:
        raise InputError(f"{task.summary.method} takes up to {MAX_COLUMNS:,} labels; use the method temperature")
    key = "stack", len(task.sample.augmented)
    if key not in task.cache:
        blocks, is_memorised = fold_blocks(clean, clean.groups)
        stacking = with_fitted_predictors(task, blocks)
        stack = _clean_stack(stacking)
        correction = stack.out_of_fold(stacking.inputs[0].predictors, stacking.folds)
        task.cache[key] = _Stacked(stacking, stack, correction, is_memorised, BaselineLosses.of(task, stacking))
    return task.cache[key]


def _last_step(task: Task, stacked: _Stacked, keeps_class: bool) -> StackedTemperature:
    """The scaler, as yet without its predictors: all that it needs to turn a correction into probabilities."""
    stacking = stacked.stacking
    common = stacking.temperature, stacked.stack.whole, stacking.pooling
    logs = stacking.inputs[0].logs[:, 0]
    correction = stacked.correction[:, 0]
    # Both a refinement and a margin set the top class against the others, which a pooled column may hide.
    has_several_classes = logs.shape[-1] > 2 and stacking.pooling is None
    if keeps_class:
        refinement = fit_refinement(logs, correction, stacking.weights) if has_several_classes else None
        return StackedTemperature(*common, refinement=refinement)
    labels = task.sample.clean.labels[stacking.rows]
    margin = fit_margin(find_calls(logs, correction), labels, stacking.weights) if has_several_classes else None
    return StackedPosterior(*common, floor=stacking.floor, margin=margin)


def _notes(task: Task, stacked: _Stacked) -> list[str]:
    notes = []
    features = task.sample.clean.features
    if features is None:
        notes.append("No features were given, so it works from the logits alone.")
    elif task.is_table and is_too_large_for_trees(features.shape[1], *stacked.correction.shape[1:]):
        notes.append("The table has too many columns or classes for trees, so it may miss one column's sharp effect.")
    rows = len(stacked.stacking.rows)
    if rows < len(task.rows.clean):
        notes.append(f"Part of it was fitted on a sample of {rows:,} of the rows, to bound time and memory.")
    if stacked.is_memorised.any():
        notes.append(
            f"{stacked.is_memorised.mean():.0%} of the rows repeat a common input, which a model can simply remember, "
            "so the saving in log loss counts nothing for them."
        )
    return notes


def _fit(task: Task, keeps_class: bool) -> Fitted:
    stacked = _stacked(task)
    stacking = stacked.stacking
    notes = _notes(task, stacked)
    last_step = _last_step(task, stacked, keeps_class)
    validation = _CrossValidation(task, stacking, last_step, stacked.is_memorised[stacking.rows])
    if task.sample.augmented:
        perturbation, (held_out, *copies) = _fit_perturbation(validation, stacked.stack)
        before = np.mean([validation.baseline(copy + 1).nll for copy in range(len(copies))], axis=0)
        after = np.mean([copy.nll for copy in copies], axis=0)
        augmented_gain = validation.gain(before, after)
        notes.append(f"On the augmented rows it gains {augmented_gain:.2%} of one temperature's log loss.")
    else:
        perturbation = None
        held_out = validation.results(stacked.correction)

    scaler = dataclasses.replace(
        last_step,
        projection=task.projection,
        logit_projection=stacking.logit_projection,
        gaussians=stacking.gaussians,
        neighbourhood=stacking.neighbourhood,
        root_steps=stacking.root_steps,
        kernel_steps=stacking.kernel_steps,
        trees=stacking.trees,
        perturbation=perturbation,
    )
    gains = stacked.baseline_losses.findings(stacking, held_out.nll, validation.is_memorised)
    changed = 0 if keeps_class else task.changed_rows(held_out)
    return task.fitted(scaler, *notes, held_out=held_out, changed=changed, **gains)


def fit_auto(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, keeps_class=False) for task in tasks]


def fit_adats(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, keeps_class=True) for task in tasks]
