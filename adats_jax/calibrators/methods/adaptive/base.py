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
# Student's prior on a log-temperature below 0. Its tails are heavy, because scores may come at any scale.
_SHARPENING_DEVIATION = 0.3
_SHARPENING_DEGREES = 4


def _shrunk(log_temperature: float, error: float) -> float:
    """Pull a log-temperature below 0 towards 0, by more when its standard `error` is large.

    A temperature under 1 rests on mistakes that were not seen, and few rows may lack them by luck.
    """
    if log_temperature >= 0:
        return log_temperature
    prior_variance = (_SHARPENING_DEGREES * _SHARPENING_DEVIATION**2 + log_temperature**2) / (_SHARPENING_DEGREES + 1)
    return log_temperature * prior_variance / (prior_variance + error**2)


def fit_base(
    logs: np.ndarray, temperature: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, Prior]:
    """Fit softmax(slope * log p + bias), for log p at `temperature`. Returns the new temperature, and the bias.

    The two are fitted together because a large bias, as after down-sampled negatives, distorts the best single
    temperature. The bias's variance is by empirical Bayes, with MacKay's update, so it is as large as the rows show.
    """
    values, (spread,) = standardised([unmasked(logs)], logs)
    biases = logs[0].size
    parameters = np.zeros(1 + biases)
    variance = 1.0
    hessian = None
    ones = np.ones((len(logs), 1), np.float32)
    for _ in range(_ROUNDS):
        penalties = np.repeat([_SLOPE_PENALTY, 1 / variance], [1, biases])
        problem = SoftmaxRegression(
            offset=logs,
            predictors=values,
            covariates=ones,
            targets=targets,
            precision=np.diag(penalties),
            is_nonnegative=np.zeros(1 + biases, bool),
        )
        parameters, hessian = problem.solve(parameters, weights, hessian)
        posterior_variances = np.diag(np.linalg.inv(hessian + np.diag(penalties)))
        well_determined = max(0, biases - posterior_variances[1:].sum() / variance)
        variance = (np.square(parameters[1:]).sum() + _USUAL_BIAS**2) / (well_determined + 1)

    slope = max(_LEAST_SLOPE, 1 + parameters[0] / spread)
    relative_error = np.sqrt(posterior_variances[0]) / (spread * slope)
    typical = np.median(temperature)  # A multi-label task has one for each label.
    factor = np.exp(_shrunk(np.log(typical / slope), relative_error)) / typical
    bias = float32(parameters[1:]).reshape(logs.shape[1:])
    return float32(temperature * factor), Prior(bias, variance)
