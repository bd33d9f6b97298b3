"""The rows that the stack is fitted on. No predictor of a row has seen a label from that row's fold."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.class_sampling import sample_rows
from adats_jax.calibrators.methods.adaptive.base import fit_base
from adats_jax.calibrators.methods.adaptive.pooling import Pooling
from adats_jax.calibrators.methods.adaptive.predictors.gaussians import Gaussians
from adats_jax.calibrators.methods.adaptive.predictors.logit_features import LogitProjection
from adats_jax.calibrators.methods.adaptive.predictors.neighbourhood import Neighbourhood
from adats_jax.calibrators.methods.adaptive.predictors.steps import KernelSteps, RootSteps
from adats_jax.calibrators.methods.adaptive.predictors.trees import Trees
from adats_jax.calibrators.methods.adaptive.stack import Predictors, Prior, logit_predictors
from adats_jax.calibrators.methods.adaptive.stacked import for_stack, tempered_logs
from adats_jax.calibrators.task import Stream, Task
from adats_jax.numerics.projection import Projected
from adats_jax.numerics.softmax import Logits, flushed_exp, one_hot
from adats_jax.numerics.softmax_regression import LOWEST_LOG
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import NumpyOrJax, float32
from adats_jax.statistics.effective_size import design_effect, effective_weights, standard_error

_MAX_ROWS_WITH_FEATURES = 16_384  # Their kernel matrix takes 48 MiB.
_MAX_VALUES = 2**22  # In one predictor, over clean and augmented rows: 16 MiB.
_MIN_ROWS = 4096  # However many classes there are, the stack gets this many rows if they exist.
# Label smoothing: this many imaginary rows are spread over the wrong classes. A few real rows cannot show that those
# are very unlikely, or impossible.
_IMAGINARY_MISTAKES = 0.35


class StackInputs(NamedTuple):
    """What the stack and the detector read of the clean rows, or of one augmented copy of them."""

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
    inputs: list[StackInputs]  # The clean rows first, and then each augmented copy.
    temperature: np.ndarray  # The one that `logs` are scaled by. Unlike the task's, it allows for a class bias.
    prior: Prior
    floor: np.ndarray  # Each column's share of the imaginary rows, as a probability.
    pooling: Pooling | None
    root_steps: RootSteps | None = None
    gaussians: Gaussians | None = None
    neighbourhood: Neighbourhood | None = None
    kernel_steps: KernelSteps | None = None
    trees: Trees | None = None
    logit_projection: LogitProjection | None = None

    @property
    def components(self) -> list[np.ndarray]:
        """Those of each of the `inputs`."""
        return [one.projected.components for one in self.inputs if one.projected is not None]

    def standard_error(self, values: np.ndarray) -> float:
        """That of the weighted mean of a value for each row.

        Where the rows drift, it varies more from stretch to stretch than their units alone would make it.
        """
        return max(standard_error(values, self.weights, units) for units in (self.units, self.folds))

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


def sample_stacking_set(
    task: Task, labels: np.ndarray, pooling: Pooling | None, folds: np.ndarray, has_features: bool
) -> StackingSet:
    """A sample of the rows, the base model, and the predictors that need no fitting. `predictors/` adds the rest."""
    clean = task.sample.clean
    augmented = task.sample.augmented
    assert clean.groups is not None
    classes = clean.logits.shape[-1] if pooling is None else len(pooling.kept) + 1
    count = max(_MIN_ROWS, _MAX_VALUES // (labels.shape[1] * classes * (1 + len(augmented))))
    if has_features:
        count = min(count, _MAX_ROWS_WITH_FEATURES)
    rng = np.random.default_rng([task.seed, Stream.STACK])
    rows, factors = sample_rows(clean.labels, clean.num_classes, count, rng)

    logs = map_rows(functools.partial(_pooled_logs, task.temperature, pooling), clean.logits, rows=rows)
    hot = one_hot(labels[rows], classes)
    weights = effective_weights(clean.row_weights)[rows] * factors
    weights /= design_effect((hot - flushed_exp(logs)).reshape(len(rows), -1), weights, clean.groups[rows])
    floor = _floor(hot, weights)
    targets = _smoothed(hot, floor, logs)
    temperature, prior = fit_base(logs, task.temperature, targets, weights)

    each = [
        map_rows(functools.partial(_pooled_logs, temperature, pooling), one.logits, rows=rows)
        for one in (clean, *augmented)
    ]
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
