"""Out-of-fold results for a method that works out none of its own, by fitting it again without each fold.

A row's result is out of fold, or held out, if it comes from a fit that did not see the row. `fit` calls
`ensure_out_of_fold` for every method. One that can refit itself more cheaply calls `cross_fitted` first.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.cross_validation.folds import MIN_BLOCKS, assign_folds, fold_blocks, unsort_folds
from adats_jax.calibrators.cross_validation.out_of_fold import OutOfFold, row_results
from adats_jax.calibrators.methods import find_method
from adats_jax.calibrators.scaling import OneTemperature, Scaler, scaling_of
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.inputs.dependence.independence import dense_codes
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import FOLDS, LOWEST_SCORED_LOG
from adats_jax.numerics.softmax import scale
from adats_jax.runtime.chunks import map_rows


def scaler_results(scaler: Scaler, outputs: ClassifierOutputs) -> OutOfFold:
    """A fitted scaler's results on these rows. They are out of fold only if it was fitted on other rows."""

    def results(logits: np.ndarray, features: np.ndarray | None, labels: np.ndarray) -> tuple:
        return row_results(scale(*scaling_of(scaler, logits, features, None)), labels)

    features = outputs.features if scaler.uses_features else None
    joined = map_rows(results, outputs.logits, features, outputs.labels, on_threads=scaler.suits_threads)
    log_probability, log_odds, predicted, probabilities = joined
    if scaler.keeps_class:  # Rounding may have tied two classes.
        predicted = outputs.logits.argmax(axis=-1)
    log_probability = np.maximum(log_probability, LOWEST_SCORED_LOG)
    return OutOfFold(np.arange(len(outputs)), log_probability, log_odds, predicted, probabilities)


def task_of_rows(task: Task, rows: np.ndarray) -> Task:
    """The task, cut down to these rows of its sample. It keeps the temperature and the projection of all rows."""
    sample = task.sample.take(rows)
    assert sample.clean.groups is not None
    renumbered = dataclasses.replace(sample.clean, groups=dense_codes(sample.clean.groups))
    sample = dataclasses.replace(sample, clean=renumbered)
    return dataclasses.replace(
        task,
        rows=sample,
        sample=sample,
        sampling_factors=task.sampling_factors[rows],
        uncalibrated=task.uncalibrated.take(rows),
        baseline=task.baseline.take(rows)._replace(rows=np.arange(len(rows))),
        projected=jax.tree.map(lambda values: values[rows], task.projected),
        owners=task.owners.take(rows),
        unmasked_sample=sample.clean,  # Only a multi-label task masks any, and those are never cut down.
        cache={},
    )


def deal_folds(task: Task) -> np.ndarray | None:
    """A fold for each row of the sample, or None if there are too few independent rows."""
    clean = task.sample.clean
    assert clean.groups is not None
    blocks = fold_blocks(clean, clean.groups).codes
    if blocks.max() + 1 < MIN_BLOCKS:
        return None
    return assign_folds(clean, blocks, FOLDS)


def _with_changed_count(task: Task, fitted: Fitted, results: OutOfFold) -> Fitted:
    """The fit, with its summary saying how many predictions it changes."""
    return fitted._replace(summary=dataclasses.replace(fitted.summary, changed=task.changed_rows(results)))


def fold_results(task: Task, refit: Callable[[np.ndarray], Scaler]) -> OutOfFold | None:
    """Each row's results from a fit on the other folds, or None if there are too few rows for folds.

    `refit` takes indices into the task's sample, and fits the method to those rows.
    """
    clean = task.sample.clean
    folds = deal_folds(task)
    if folds is None:
        return None
    by_fold = []
    for fold in range(FOLDS):
        scaler = refit(np.flatnonzero(folds != fold))
        by_fold.append(scaler_results(scaler, clean.take(folds == fold)))
    order = unsort_folds(folds)
    joined = jax.tree.map(lambda *pieces: np.concatenate(pieces)[order], *by_fold)
    return joined._replace(rows=np.arange(len(clean)))


def with_fold_results(task: Task, fitted: Fitted, held_out: OutOfFold | None) -> Fitted:
    """The fit with what `fold_results` gave. If that is None, a note in its summary says what follows."""
    if held_out is not None:
        return _with_changed_count(task, fitted._replace(held_out=held_out), held_out)
    note = (
        "There are too few independent rows to cross-validate it, so its prediction sets and thresholds come from a "
        "single temperature instead."
    )
    fitted = fitted._replace(summary=dataclasses.replace(fitted.summary, notes=(*fitted.summary.notes, note)))
    return _with_changed_count(task, fitted, scaler_results(fitted.scaler, task.sample.clean))


def cross_fitted(task: Task, fitted: Fitted, refit: Callable[[np.ndarray], Scaler]) -> Fitted:
    """The fit with its out-of-fold results, which its sets and thresholds need. `refit` is as for `fold_results`."""
    return with_fold_results(task, fitted, fold_results(task, refit))


def ensure_out_of_fold(task: Task, fitted: Fitted, method: str, options: dict[str, Any]) -> Fitted:
    """A method that gave no out-of-fold results is fitted again for each fold, unless it is slow."""
    if fitted.held_out is not None or isinstance(fitted.scaler, OneTemperature) or task.rows.schema.multilabel:
        return fitted
    entry = find_method(method)
    if entry.is_slow and fitted.scaler.keeps_class:
        return fitted
    if entry.is_slow:
        return _with_changed_count(task, fitted, scaler_results(fitted.scaler, task.sample.clean))

    def refit(rows: np.ndarray) -> Scaler:
        fit_tasks = entry.load()
        return fit_tasks([task_of_rows(task, rows)], **options)[0].scaler

    return cross_fitted(task, fitted, refit)
