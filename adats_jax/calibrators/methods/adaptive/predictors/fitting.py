"""Fitting the predictors of a stack: on all rows, to be stored, and out of fold, for the stack to learn from."""

import dataclasses

import numpy as np

from adats_jax.calibrators.cross_validation.folds import assign_folds, folds_along_possible_date, unsort_folds
from adats_jax.calibrators.methods.adaptive.pooling import fit_pooling
from adats_jax.calibrators.methods.adaptive.predictors import steps
from adats_jax.calibrators.methods.adaptive.predictors.boosting import fit_trees
from adats_jax.calibrators.methods.adaptive.predictors.gaussians import Gaussians, fit_gaussians
from adats_jax.calibrators.methods.adaptive.predictors.logit_features import fit_logit_projection
from adats_jax.calibrators.methods.adaptive.predictors.neighbourhood import fit_neighbourhood
from adats_jax.calibrators.methods.adaptive.predictors.steps import Residuals
from adats_jax.calibrators.methods.adaptive.stack import Predictors, fit_stack
from adats_jax.calibrators.methods.adaptive.stacking_set import StackingSet, sample_stacking_set
from adats_jax.calibrators.privacy.anonymity import (
    blurred_weights,
    capped_weights,
    choose_centres,
    without_rare_classes,
)
from adats_jax.calibrators.task import Stream, Task
from adats_jax.limits import FOLDS
from adats_jax.numerics.projection import Projected, project
from adats_jax.numerics.softmax import one_hot, softmax
from adats_jax.statistics.effective_size import effective_weights


def _logits_serve_as_features(task: Task) -> bool:
    """Two classes have a single logit, which holds nothing that the roots and their steps do not find."""
    clean = task.sample.clean
    has_a_crowd = task.owners.units.max() + 1 >= task.owners.size
    return clean.features is None and clean.logits.shape[-1] > 2 and bool(has_a_crowd)


def _first_logits(stacking: StackingSet) -> np.ndarray:
    """The answer of a first stack, which reads only the logits. The steps and the trees start from it."""
    logs, predictors, _ = stacking.inputs[0]
    first = fit_stack(logs, predictors, stacking.targets, stacking.weights, None, stacking.prior).whole
    return np.asarray(logs + first.correction(predictors))


def _with_components(stacking: StackingSet, each: list[Projected]) -> StackingSet:
    inputs = [one._replace(projected=own) for one, own in zip(stacking.inputs, each, strict=True)]
    return dataclasses.replace(stacking, inputs=inputs)


def _with_projected_features(stacking: StackingSet, task: Task) -> StackingSet:
    assert task.projection is not None
    assert task.projected is not None
    each = [task.projected.take(stacking.rows)]
    for copy in task.sample.augmented:
        assert copy.features is not None
        each.append(project(task.projection, copy.features[stacking.rows]))
    return _with_components(stacking, each)


def _with_projected_logits(stacking: StackingSet, task: Task) -> StackingSet:
    rng = np.random.default_rng([task.seed, Stream.LOGIT_PROJECTION])
    projection = fit_logit_projection(stacking.inputs[0].logs, rng)
    stacking = dataclasses.replace(stacking, logit_projection=projection)
    return _with_components(stacking, [Projected(*map(np.asarray, projection(one.logs))) for one in stacking.inputs])


def _out_of_fold_gaussians(
    by_fold: list[Gaussians], components: np.ndarray, folds: np.ndarray, is_embedding: bool
) -> Predictors:
    """Each row's predictors from the Gaussians that left out its fold.

    Only embeddings get `alignment`. An angle means something among them, as they have unit length, but not in a table.
    """
    parts = [gaussians.predictors(components[folds == fold]) for fold, gaussians in enumerate(by_fold)]
    order = unsort_folds(folds)
    names = ("likelihood", "alignment") if is_embedding else ("likelihood",)
    return {name: np.concatenate([part[name] for part in parts])[order] for name in names}


def _with_gaussians(stacking: StackingSet, task: Task, labels: np.ndarray, folds: np.ndarray) -> StackingSet:
    """`labels` and `folds` are of the task's whole sample. The Gaussians learn from every row that has components."""
    projection = task.projection if stacking.logit_projection is None else stacking.logit_projection.projection
    assert projection is not None
    if task.projected is None:
        rows = stacking.rows
        components = stacking.components[0]
        row_weights = task.sample.clean.row_weights[rows] * stacking.sampling_factors
    else:
        rows = np.arange(len(labels))
        components = task.projected.components
        row_weights = task.sample.clean.row_weights
    owners = task.owners.take(rows)
    weights = capped_weights(effective_weights(row_weights), labels[rows, 0], owners)
    if np.ptp(weights):  # With equal weights the classes' means add up to the plain mean, and give no row away.
        weights = blurred_weights(weights, labels[rows, 0], owners)
    gaussians, by_fold = fit_gaussians(components, labels[rows], weights, folds[rows], stacking.targets.shape[-1])
    each = [
        _out_of_fold_gaussians(by_fold, one, stacking.folds, projection.is_embedding) for one in stacking.components
    ]
    return stacking.with_more(each, gaussians=gaussians)


def _with_trees(
    stacking: StackingSet, task: Task, first: np.ndarray, hot: np.ndarray, blocks: np.ndarray
) -> StackingSet:
    each_set = task.sample.clean, *task.sample.augmented
    tables = [one.features[stacking.rows] for one in each_set if one.features is not None]
    folds = folds_along_possible_date(task.sample, blocks)[stacking.rows]
    trees, each = fit_trees(tables, first, hot, stacking.weights, folds, task.owners.take(stacking.rows))
    return stacking.with_more(each, trees=trees)


def with_fitted_predictors(task: Task, blocks: np.ndarray) -> StackingSet:
    """The task's stacking set, with every predictor. Rows with the same code in `blocks` share a fold."""
    clean = task.sample.clean
    pooling = fit_pooling(clean.labels, clean.logits.shape[-1])
    labels = clean.labels.reshape(len(clean), -1)
    if pooling is not None:
        labels = np.asarray(pooling.column_of_class, int)[labels]
    folds = assign_folds(clean, blocks, FOLDS)
    has_features = task.projection is not None or _logits_serve_as_features(task)
    stacking = sample_stacking_set(task, labels, pooling, folds, has_features)

    # The parts below are stored, with numbers for each class, which would give away the rows of a very rare one.
    # Those rows get the label -1, and so take no part.
    _, tasks, classes = stacking.targets.shape
    known = clean.known_labels if clean.multilabel else labels
    shown = without_rare_classes(known, classes, task.owners)
    hot = one_hot(shown[stacking.rows], classes)
    first = _first_logits(stacking)
    residuals = Residuals.of(np.asarray(softmax(first)), hot, stacking.weights, stacking.folds)
    if tasks * classes <= steps.MAX_ROOT_COLUMNS:
        root_steps, each = steps.fit_root_steps([one.predictors for one in stacking.inputs], residuals)
        stacking = stacking.with_more(each, root_steps=root_steps)
    if not has_features:
        return stacking

    if task.projection is None:
        stacking = _with_projected_logits(stacking, task)
    else:
        stacking = _with_projected_features(stacking, task)
    stacking = _with_gaussians(stacking, task, shown, folds)

    owners = task.owners.take(stacking.rows)
    neighbourhood, each = fit_neighbourhood(stacking.components, hot, stacking.weights, stacking.folds, owners)
    stacking = stacking.with_more(each, neighbourhood=neighbourhood)

    centres = choose_centres(stacking.components[0], steps.MAX_CENTRES, owners)
    if len(centres):
        kernel_steps, each = steps.fit_kernel_steps(stacking.components, centres, residuals)
        stacking = stacking.with_more(each, kernel_steps=kernel_steps)

    return _with_trees(stacking, task, first, hot, blocks) if task.is_table else stacking
