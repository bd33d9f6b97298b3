"""The rows that the stack is fitted on. No predictor of a row has seen a label from that row's fold."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from adats_jax.calibrators.class_sampling import sample_rows
from adats_jax.calibrators.folds import assign_folds, unsort_folds
from adats_jax.calibrators.methods.adaptive import steps
from adats_jax.calibrators.methods.adaptive.base import fit_base
from adats_jax.calibrators.methods.adaptive.gaussians import Gaussians, fit_gaussians
from adats_jax.calibrators.methods.adaptive.neighbourhood import Neighbourhood, fit_neighbourhood
from adats_jax.calibrators.methods.adaptive.pooling import Pooling, fit_pooling
from adats_jax.calibrators.methods.adaptive.stack import Predictors, Prior, fit_stack, logit_predictors
from adats_jax.calibrators.methods.adaptive.stacked import for_stack, tempered_logs
from adats_jax.calibrators.methods.adaptive.steps import KernelSteps, Residuals, RootSteps
from adats_jax.calibrators.task import Task
from adats_jax.inputs.anonymity import capped_weights, choose_centres, without_rare_classes
from adats_jax.limits import FOLDS
from adats_jax.numerics.effective_size import design_effect, effective_weights
from adats_jax.numerics.projection import Projected, project
from adats_jax.numerics.softmax import Logits, flushed_exp, one_hot, softmax
from adats_jax.numerics.softmax_regression import LOWEST_LOG
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import NumpyOrJax, float32

_MAX_ROWS_WITH_FEATURES = 16_384  # Their kernel matrix takes 48 MiB.
_MAX_VALUES = 2**22  # In one predictor, over all rows and copies: 16 MiB.
_MIN_ROWS = 4096  # However many classes there are, the stack gets this many rows if they exist.
# Label smoothing: this many imaginary rows are spread over the wrong classes. A few real rows cannot show that those
# are very unlikely, or impossible.
_IMAGINARY_MISTAKES = 0.35


class StackInputs(NamedTuple):
    """What the stack and the detector read of the clean rows, or of one perturbed copy of them."""

    logs: np.ndarray
    predictors: Predictors
    projected: Projected | None = None

    def with_more(self, predictors: Predictors) -> "StackInputs":
        shaped = {name: values.reshape(self.logs.shape) for name, values in predictors.items()}
        return self._replace(predictors=self.predictors | shaped)


@dataclasses.dataclass(frozen=True)
class StackingSet:
    rows: np.ndarray  # Indices into the task's sample, in random order. The other arrays follow that order.
    targets: np.ndarray  # The labels, one-hot and smoothed, shaped like `logs`.
    weights: np.ndarray  # They add up to the number of independent rows that these are worth.
    sampling_factors: np.ndarray  # They are part of the weights.
    units: np.ndarray
    folds: np.ndarray
    inputs: list[StackInputs]  # The clean rows first, and then each perturbed copy.
    temperature: np.ndarray  # The one that `logs` are scaled by. Unlike the task's, it allows for a class bias.
    prior: Prior
    floor: np.ndarray  # Each column's share of the imaginary rows, as a probability.
    pooling: Pooling | None
    root_steps: RootSteps | None = None
    gaussians: Gaussians | None = None
    neighbourhood: Neighbourhood | None = None
    kernel_steps: KernelSteps | None = None

    def with_more(self, each: list[Predictors], **parts: object) -> "StackingSet":
        """Add a part, as fitted on all rows, and its out-of-fold predictors for `each` of the `inputs`."""
        inputs = [one.with_more(more) for one, more in zip(self.inputs, each, strict=True)]
        return dataclasses.replace(self, inputs=inputs, **parts)  # type: ignore[arg-type]


def _pooled_logs(temperature: NumpyOrJax, pooling: Pooling | None, logits: Logits) -> Logits:
    return for_stack(pooling, tempered_logs(temperature, logits))


def _floor(hot: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The probability that label smoothing gives each class.

    An imaginary row weighs as much as the real rows of its class, so that it cannot swamp a class weighted down.
    """
    row_weights = (np.tensordot(weights, hot, 1) + 1e-6 * weights.mean()) / (hot.sum(axis=0) + 1e-6)
    return float32(_IMAGINARY_MISTAKES / (hot.shape[-1] - 1) * row_weights / weights.sum())


def _smoothed(hot: np.ndarray, floor: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """The one-hot labels, smoothed by the `floor`.

    A class that the logits all but rule out gets nothing, or one far-off logit would decide the temperature.
    """
    imaginary = floor * (logs > LOWEST_LOG)
    return (hot + imaginary) / (1 + imaginary.sum(axis=-1, keepdims=True))


def _from_logits(task: Task, labels: np.ndarray, pooling: Pooling | None, folds: np.ndarray) -> StackingSet:
    """A sample of the rows, the base model, and the predictors that need no fitting."""
    clean = task.sample.clean
    copies = task.sample.copies
    assert clean.groups is not None
    classes = clean.logits.shape[-1] if pooling is None else len(pooling.kept) + 1
    count = max(_MIN_ROWS, _MAX_VALUES // (labels.shape[1] * classes * (1 + len(copies))))
    if task.projection is not None:
        count = min(count, _MAX_ROWS_WITH_FEATURES)
    rows, factors = sample_rows(clean.labels, clean.num_classes, count, np.random.default_rng([task.seed, 0]))

    logs = map_rows(Partial(_pooled_logs, task.temperature, pooling), clean.logits, rows=rows)
    hot = one_hot(labels[rows], classes)
    weights = effective_weights(clean.row_weights)[rows] * factors
    weights /= design_effect((hot - flushed_exp(logs)).reshape(len(rows), -1), weights, clean.groups[rows])
    floor = _floor(hot, weights)
    targets = _smoothed(hot, floor, logs)
    temperature, prior = fit_base(logs, task.temperature, targets, weights)

    each = [map_rows(Partial(_pooled_logs, temperature, pooling), one.logits, rows=rows) for one in (clean, *copies)]
    return StackingSet(
        rows=rows,
        targets=targets,
        weights=weights,
        sampling_factors=factors,
        units=clean.groups[rows],
        folds=folds[rows],
        inputs=[StackInputs(one, logit_predictors(one)) for one in each],
        temperature=temperature,
        prior=prior,
        floor=floor,
        pooling=pooling,
    )


def _first_residuals(stacking: StackingSet, hot: np.ndarray) -> Residuals:
    """The errors that are left by a first stack, which reads only the logits. The steps are fitted to these."""
    logs, predictors, _ = stacking.inputs[0]
    first = fit_stack(logs, predictors, stacking.targets, stacking.weights, None, stacking.prior).whole
    probabilities = np.asarray(softmax(logs + first.correction(predictors)))
    return Residuals.of(probabilities, hot, stacking.weights, stacking.folds)


def _with_projected(stacking: StackingSet, task: Task) -> StackingSet:
    """The set, with the components of the features added to each of its inputs."""
    assert task.projection is not None and task.projected is not None
    each = [task.projected.take(stacking.rows)]
    for copy in task.sample.copies:
        assert copy.features is not None
        each.append(project(task.projection, copy.features[stacking.rows]))
    inputs = [one._replace(projected=own) for one, own in zip(stacking.inputs, each, strict=True)]
    return dataclasses.replace(stacking, inputs=inputs)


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


def build_stacking_set(task: Task, blocks: np.ndarray) -> StackingSet:
    """Fit every predictor, on all rows and out of fold. Rows with the same code in `blocks` share a fold."""
    clean = task.sample.clean
    pooling = fit_pooling(clean.labels, clean.logits.shape[-1])
    labels = clean.labels.reshape(len(clean), -1)
    if pooling is not None:
        labels = np.asarray(pooling.column_of_class, int)[labels]
    folds = assign_folds(clean, blocks, FOLDS)
    stacking = _from_logits(task, labels, pooling, folds)

    # The parts below are stored, with numbers for each class, which would give away the rows of a very rare one.
    # Those rows get the label -1, and so take no part.
    _, tasks, classes = stacking.targets.shape
    known = clean.known_labels if clean.multilabel else labels
    shown = without_rare_classes(known, classes, task.owners)
    hot = one_hot(shown[stacking.rows], classes)
    residuals = _first_residuals(stacking, hot)
    if tasks * classes <= steps.MAX_ROOT_COLUMNS:
        root_steps, each = steps.fit_root_steps([one.predictors for one in stacking.inputs], residuals)
        stacking = stacking.with_more(each, root_steps=root_steps)
    if task.projection is None or task.projected is None:
        return stacking

    stacking = _with_projected(stacking, task)
    sets = [one.projected.components for one in stacking.inputs if one.projected is not None]
    weights = capped_weights(effective_weights(clean.row_weights), shown[:, 0], task.owners)
    gaussians, by_fold = fit_gaussians(task.projected.components, shown, weights, folds, classes)
    each = [_out_of_fold_gaussians(by_fold, one, stacking.folds, task.projection.is_embedding) for one in sets]
    stacking = stacking.with_more(each, gaussians=gaussians)

    owners = task.owners.take(stacking.rows)
    neighbourhood, each = fit_neighbourhood(sets, hot, stacking.weights, stacking.folds, owners)
    stacking = stacking.with_more(each, neighbourhood=neighbourhood)

    centres = choose_centres(sets[0], steps.MAX_CENTRES, owners)
    if len(centres):
        kernel_steps, each = steps.fit_kernel_steps(sets, centres, residuals)
        stacking = stacking.with_more(each, kernel_steps=kernel_steps)
    return stacking
