"""Predictors that mend what a first stack still gets wrong: one Newton step of a logistic regression for each class.

The steps are taken on two roots of the probabilities, and on a wide and a narrow kernel over the features.
A column is a class of a task, so arrays here are (rows, tasks * classes).
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.stack import Predictors
from adats_jax.numerics.kernels import Landmarks, as_landmarks, kernel, kernel_penalty, padded_count, typical_distance
from adats_jax.numerics.newton_step import Step, newton_step
from adats_jax.numerics.projection import Components
from adats_jax.runtime.chunks import pad_rows
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, weights_record

MAX_CENTRES = 768  # A solve takes their number cubed, and there is one for each class, kernel and fold.
MAX_ROOT_COLUMNS = 256  # A step on the roots has a weight for each pair of columns.
_MAX_SOLVES = 30  # With more classes or labels than this, they share one Hessian.
_LEAST_CURVATURE = 1e-6
# The penalties and widths were chosen on the development data of docs/results.md.
_ROOT_PENALTY = 0.2
_ROOT_OF_STEP = {"square_root_step": "square_root", "eighth_root_step": "eighth_root"}


class _Kernel(NamedTuple):
    width: float  # As a share of the median squared distance from a row to a centre.
    penalty: float
    most_centres: int  # A wide kernel is smooth, so it needs fewer.
    precision: type  # The dtype to solve in. A wide kernel's columns are nearly alike, so float32 would not do.


# In float64, the narrow kernel would make a fit up to half as long again, and move no probability by 0.0001.
_KERNELS = {
    "wide_step": _Kernel(width=1.0, penalty=0.02, most_centres=256, precision=np.float64),
    "narrow_step": _Kernel(width=0.25, penalty=0.01, most_centres=MAX_CENTRES, precision=np.float32),
}


class Residuals(NamedTuple):
    """The derivatives of the first stack's log-likelihood, for its probabilities q. Both include row weights."""

    gradients: np.ndarray  # The one-hot label less q.
    curvatures: np.ndarray  # q (1 - q).
    classes: int
    folds: np.ndarray

    @classmethod
    def of(cls, probabilities: np.ndarray, hot: np.ndarray, weights: np.ndarray, folds: np.ndarray) -> "Residuals":
        """From the one-hot labels `hot`. A cell with no label counts for nothing, and nor does a class with no rows."""
        counts = weights[:, None, None] * hot.any(axis=-1, keepdims=True)
        gradients = counts * (hot - probabilities) * hot.any(axis=0)
        curvatures = counts * np.maximum(probabilities * (1 - probabilities), _LEAST_CURVATURE)
        return cls(gradients.reshape(len(hot), -1), curvatures.reshape(len(hot), -1), hot.shape[-1], folds)

    def step(self, basis: np.ndarray, penalty: np.ndarray) -> Step:
        """One Newton step of a logistic regression on the columns of `basis`, for each class.

        For the basis B and the first stack's probabilities q, class k gets (B' C_k B + penalty)^-1 B' W (y_k - q_k),
        where C_k = W diag(q_k (1 - q_k)).
        """
        columns = self.gradients.shape[1]
        solves = columns // 2 if self.classes == 2 else columns  # A yes and its no have the same curvature.
        if solves > _MAX_SOLVES:
            solves = 1
        shared = self.curvatures.reshape(len(basis), solves, -1).mean(axis=-1)
        return newton_step(basis, self.gradients, shared, penalty, self.folds)


@weights_record
class RootSteps:
    """Each class's step is linear in the roots of all the probabilities, so it learns which classes are confused."""

    weights: dict[str, Stored]
    intercepts: dict[str, Stored]

    def predictors(self, of_logits: Predictors) -> Predictors:
        return {
            name: of_logits[_ROOT_OF_STEP[name]].reshape(-1, len(weights)) @ weights + self.intercepts[name]
            for name, weights in self.weights.items()
        }

    def only(self, names: Collection[str]) -> "RootSteps":
        return RootSteps({name: one for name, one in self.weights.items() if name in names}, self.intercepts)


def fit_root_steps(sets: Sequence[Predictors], residuals: Residuals) -> tuple[RootSteps, list[Predictors]]:
    """The steps as fitted on all rows, and the out-of-fold predictors of each set.

    `sets` are the `logit_predictors` of the clean rows, and then of each augmented copy of them.
    """
    steps = RootSteps({}, {})
    out_of_fold: list[Predictors] = [{} for _ in sets]
    for name, root in _ROOT_OF_STEP.items():
        roots = [np.reshape(one[root], residuals.gradients.shape) for one in sets]
        mean = roots[0].mean(axis=0)
        spread = np.sqrt(roots[0].var(axis=0).sum()) + 1e-3
        bases = [np.column_stack([(one - mean) / spread, np.ones(len(one), np.float32)]) for one in roots]
        step = residuals.step(bases[0], _ROOT_PENALTY * np.eye(len(mean) + 1))
        steps.weights[name] = float32(step.whole[:-1] / spread)
        steps.intercepts[name] = float32(step.whole[-1] - mean @ steps.weights[name])
        for predictors, basis in zip(out_of_fold, bases, strict=True):
            predictors[name] = step.out_of_fold(basis, residuals.folds)
    return steps, out_of_fold


@weights_record
class KernelSteps:
    """Each class's step is a kernel regression on the features, so it learns where the classifier errs."""

    centres: Landmarks
    inverse_widths: dict[str, Stored]
    coefficients: dict[str, Float[Stored, "_ columns"]]  # For the first centres.

    def predictors(self, components: Components) -> Predictors:
        return self.centres.from_distances(self._steps, components)

    def only(self, names: Collection[str]) -> "KernelSteps | None":
        """The steps of these names, with just the centres that they read."""
        centres = self.centres.without_padding()
        count = len(centres.squared_lengths)
        coefficients = {name: values[:count] for name, values in self.coefficients.items() if name in names}
        if not coefficients:
            return None
        read = max(map(len, coefficients.values()))
        centres = Landmarks(centres.points[:, :read], centres.squared_lengths[:read])
        return KernelSteps(centres, self.inverse_widths, coefficients)

    def _steps(self, distances: NumpyOrJax) -> Predictors:
        return {
            name: kernel(distances[:, : len(coefficients)], self.inverse_widths[name]) @ coefficients
            for name, coefficients in self.coefficients.items()
        }


def fit_kernel_steps(
    sets: Sequence[np.ndarray], centres: np.ndarray, residuals: Residuals
) -> tuple[KernelSteps, list[Predictors]]:
    """As `fit_root_steps`, for the components of each set. The `centres` used no label, so all folds share them."""
    centres = centres[np.random.default_rng(0).permutation(len(centres))]  # So that the first are spread over all.
    steps = KernelSteps(as_landmarks(centres), {}, {})
    distances = [np.asarray(steps.centres.squared_distances(one))[:, : len(centres)] for one in sets]
    median = typical_distance(distances[0][:512])
    out_of_fold: list[Predictors] = [{} for _ in sets]
    for name, (width, penalty, most_centres, precision) in _KERNELS.items():
        inverse_width = float32(1 / (width * median))
        steps.inverse_widths[name] = inverse_width
        bases = [np.asarray(kernel(one[:, :most_centres], inverse_width)) for one in distances]
        roughness = kernel_penalty(centres[:most_centres], inverse_width)
        step = residuals.step(np.asarray(bases[0], precision), penalty * roughness)
        steps.coefficients[name] = pad_rows(step.whole, padded_count(len(step.whole)))
        for predictors, basis in zip(out_of_fold, bases, strict=True):
            predictors[name] = step.out_of_fold(basis, residuals.folds)
    return steps, out_of_fold
