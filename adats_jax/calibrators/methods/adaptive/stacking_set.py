"""The rows that the stack is fitted on. No predictor of a row has seen a label from that row's block."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from adats_jax.calibrators.folds import FOLDS, assign_folds
from adats_jax.calibrators.methods.adaptive.gaussians import Gaussians, fit_gaussians, one_hot
from adats_jax.calibrators.methods.adaptive.model import for_stack, tempered_logs
from adats_jax.calibrators.methods.adaptive.neighbourhood import Neighbourhood, fit_neighbourhood, landmark_count
from adats_jax.calibrators.methods.adaptive.pooling import Pooling, fit_pooling
from adats_jax.calibrators.methods.adaptive.stack import Predictors, logit_predictors
from adats_jax.calibrators.sampling import sample_rows
from adats_jax.calibrators.task import Task
from adats_jax.numerics.effective_size import effective_weights
from adats_jax.numerics.projection import Projected, project
from adats_jax.numerics.softmax import Logits, flushed_exp
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import AnyArray

_MAX_ROWS_WITH_FEATURES = 16_384  # Their kernel matrix takes 64 MiB.
_MAX_VALUES = 2**22  # In one predictor, over all rows and copies: 16 MiB.
_MIN_ROWS = 4096  # However many classes there are, the stack gets this many rows if they exist.


class Inputs(NamedTuple):
    """What the stack and the detector read of the clean rows, or of one perturbed copy of them."""

    logs: np.ndarray
    predictors: Predictors
    projected: Projected | None = None


@dataclasses.dataclass(frozen=True)
class StackingSet:
    rows: np.ndarray  # Indices into the task's sample, in random order. The other arrays follow that order.
    labels: np.ndarray  # (rows, tasks), as columns of `logs`.
    weights: np.ndarray
    sampling_factors: np.ndarray  # They are part of the weights.
    units: np.ndarray
    blocks: np.ndarray
    folds: np.ndarray
    inputs: list[Inputs]  # The clean rows first, and then each perturbed copy.
    pooling: Pooling | None
    gaussians: Gaussians | None = None
    neighbourhood: Neighbourhood | None = None


def _pooled_logs(temperature: AnyArray, pooling: Pooling | None, logits: Logits) -> Logits:
    return for_stack(pooling, tempered_logs(temperature, logits))


def _out_of_fold_gaussians(by_fold: list[Gaussians], components: np.ndarray, folds: np.ndarray) -> Predictors:
    parts = [gaussians.predictors(components[folds == fold]) for fold, gaussians in enumerate(by_fold)]
    order = np.argsort(np.argsort(folds, kind="stable"))
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def build_stacking_set(task: Task, blocks: np.ndarray) -> StackingSet:
    clean, copies = task.sample.clean, task.sample.copies
    assert clean.groups is not None
    # Separate streams, so that the shape of the features cannot change the folds.
    fold_rng, row_rng = np.random.default_rng(task.seed).spawn(2)
    labels, pooling = clean.labels.reshape(len(clean), -1), fit_pooling(clean.labels, clean.logits.shape[-1])
    classes = clean.logits.shape[-1] if pooling is None else len(pooling.kept) + 1
    labels = labels if pooling is None else np.asarray(pooling.column_of_class, int)[labels]
    count = max(_MIN_ROWS, _MAX_VALUES // (labels.shape[1] * classes * (1 + len(copies))))
    count = count if task.projection is None else min(count, _MAX_ROWS_WITH_FEATURES)
    rows, factors = sample_rows(clean.labels, clean.num_classes, count, row_rng)
    # The Gaussians are cheap, so they get twice the folds and see nine tenths of the rows.
    fine_folds, weights = assign_folds(blocks, labels, 2 * FOLDS, fold_rng), effective_weights(clean.row_weights)
    pooled_logs = Partial(_pooled_logs, task.temperature, pooling)
    logs = [map_rows(pooled_logs, outputs.logits, rows=rows) for outputs in (clean, *copies)]
    stacking = StackingSet(
        rows=rows,
        labels=labels[rows],
        weights=weights[rows] * factors,
        sampling_factors=factors,
        units=clean.groups[rows],
        blocks=blocks[rows],
        folds=fine_folds[rows] % FOLDS,
        inputs=[Inputs(one, logit_predictors(one)) for one in logs],
        pooling=pooling,
    )
    if task.projection is None or task.projected is None:
        return stacking

    projected = [task.projected.take(rows)]
    projected += [project(task.projection, copy.features[rows]) for copy in copies if copy.features is not None]
    components = [one.components for one in projected]
    known = clean.known_labels if clean.multilabel else labels  # A cell of -1 belongs to no class.
    gaussians, by_fold = fit_gaussians(task.projected.components, known, weights, fine_folds, classes)
    neighbourhood, of_neighbours = None, list[Predictors]({} for _ in components)
    if task.store_features:
        hot = one_hot(known[rows], classes)
        probabilities = flushed_exp(logs[0]) * (known[rows] >= 0)[..., None]
        count = landmark_count(task.projection.basis.size, hot.shape[1])
        neighbourhood, of_neighbours = fit_neighbourhood(
            components, hot, probabilities, stacking.weights, stacking.blocks, count
        )
    inputs = []
    for (own_logs, of_logits, _), points, nearby in zip(stacking.inputs, projected, of_neighbours, strict=True):
        of_features = _out_of_fold_gaussians(by_fold, points.components, fine_folds[rows]) | nearby
        shaped = {name: values.reshape(own_logs.shape) for name, values in of_features.items()}
        inputs.append(Inputs(own_logs, of_logits | shaped, points))
    return dataclasses.replace(stacking, inputs=inputs, gaussians=gaussians, neighbourhood=neighbourhood)
