"""Out-of-fold results for a method that works out none of its own, by fitting it again without each fold."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.folds import FOLDS, MIN_BLOCKS, assign_folds, fold_blocks
from adats_jax.calibrators.methods import (
    find_method,
)
from adats_jax.calibrators.out_of_fold import OutOfFold, row_results
from adats_jax.calibrators.scaling import LogitMap, OneTemperature, Scaler, scaling_of
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.inputs.independence import dense_codes
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import Logits, scale
from adats_jax.runtime.chunks import bulk_size, chunk_results, join_chunks

_LOWEST_LOG = -69.0  # Of a label's probability, as in `metrics.nll`.


@jax.jit
def _chunk_results(scaler: Scaler, logits: Logits, features: Any, mapped: Logits | None, labels: jax.Array) -> tuple:
    with jax.default_matmul_precision("highest"):
        return row_results(scale(*scaling_of(scaler, logits, features, None, mapped)), labels)


def scaler_results(scaler: Scaler, outputs: ClassifierOutputs) -> OutOfFold:
    features = outputs.features if scaler.uses_features else None
    on_host = scaler if isinstance(scaler, LogitMap) and scaler.runs_on_host else None
    compiled = scaler if on_host is None else on_host.without_function()

    def read(part: slice) -> tuple:
        logits = outputs.logits[part]
        own = None if features is None else features[part]
        return logits, own, None if on_host is None else on_host.mapped(logits, own), outputs.labels[part]

    size = bulk_size(len(outputs), outputs.logits[0].size + (0 if features is None else features.shape[1]))
    chunks = chunk_results(lambda *rows: _chunk_results(compiled, *rows), read, len(outputs), size)
    log_probability, log_odds, predicted, probabilities = join_chunks(chunks, len(outputs))
    if scaler.keeps_class:  # Rounding may have tied two classes.
        predicted = outputs.logits.argmax(axis=-1)
    log_probability = np.maximum(log_probability, _LOWEST_LOG)
    return OutOfFold(np.arange(len(outputs)), log_probability, log_odds, predicted, probabilities)


def task_of_rows(task: Task, rows: np.ndarray) -> Task:
    """For these rows of the task's sample. The one temperature and the projection stay those of all rows."""
    sample = task.sample.take(rows)
    assert sample.clean.groups is not None
    sample = dataclasses.replace(
        sample, clean=dataclasses.replace(sample.clean, groups=dense_codes(sample.clean.groups))
    )
    baseline = task.baseline.take(rows)._replace(rows=np.arange(len(rows)))
    projected = jax.tree.map(lambda values: values[rows], task.projected)
    parts = {"baseline": baseline, "projected": projected, "sampling_factors": task.sampling_factors[rows]}
    return dataclasses.replace(task, rows=sample, sample=sample, cache={}, **parts)


def deal_folds(task: Task) -> np.ndarray | None:
    """A fold for each row of the sample, or None if there are too few independent rows."""
    clean = task.sample.clean
    assert clean.groups is not None
    blocks = fold_blocks(clean, clean.groups).codes
    if blocks.max() + 1 < MIN_BLOCKS:
        return None
    return assign_folds(clean, blocks, FOLDS, np.random.default_rng(task.seed))


def with_changes(task: Task, fitted: Fitted, results: OutOfFold) -> Fitted:
    """With the count of changed predictions in its summary."""
    return fitted._replace(summary=dataclasses.replace(fitted.summary, changed=task.changed_rows(results)))


def fold_results(task: Task, refit: Callable[[np.ndarray], Scaler]) -> OutOfFold | None:
    """`refit` fits the method to some rows of the task's sample. None if there are too few rows for folds."""
    clean = task.sample.clean
    if (folds := deal_folds(task)) is None:
        return None
    parts = [scaler_results(refit(np.flatnonzero(folds != fold)), clean.take(folds == fold)) for fold in range(FOLDS)]
    order = np.argsort(np.argsort(folds, kind="stable"))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[order], *parts)._replace(rows=np.arange(len(clean)))


def with_fold_results(task: Task, fitted: Fitted, held_out: OutOfFold | None) -> Fitted:
    if held_out is not None:
        return with_changes(task, fitted._replace(held_out=held_out), held_out)
    note = "There are too few independent rows for folds, so its sets and thresholds are one temperature's."
    fitted = fitted._replace(summary=dataclasses.replace(fitted.summary, notes=(*fitted.summary.notes, note)))
    return with_changes(task, fitted, scaler_results(fitted.scaler, task.sample.clean))


def cross_fitted(task: Task, fitted: Fitted, refit: Callable[[np.ndarray], Scaler]) -> Fitted:
    return with_fold_results(task, fitted, fold_results(task, refit))


def with_held_out(task: Task, fitted: Fitted, method: str, options: dict[str, Any]) -> Fitted:
    """A method that gave no out-of-fold results is fitted again for each fold, unless it is slow."""
    if fitted.held_out is not None or isinstance(fitted.scaler, OneTemperature) or task.rows.schema.multilabel:
        return fitted
    entry = find_method(method)
    if entry.is_slow:
        keeps = fitted.scaler.keeps_class
        return fitted if keeps else with_changes(task, fitted, scaler_results(fitted.scaler, task.sample.clean))
    return cross_fitted(task, fitted, lambda rows: entry.load()([task_of_rows(task, rows)], **options)[0].scaler)
