"""Each period's accuracy, from its own labels and from those of the periods around it.

Accuracy is the frozen mean confidence plus a residual. The residual is a Gaussian process over periods: a part that
fades with some memory, and a part of each period's own. Its size, memory and own share are not known, so a Kalman
smoother runs for each of a grid of them, and the results are averaged by their likelihood.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from adats_jax.monitoring.rates import ERRORS_FOR_95_PERCENT, UNREPRESENTED_ERROR
from adats_jax.numerics.softmax import softmax
from adats_jax.tracking.summary import PeriodSummary

# From no drift at all to drift that takes a classifier to chance.
_SIZES, _MEMORIES, _OWN_SHARES = np.geomspace(0.005, 0.4, 10), (0.5, 0.8, 0.93, 0.98, 0.997), (0.01, 0.1, 0.3, 0.7)
_OUTLIER_ERRORS = 3.0  # In standard errors. Chance gives that once in 370 periods.


def _smooth(observed: np.ndarray, noise: np.ndarray, extra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of each period's residual. `extra` is added to the variance of its own part."""
    size, memory, own_share = np.array(list(itertools.product(_SIZES, _MEMORIES, _OWN_SHARES))).T
    lasting = size**2 * (1 - own_share)
    own, observed, noise = size**2 * own_share + extra[:, None], observed[:, None], noise[:, None]

    means, variances, log_likelihood = np.zeros_like(own), np.zeros_like(own), np.zeros_like(size)
    mean, variance = 0 * size, lasting
    for step, total_noise in enumerate(own + noise):
        mean, variance = memory * mean, memory**2 * variance + (1 - memory**2) * lasting
        total, error = variance + total_noise, observed[step] - mean
        if np.isfinite(noise[step, 0]):
            log_likelihood -= 0.5 * (np.log(total) + error**2 / total)
        means[step], variances[step] = mean, variance = (
            mean + variance / total * error,
            variance * (1 - variance / total),
        )
    for step in reversed(range(len(own) - 1)):
        ahead = memory**2 * variances[step] + (1 - memory**2) * lasting
        gain = memory * variances[step] / ahead
        means[step] += gain * (means[step + 1] - memory * means[step])
        variances[step] += gain**2 * (variances[step + 1] - ahead)

    trust = own / (own + noise)  # In a period's own labels, for its own part.
    means, variances = means + trust * (observed - means), (1 - trust) ** 2 * variances + (1 - trust) * own
    weights = softmax(log_likelihood)
    mean = means @ weights
    return mean, (variances + np.square(means - mean[:, None])) @ weights


def _smoothed_residuals(summaries: Sequence[PeriodSummary]) -> tuple[np.ndarray, np.ndarray]:
    observed, before, extra = np.array(
        [(one.residual or 0, one.confidence_before, one.outcome_variance) for one in summaries]
    ).T
    per_spread = np.array([np.inf if one.residual is None else one.noise for one in summaries])
    # Labels vary most at an accuracy of a half. A first pass takes that, and finds the accuracy for the second.
    rough = (before + _smooth(observed, per_spread / 4, extra)[0]).clip(0, 1)
    noise = per_spread * np.minimum(rough * (1 - rough) + per_spread, 1 / 4)
    means, variances = _smooth(observed, noise, extra)
    # Smoothing would flatten one bad day. So a period far from what the others predict is let stand on its own.
    # Without its own labels, a period's error is its error with them over this.
    left_out = (1 - variances / (noise + 1e-12)).clip(0.1, 1)
    is_outlier = np.square(observed - means) > _OUTLIER_ERRORS**2 * (noise + 1e-12) * left_out
    if is_outlier.any():
        means, variances = _smooth(observed, noise, extra + is_outlier * np.square((observed - means) / left_out))
    return means, variances + _lasting_noise(summaries, noise)


def _lasting_noise(summaries: Sequence[PeriodSummary], noise: np.ndarray) -> np.ndarray:
    """If the same groups are labelled period after period, their quirks do not average out."""
    labelled = np.flatnonzero(np.isfinite(noise))
    sketches = [set(summaries[step].group_sketch) for step in labelled]
    returning = [len(now & before) / len(now) for before, now in itertools.pairwise(sketches) if now]
    if not returning:
        return np.zeros(len(noise))
    return np.mean(returning) * np.interp(range(len(noise)), labelled, noise[labelled])


def estimate_accuracies(summaries: Sequence[PeriodSummary]) -> list[tuple[float, tuple[float, float]]]:
    """Each period's accuracy, and a 95% interval. Neither goes beyond what the rows without a label allow."""
    residuals, variances = _smoothed_residuals(summaries)
    rows, labelled, correct, before, after, represented = np.array(
        [
            (one.rows, one.labelled, one.correct, one.confidence_before, one.confidence_after, one.represented)
            for one in summaries
        ]
    ).T
    # A period without labels is taken to be as well represented as its neighbours.
    steps, known = np.arange(len(rows)), np.flatnonzero(represented)
    represented = np.interp(steps, known, represented[known]) if len(known) else represented
    estimates = represented * (before + residuals) + (1 - represented) * after
    reach = ERRORS_FOR_95_PERCENT * np.hypot(represented * np.sqrt(variances), (1 - represented) * UNREPRESENTED_ERROR)
    least, most = correct / rows, (correct + rows - labelled) / rows
    estimates = estimates.clip(least, most)
    lows, highs = (estimates - reach).clip(least, most), (estimates + reach).clip(least, most)
    return list(zip(estimates.tolist(), zip(lows.tolist(), highs.tolist(), strict=True), strict=True))
