"""How much weighted, grouped rows are worth. Intervals, tests and thresholds take their sample size from here.

`units` has a code for each row. Rows with different codes are independent, and those with the same code may not be.
"""

import numpy as np

from adats_jax.numerics.small_cells import cell_sums


def _unit_weights(weights: np.ndarray, units: np.ndarray | None) -> np.ndarray:
    return weights.astype(np.float64) if units is None else np.bincount(units, weights)


def effective_size(weights: np.ndarray, units: np.ndarray | None = None) -> float:
    """Kish's effective sample size, (sum W)^2 / sum W^2, where W is the total weight of a unit."""
    totals = _unit_weights(weights, units)
    return float(totals.sum() ** 2 / np.square(totals).sum())


def running_effective_size(weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The `effective_size` of the first row, of the first two, and so on."""
    if np.bincount(units).max(initial=1) == 1:  # The usual case needs no sort, and a fit comes here for each class.
        return np.cumsum(weights, dtype=np.float64) ** 2 / np.cumsum(np.square(weights, dtype=np.float64))
    order = np.argsort(units, kind="stable")
    ordered = weights[order].astype(np.float64)
    before = np.cumsum(ordered) - ordered
    before -= before[np.searchsorted(units[order], units[order])]  # The weight of the same unit's earlier rows.
    added_squares = np.empty(len(order))
    added_squares[order] = ordered * (2 * before + ordered)
    return np.cumsum(weights, dtype=np.float64) ** 2 / np.cumsum(added_squares)


def effective_weights(weights: np.ndarray, units: np.ndarray | None = None) -> np.ndarray:
    """The weights, scaled to add up to their effective size, so that they can be set against a prior."""
    return (weights * (effective_size(weights, units) / weights.sum(dtype=np.float64))).astype(np.float32)


def design_effect(residuals: np.ndarray, weights: np.ndarray, units: np.ndarray) -> float:
    """Kish's design effect: how many times more a sum of residuals varies than it would if each row were a unit.

    It is 10 if each row comes ten times, and near 1 for groups whose rows err independently.
    """
    if np.bincount(units).max() == 1:
        return 1.0
    weighted = weights[:, None] * (residuals - np.average(residuals, axis=0, weights=weights))
    clustered_variance = np.square(cell_sums(weighted, units)).sum()
    independent_variance = np.square(weighted).sum() + 1e-30
    return max(1.0, float(clustered_variance / independent_variance))


def standard_error(values: np.ndarray, weights: np.ndarray, units: np.ndarray) -> float:
    """The cluster-robust standard error of the weighted mean."""
    residuals = np.bincount(units, weights * (values - np.average(values, weights=weights)))
    return float(np.sqrt(np.square(residuals).sum()) / weights.sum(dtype=np.float64))


def errors_for_95_percent(weights: np.ndarray, units: np.ndarray) -> float:
    """The half-width of a 95% interval, in standard errors: 1.96 for many units, and more for few (Student's t).

    A variance is a sum of squares, so its degrees of freedom come from the squared weights (Satterthwaite).
    """
    from scipy.special import stdtrit

    degrees = max(1.0, effective_size(np.square(_unit_weights(weights, units))) - 1)
    return float(stdtrit(degrees, 0.975) * np.sqrt((degrees + 1) / degrees))
