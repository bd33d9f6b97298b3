"""Fitting `adats`, `adats-fused` and `auto`. They are one stack, and differ in what they make of its posterior.

docs/methods.md has the formulas, in the order of the steps here.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from adats_jax.calibrators.folds import fold_blocks
from adats_jax.calibrators.methods import ADATS_METHOD, FUSED_METHOD
from adats_jax.calibrators.methods.adaptive.perturbation import Perturbation, fit_detector, mixed, with_severity
from adats_jax.calibrators.methods.adaptive.pooling import MAX_COLUMNS, Pooling
from adats_jax.calibrators.methods.adaptive.stack import CrossFittedStack, Predictors, fit_stack
from adats_jax.calibrators.methods.adaptive.stacked import (
    StackedPosterior,
    StackedTemperature,
    for_stack,
    from_stack,
    nearest_factor,
    tempered_logs,
    with_floor,
)
from adats_jax.calibrators.methods.adaptive.stacking_set import StackingSet, build_stacking_set
from adats_jax.calibrators.out_of_fold import OutOfFold, one_temperature_results, row_results
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.errors import InputError
from adats_jax.numerics.effective_size import errors_for_95_percent, standard_error
from adats_jax.numerics.softmax import Logits, PerRow, flushed_exp, log_softmax, scale, unmasked
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import NumpyOrJax, float32

_NEGLIGIBLE_COST = 0.002  # `auto` keeps the predicted class if that raises the NLL by less than this share.
_PRIOR_LOG_ODDS = (-5.0, 3.0)  # From a gate that is nearly always shut to one nearly always open.
_BISECTIONS = 7
# Learning from augmented rows costs some NLL on clean rows. A gain of g over one temperature may become a loss of g,
# within these two bounds. They are shares of its NLL, and were set on cifar10-resnet20's corruptions.
_LEAST_COST = 0.002  # This much may be spent even if there was no gain.
_MOST_LOSS = 0.01  # The loss is no larger, however large the gain was.


class _Gain(NamedTuple):
    """The share of one temperature's NLL that was saved, and its standard error."""

    value: float
    error: float


def _tempered_results(
    temperature: NumpyOrJax, pooling: Pooling | None, logits: Logits, labels: NumpyOrJax, correction: Logits
) -> tuple:
    """The `row_results` of `adats`, which turns the correction into a temperature for each row."""
    logs = tempered_logs(temperature, logits)
    factor = nearest_factor(logs, from_stack(pooling, correction, logs), stop_early=True)
    return row_results(scale(logs, 1 / factor), labels)


def _fused_results(
    floor: NumpyOrJax,
    temperature: NumpyOrJax,
    pooling: Pooling | None,
    logits: Logits,
    labels: NumpyOrJax,
    correction: Logits,
) -> tuple:
    """The `row_results` of `adats-fused`, which adds the correction to the logits."""
    logs = tempered_logs(temperature, logits)
    correction = with_floor(floor, for_stack(pooling, logs), correction)
    return row_results(logs + from_stack(pooling, correction, logs), labels)


def _divergence_and_entropy(
    temperature: NumpyOrJax, pooling: Pooling | None, logits: Logits, correction: Logits
) -> tuple[PerRow, PerRow]:
    """The KL divergence from the posterior to the nearest tempered softmax, and the posterior's entropy."""
    logs = tempered_logs(temperature, logits)
    correction = from_stack(pooling, correction, logs)
    posterior = log_softmax(logs + correction)
    nearest = log_softmax(scale(logs, 1 / nearest_factor(logs, correction, stop_early=True)))
    entropy = -(flushed_exp(posterior) * unmasked(posterior)).sum(axis=-1)
    return -(flushed_exp(posterior) * unmasked(nearest)).sum(axis=-1) - entropy, entropy


@dataclasses.dataclass(frozen=True)
class _CrossValidation:
    """Scores the stacking set's rows. `copy` is 0 for the clean rows, and counts their perturbed copies from 1."""

    task: Task
    stacking: StackingSet
    keeps_class: bool
    is_memorised: np.ndarray  # For each row of the task's sample. Remembering an input is claimed as no gain.

    def baseline(self, copy: int = 0) -> OutOfFold:
        """The results of one temperature, which the gain is measured against."""
        if copy == 0:
            return self.task.baseline.take(self.stacking.rows)
        results = one_temperature_results(self.task.sample.copies[copy - 1], self.task.temperature)
        return results.take(self.stacking.rows)

    def results(self, correction: NumpyOrJax, copy: int = 0) -> OutOfFold:
        """The method's results, given each row's out-of-fold correction."""
        outputs = (self.task.sample.clean, *self.task.sample.copies)[copy]
        rows = self.stacking.rows
        function = Partial(_tempered_results) if self.keeps_class else Partial(_fused_results, self.stacking.floor)
        function = Partial(function, self.stacking.temperature, self.stacking.pooling)
        results = map_rows(function, outputs.logits, outputs.labels[rows], correction, rows=rows)
        return OutOfFold(rows, *results)._replace(sampling_factors=self.stacking.sampling_factors)

    def gain(self, baseline_nll: np.ndarray, nll: np.ndarray) -> _Gain:
        """The share of the baseline's NLL that the method saves, from each row's NLL under both."""
        weights = self.stacking.weights
        saved = (baseline_nll - nll) / max(np.average(baseline_nll, weights=weights), 1e-12)
        saved[self.is_memorised[self.stacking.rows]] = 0
        # Where the rows drift, the gain varies more from stretch to stretch than their units alone would make it.
        error = max(standard_error(saved, weights, units) for units in (self.stacking.units, self.stacking.folds))
        return _Gain(float(np.average(saved, weights=weights)), error)


def _fit_perturbation(
    validation: _CrossValidation, clean_stack: CrossFittedStack, baseline: OutOfFold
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
    clean_gain = validation.gain(baseline.nll, results(-np.inf).nll).value
    allowed_loss = min(clean_gain, _MOST_LOSS)
    least_gain = min(clean_gain - _LEAST_COST, -allowed_loss)
    low, high = _PRIOR_LOG_ODDS
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        gain = validation.gain(baseline.nll, results(middle).nll).value
        if gain > least_gain:
            low = middle
        else:
            high = middle
    each = [results(low, copy) for copy in range(copies + 1)]
    return Perturbation(detector, perturbed_stack.whole, float32(low)), each


class _Stacked(NamedTuple):
    """What `adats`, `adats-fused` and `auto` have in common."""

    stacking: StackingSet
    stack: CrossFittedStack
    correction: np.ndarray  # The stack's out-of-fold correction to each clean row.
    is_memorised: np.ndarray


def _stacked(task: Task) -> _Stacked:
    """Fit the stack. The result is cached on the task, so that a comparison of the methods fits it only once."""
    clean = task.sample.clean
    assert clean.groups is not None
    if clean.multilabel and clean.num_classes > MAX_COLUMNS:
        raise InputError(f"{task.summary.method} takes up to {MAX_COLUMNS:,} labels; use the method temperature")
    key = "stack", len(task.sample.copies)
    if key not in task.cache:
        blocks, is_memorised = fold_blocks(clean, clean.groups)
        stacking = build_stacking_set(task, blocks)
        logs, predictors, _ = stacking.inputs[0]
        stack = fit_stack(logs, predictors, stacking.targets, stacking.weights, stacking.folds, stacking.prior)
        task.cache[key] = _Stacked(stacking, stack, stack.out_of_fold(predictors, stacking.folds), is_memorised)
    return task.cache[key]


def _fit(task: Task, keeps_class: bool, *notes: str) -> Fitted:
    stacking, stack, correction, is_memorised = _stacked(task)
    if task.sample.clean.features is None:
        notes += ("No features were given, so it works from the logits alone.",)
    if len(stacking.rows) < len(task.rows.clean):
        notes += (
            f"Part of it was fitted on a sample of {len(stacking.rows):,} of the rows, to bound time and memory.",
        )
    if is_memorised.any():
        notes += (
            f"{is_memorised.mean():.0%} of the rows repeat a common input, which a model can simply remember, so the "
            "saving in log loss counts nothing for them.",
        )

    validation = _CrossValidation(task, stacking, keeps_class, is_memorised)
    baseline = validation.baseline()
    if task.sample.copies:
        perturbation, (held_out, *copies) = _fit_perturbation(validation, stack, baseline)
        before = np.mean([validation.baseline(copy + 1).nll for copy in range(len(copies))], axis=0)
        after = np.mean([copy.nll for copy in copies], axis=0)
        augmented_gain = validation.gain(before, after).value
        notes += (f"On the augmented rows it gains {augmented_gain:.2%} of one temperature's log loss.",)
    else:
        perturbation = None
        held_out = validation.results(correction)

    gain, error = validation.gain(baseline.nll, held_out.nll)
    half_width = error * errors_for_95_percent(stacking.weights, stacking.units)
    # Rounded to float32, so that the summary is the same after the calibrator has passed through `jit`.
    gain, low, high = float32([gain, gain - half_width, min(1, gain + half_width)]).tolist()
    scaler_class = StackedTemperature if keeps_class else StackedPosterior
    scaler = scaler_class(
        temperature=stacking.temperature,
        stack=stack.whole,
        pooling=stacking.pooling,
        projection=task.projection,
        gaussians=stacking.gaussians,
        neighbourhood=stacking.neighbourhood,
        perturbation=perturbation,
        root_steps=stacking.root_steps,
        kernel_steps=stacking.kernel_steps,
        floor=None if keeps_class else stacking.floor,
    )
    changed = 0 if keeps_class else task.changed_rows(held_out)
    return task.fitted(scaler, *notes, held_out=held_out, changed=changed, gain=gain, gain_interval=(low, high))


def fit_adats(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, keeps_class=True) for task in tasks]


def fit_fused(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, keeps_class=False) for task in tasks]


def _cost_of_keeping_class(task: Task) -> float:
    """The share of its NLL that the stack itself expects to lose by giving only a temperature. It reads no label."""
    stacking, _, correction, _ = _stacked(task)
    function = Partial(_divergence_and_entropy, stacking.temperature, stacking.pooling)
    per_row = map_rows(function, task.sample.clean.logits, correction, rows=stacking.rows)
    divergence, entropy = (np.sum(stacking.weights @ values, dtype=np.float64) for values in per_row)
    return max(0.0, float(divergence / max(entropy, 1e-12)))


def _fit_auto(task: Task) -> Fitted:
    cost = _cost_of_keeping_class(task)
    if cost < _NEGLIGIBLE_COST:
        why = (
            f"auto chose {ADATS_METHOD}, which keeps the predicted class: that adds only about {cost:.2%} to the log "
            "loss."
        )
        return _fit(task.named(ADATS_METHOD), True, why)
    why = (
        f"auto chose {FUSED_METHOD}, which may change the predicted class: keeping it would add about {cost:.1%} to "
        f"the log loss. The method {ADATS_METHOD} always keeps it."
    )
    return _fit(task.named(FUSED_METHOD), False, why)


def fit_auto(tasks: list[Task]) -> list[Fitted]:
    return list(map(_fit_auto, tasks))
