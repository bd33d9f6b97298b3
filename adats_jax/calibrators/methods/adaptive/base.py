"""The model that a stack shrinks towards: one temperature, and as much class bias as the rows bear out."""

import numpy as np

from adats_jax.calibrators.methods.adaptive.stack import Prior, standardised
from adats_jax.numerics.softmax import unmasked
from adats_jax.numerics.softmax_regression import SoftmaxRegression
from adats_jax.runtime.records import float32

_ROUNDS = 4  # Of fitting the biases and then their variance. More change nothing that can be measured.
_USUAL_BIAS = 0.15  # One imaginary bias of this size keeps the variance above 0.
_SLOPE_PENALTY = 1e-2  # Next to none: it only keeps the Hessian invertible.
_LEAST_SLOPE = 0.05  # Scores that rank the classes backwards must still get a positive temperature.


def fit_base(logs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[float, Prior]:
    """Fit softmax(slope * log p + bias). Returns the slope, and the bias with its variance.

    The two are fitted together because a large bias, as after down-sampled negatives, distorts the best single
    temperature. The variance is by empirical Bayes, with MacKay's update, so a bias can be as large as the rows show.
    """
    values, spreads = standardised([unmasked(logs)], logs)
    biases = logs[0].size
    parameters = np.zeros(1 + biases)
    variance = 1.0
    for _ in range(_ROUNDS):
        penalties = np.repeat([_SLOPE_PENALTY, 1 / variance], [1, biases])
        problem = SoftmaxRegression(logs, values, targets, penalties, np.zeros(1 + biases, bool))
        parameters, hessian = problem.solve(parameters, weights)
        posterior_variances = np.diag(np.linalg.inv(hessian + np.diag(penalties)))[1:]
        well_determined = max(0, biases - posterior_variances.sum() / variance)
        variance = (np.square(parameters[1:]).sum() + _USUAL_BIAS**2) / (well_determined + 1)
    slope = max(_LEAST_SLOPE, 1 + parameters[0] / spreads[0])
    return slope, Prior(float32(parameters[1:]).reshape(logs.shape[1:]), variance)
