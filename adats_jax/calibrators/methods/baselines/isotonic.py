"""Isotonic regression of each class against the rest, with the results scaled to sum to 1 (Zadrozny and Elkan)."""

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.cross_validation.cross_fitting import cross_fitted
from adats_jax.calibrators.methods.baselines.solving import calibration_rows, warn_of_absent_classes
from adats_jax.calibrators.scaling import Features, LogitMap, Logits, weights_record
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.numerics.softmax import FAR, centre, largest
from adats_jax.runtime.chunks import round_up
from adats_jax.runtime.records import Stored, float32, namespace
from adats_jax.statistics.effective_size import effective_weights

_STEP_BLOCK = 16  # Steps are padded to a multiple of this, so that refits seldom need compiling.
# In log-odds. Scores this close count as tied, so that no step is steep enough for rounding to move a probability.
_RESOLUTION = 2.0**-7


def _log_odds(logits: Logits) -> Logits:
    """The log-odds of each class against the rest. Unlike a probability, they keep their precision near 1."""
    xp = namespace(logits)
    centred = xp.maximum(centre(logits), -FAR)
    weights = xp.exp(centred)
    is_top = centred == largest(centred)
    below_the_top = xp.where(is_top, 0, weights).sum(axis=1, keepdims=True)
    at_the_top = xp.where(is_top, weights, 0).sum(axis=1, keepdims=True)
    rest = xp.where(is_top, below_the_top + (at_the_top - 1), below_the_top + (at_the_top - weights))
    return centred - xp.log(rest)


@weights_record
class Isotonic(LogitMap, kind="isotonic", takes_numpy=True):
    """Each class's probability starts at `lowest`, and climbs by each of `rises` along a ramp of log-odds."""

    lowest: Float[Stored, " classes"]
    starts: Float[Stored, "steps classes"]
    widths: Float[Stored, "steps classes"]
    rises: Float[Stored, "steps classes"]

    def mapped(self, logits: Logits, features: Features | None) -> Logits:
        xp = namespace(logits)
        climbed = xp.clip((_log_odds(logits)[:, None] - self.starts) / self.widths, 0, 1)
        return xp.log(self.lowest + (climbed * self.rises).sum(axis=1))


def _fit_class(levels: np.ndarray, weights: np.ndarray, hits: np.ndarray, classes: int) -> tuple[float, np.ndarray]:
    """The lowest probability, and the start, width and rise of each step. `levels` are the distinct scores."""
    from scipy.optimize import isotonic_regression

    levels, hits, weights = (values[weights > 0] for values in (levels, hits, weights))
    firsts = isotonic_regression(hits / weights, weights=weights).blocks[:-1]
    block_hits = np.add.reduceat(hits, firsts)
    block_weights = np.add.reduceat(weights, firsts)
    rates = block_hits / block_weights
    # A block with no row of the class would give it a probability of 0, and a later row an infinite loss. It gets
    # half a row, shared among the classes.
    if rates[0] == 0:
        next_rate = rates[1] if len(rates) > 1 else 1
        rates[0] = min(1 / classes / (block_weights[0] + 1), next_rate, 1)
    starts = levels[firsts[1:] - 1]
    return rates[0], np.stack([starts, levels[firsts[1:]] - starts, np.diff(rates)])


def _fit(task: Task) -> Fitted:
    outputs = calibration_rows(task)
    weights = effective_weights(outputs.row_weights).astype(np.float64)
    classes = outputs.num_classes
    rounded = np.round(_log_odds(outputs.logits).T / _RESOLUTION) * _RESOLUTION
    distinct = [np.unique(scores, return_inverse=True) for scores in rounded]

    def fit(chosen: np.ndarray) -> Isotonic:
        kept = weights * (np.bincount(chosen, minlength=len(weights)) > 0)
        fits = []
        for label, (levels, index) in enumerate(distinct):
            totals = np.bincount(index, kept)
            hits = np.bincount(index, kept * (outputs.labels == label))
            fits.append(_fit_class(levels, totals, hits, classes))
        longest = max(1, *(steps.shape[1] for _, steps in fits))
        table = np.zeros((3, round_up(longest, _STEP_BLOCK), classes), np.float32)
        table[1] = 1  # A padded step has a width of 1 and no rise.
        for label, (_, steps) in enumerate(fits):
            table[:, : steps.shape[1], label] = steps
        return Isotonic(task.temperature, float32([lowest for lowest, _ in fits]), *table)

    scaler = fit(np.arange(len(weights)))
    fitted = task.fitted(scaler, *warn_of_absent_classes(task))
    return cross_fitted(task, fitted, fit)


def fit_isotonic(tasks: list[Task]) -> list[Fitted]:
    return list(map(_fit, tasks))
