"""A floor under probabilities of 0, which no temperature could raise."""

import dataclasses

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.best_temperature import best_temperature
from adats_jax.calibrators.preprocessing.fillers import SEARCH_VALUES
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import MASKED, Logits, at_labels, centre, flushed_exp, log_softmax, scale
from adats_jax.runtime.records import Stored, float32, namespace, weights_record
from adats_jax.statistics.effective_size import effective_size

_BELOW_THE_SMALLEST = float(np.log(20))  # The default floor is a twentieth of the smallest probability seen.
_NATS_TO_MOVE = 2.0  # The default gives way to a floor that gains this much: a likelihood-ratio test at 5%.


@weights_record
class Floor:
    """Raises probabilities of 0. If `smooths` is 1, every p becomes p + floor; if it is 0, only zeros change."""

    log_floor: Float[Stored, ""]
    smooths: Float[Stored, ""]

    def __call__(self, logits: Logits) -> Logits:
        xp = namespace(logits)
        logs = log_softmax(centre(logits))
        larger = xp.maximum(logs, self.log_floor)
        smoothed = larger + xp.log1p(flushed_exp(xp.minimum(logs, self.log_floor) - larger))
        return xp.where(self.smooths > 0, smoothed, xp.where(logs == MASKED, self.log_floor, logs))


def _total_nll(cells: ClassifierOutputs, log_floor: float) -> float:
    """The NLL with this floor and its best temperature, summed over the effective number of rows."""
    floored = np.asarray(Floor(float32(log_floor), float32(1))(cells.logits))
    scaled = scale(floored, best_temperature(dataclasses.replace(cells, logits=floored)))
    mean = np.average(-at_labels(log_softmax(scaled), cells.labels), weights=cells.row_weights)
    return float(mean * effective_size(cells.row_weights))


def fit_floor(outputs: ClassifierOutputs, has_impossible_labels: bool) -> Floor:
    """The floor that, with its own best temperature, gives the lowest NLL."""
    stride = max(1, min(len(outputs) // 256, outputs.logits.size // SEARCH_VALUES))
    cells = outputs.take(slice(None, None, stride)).as_cells()
    logs = log_softmax(centre(cells.logits))
    default = min(float(logs[logs > MASKED].min()), -1.0) - _BELOW_THE_SMALLEST
    if not has_impossible_labels and (logs > MASKED).all():
        return Floor(float32(default), smooths=float32(0))
    # If no label has a probability of 0, a lower floor would always seem better.
    lowest = 2 * default if has_impossible_labels else default
    grid = (*-np.geomspace(1.5, -lowest, 10), default)
    nll = {float(value): _total_nll(cells, value) for value in grid}
    for step in (1.15, 1.06):  # Refine on both sides of the best so far.
        best = min(nll, key=nll.__getitem__)
        for value in (best / step, max(lowest, best * step)):
            nll[value] = _total_nll(cells, value)
    best = min(nll, key=nll.__getitem__)
    is_clearly_better = nll[best] < nll[default] - _NATS_TO_MOVE
    return Floor(float32(best if is_clearly_better else default), smooths=float32(1))
