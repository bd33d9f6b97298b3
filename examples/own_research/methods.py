"""A calibration method in NumPy and SciPy: the temperature is a power of the features' length."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax


def fit_by_norm(
    logits: np.ndarray, labels: np.ndarray, features: np.ndarray
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    usual = np.linalg.norm(features, axis=1).mean()

    def log_probabilities(parameters: np.ndarray, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        length = np.linalg.norm(features, axis=1, keepdims=True) / usual + 1e-6
        return log_softmax(logits / np.exp(parameters[0] + parameters[1] * np.log(length, dtype=float)), axis=1)

    def nll(parameters: np.ndarray) -> float:
        return -log_probabilities(parameters, logits, features)[np.arange(len(labels)), labels].mean()

    best = minimize(nll, np.zeros(2)).x
    return lambda logits, features: np.exp(log_probabilities(best, logits, features))
