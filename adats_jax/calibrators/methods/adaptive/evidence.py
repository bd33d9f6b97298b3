"""The rows that a stack learns from, each with readings from models that never saw a label of its group."""

import dataclasses
from typing import Any

import numpy as np

from adats_jax.calibrators.folds import FOLDS, assign_folds
from adats_jax.calibrators.methods.adaptive.gaussians import Gaussians, fit_gaussians, one_hot
from adats_jax.calibrators.methods.adaptive.model import tempered_logs
from adats_jax.calibrators.methods.adaptive.neighbourhood import Neighbourhood, fit_neighbourhood, landmark_count
from adats_jax.calibrators.methods.adaptive.pooling import Pooling, fit_pooling
from adats_jax.calibrators.methods.adaptive.stack import logit_readings
from adats_jax.calibrators.task import Task
from adats_jax.outputs.groups import effective_rows
from adats_jax.outputs.projection import project
from adats_jax.outputs.softmax import exp_of
from adats_jax.runtime.records import single
from adats_jax.runtime.sharding import chunk_slices

_MAX_ROWS_WITH_FEATURES = 16_384
_MAX_VALUES = 2**22  # In one reading of all rows and their copies.
_MIN_ROWS = 4096


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Each list has an entry for the clean rows, and then one for each perturbed copy of them."""

    rows: np.ndarray  # Which of the task's sample, in random order.
    labels: np.ndarray  # (rows, tasks), as columns of `logs`.
    weights: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    logs: list[np.ndarray]
    readings: list[dict[str, Any]]
    projected: list[Any]
    pooling: Pooling | None
    gaussians: Gaussians | None = None
    neighbourhood: Neighbourhood | None = None


def _gaussian_readings(by_fold: list[Gaussians], components: np.ndarray, folds: np.ndarray) -> dict[str, np.ndarray]:
    parts = [gaussians.read(components[folds == fold]) for fold, gaussians in enumerate(by_fold)]
    order = np.argsort(np.argsort(folds, kind="stable"))
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def gather_evidence(task: Task) -> Evidence:
    clean, sets = task.sample.clean, [task.sample.clean, *task.sample.copies]
    assert clean.groups is not None
    # Separate streams, so that the shape of the features cannot change the folds.
    fold_rng, row_rng = np.random.default_rng(task.seed).spawn(2)
    labels, pooling = clean.labels.reshape(len(clean), -1), fit_pooling(clean.labels, clean.logits.shape[-1])
    classes = clean.logits.shape[-1] if pooling is None else len(pooling.kept) + 1
    labels = labels if pooling is None else np.asarray(pooling.column_of_class, int)[labels]
    count = max(_MIN_ROWS, _MAX_VALUES // (labels.shape[1] * classes * len(sets)))
    rows = row_rng.permutation(len(clean))[: count if task.projection is None else min(count, _MAX_ROWS_WITH_FEATURES)]
    # The Gaussians are cheap, so they get twice the folds and see nine tenths of the rows.
    fine_folds = assign_folds(clean.groups, labels, 2 * FOLDS, fold_rng)
    weights = single(clean.row_weights * (effective_rows(clean.row_weights) / clean.row_weights.sum()))

    def logs_of(logits: np.ndarray) -> np.ndarray:
        each = (tempered_logs(logits[rows[part]], task.temperature) for part in chunk_slices(len(rows), logits[0].size))
        return np.concatenate([logs if pooling is None else pooling.pool(logs) for logs in each])

    logs = [logs_of(outputs.logits) for outputs in sets]
    per_row = rows, labels[rows], weights[rows], clean.groups[rows], fine_folds[rows] % FOLDS
    evidence = Evidence(*per_row, logs, list(map(logit_readings, logs)), [None] * len(sets), pooling)
    if task.projection is None or task.projected is None:
        return evidence
    projected = [tuple(part[rows] for part in task.projected)]
    projected += [project(task.projection, copy.features[rows]) for copy in sets[1:] if copy.features is not None]
    components, hot = [part[0] for part in projected], one_hot(labels[rows], classes)
    gaussians, by_fold = fit_gaussians(task.projected[0], labels, weights, fine_folds, classes)
    landmarks = landmark_count(task.projection.basis.size, hot.shape[1])
    neighbourhood, nearby = fit_neighbourhood(
        components, hot, exp_of(logs[0]), weights[rows], evidence.groups, landmarks
    )
    for readings, points, near in zip(evidence.readings, components, nearby, strict=True):
        found = _gaussian_readings(by_fold, points, fine_folds[rows]) | near
        readings |= {name: reading.reshape(logs[0].shape) for name, reading in found.items()}
    return dataclasses.replace(evidence, projected=projected, gaussians=gaussians, neighbourhood=neighbourhood)
