"""The one learner from labels, for `adapt` and the tracker: softmax regressions on top of a calibrator.

With l the frozen log-probabilities and x the row's covariates, expert e predicts
softmax((1 + slope_e) l + x @ coefficients_e). A tracker serves a weighted mean of the experts and the calibrator.

Each expert has a Gaussian belief about its parameters, which labels update by Newton's method (a Laplace filter).
The likelihood is conditional on scores and features, so choosing rows by those does not bias it.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.numerics.softmax_regression import SoftmaxRegression
from adats_jax.runtime.records import float32

# Rows unlike any labelled one become anchors, whose targets are the probabilities that they had. Together they have
# this share of the labels' weight. With less, a rare class's mean probability strayed by half when only the top 2% of
# scores had labels. With more, little was learnt from such labels on the streams of docs/results.md.
ANCHOR_WEIGHT = 0.5
_MAX_COMPONENTS = 16
_MAX_COEFFICIENTS = 160  # For one expert. An update takes time as the square of this.
_TOLERANCE = 0.002  # Newton's, in nats. It is tight since a few labels gain little, which adds up over many periods.


class Belief(NamedTuple):
    """A Gaussian over the parameters of each expert of a family: the slope, then each class's coefficients in turn."""

    means: np.ndarray
    covariances: np.ndarray


class Examples(NamedTuple):
    """Rows to learn from."""

    logs: np.ndarray  # The calibrator's floored log-probabilities.
    covariates: np.ndarray  # A 1 for the bias, and then any components of the features.
    targets: np.ndarray  # One-hot labels, or for an anchor its probabilities.
    weights: np.ndarray


def component_count(classes: int) -> int:
    """How many principal components of the features an expert can afford, with this many classes."""
    return min(_MAX_COMPONENTS, _MAX_COEFFICIENTS // classes - 1)


class ExpertFamily:
    """Experts that read the first `width` covariates, and differ only in their priors.

    `deviations` has a row for each expert: the prior's standard deviations for the slope, the biases and the other
    coefficients. Only the commonest classes have coefficients of their own. Those of the rest are fixed at 0.
    """

    def __init__(self, class_shares: np.ndarray, width: int, deviations: np.ndarray) -> None:
        self._width = width
        self._classes = len(class_shares)
        self._own = np.sort(np.argsort(-class_shares, kind="stable")[: _MAX_COEFFICIENTS // width])
        # For each parameter, its column of `deviations`: 0 for the slope, 1 for a bias, 2 for a feature's coefficient.
        kinds_of_one_class = [1] + [2] * (width - 1)
        kinds = np.r_[0, np.tile(kinds_of_one_class, len(self._own))]
        self.is_bias = kinds == 1
        deviations = deviations[:, kinds]
        self.prior = Belief(np.zeros_like(deviations), deviations[:, None] ** 2 * np.eye(deviations.shape[1]))

    def coefficients(self, parameters: np.ndarray, width: int) -> np.ndarray:
        """The parameters without the slope, shaped (experts, `width`, classes) as a `Mixture` holds them."""
        dense = np.zeros((len(parameters), width, self._classes), np.float32)
        dense[:, : self._width, self._own] = parameters[:, 1:].reshape(len(dense), -1, self._width).transpose(0, 2, 1)
        return dense

    def uncertainty(self, belief: Belief) -> np.ndarray:
        """For each expert: the variance of the log-odds of two classes, in a typical row."""
        count = len(self._own)
        blocks = belief.covariances[:, 1:, 1:].reshape(-1, count, self._width, count, self._width)
        return 2 * (np.einsum("ecwcw->e", blocks) - np.einsum("ecwdw->e", blocks) / count) / (count - 1)

    def update(self, belief: Belief, rows: Examples) -> tuple[Belief, np.ndarray]:
        """Each expert's posterior, and its log marginal likelihood of these labels, by Laplace's approximation."""
        logs = float32(rows.logs)[:, None]
        weights = float32(rows.weights)
        means = []
        covariances = []
        evidence = []
        for mean, precision in zip(belief.means, np.linalg.inv(belief.covariances), strict=True):
            problem = SoftmaxRegression(
                offset=logs,
                predictors=logs[None],
                covariates=rows.covariates[:, : self._width],
                targets=rows.targets[:, None],
                precision=precision,
                is_nonnegative=np.zeros(len(mean), bool),
                prior_mean=mean,
                own_classes=self._own,
            )
            mode, hessian = problem.solve(mean, weights, tolerance=_TOLERANCE)
            covariance = np.linalg.inv(precision + hessian)
            means.append(mode)
            covariances.append((covariance + covariance.T) / 2)
            log_occam_factor = np.linalg.slogdet(precision @ covariance)[1] / 2
            evidence.append(log_occam_factor - problem.loss(mode, weights)[0])
        return Belief(np.array(means), np.array(covariances)), np.array(evidence)
