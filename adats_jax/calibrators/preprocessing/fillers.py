"""A placeholder such as -9999 among the logits, which stands for a class that was ruled out."""

import dataclasses
import functools

import numpy as np

from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import MASKED_GAP
from adats_jax.numerics.softmax import MASKED, Logits, at_labels, largest
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import NumpyOrJax, float32, namespace

SEARCH_VALUES = 2**19  # A sample of this many logits is searched, for a filler or for a floor.
_HIGHEST_FILLER = -99.0  # People fill with -99, -100, -1000 or -9999. No softmax in float32 can tell them from -inf.
_HIGHEST_ROUND_FILLER = -999.0  # In half precision, real logits above this may be whole numbers too.
_FILLED_ROWS = 0.01  # A value that is not round must be in this share of the rows.
_NEAR_THE_FILLER = 0.75  # A logit below this fraction of the filler counts as the filler.


def without_filler(filler: NumpyOrJax, logits: Logits) -> Logits:
    """The logits with -inf in place of the filler.

    Half precision moves a filler a little, so whatever is near it counts too. A row's largest logit always stays.
    """
    is_filler = (logits < _NEAR_THE_FILLER * filler) & (logits < largest(logits))
    return namespace(logits).where(is_filler, MASKED, logits)


def find_filler(outputs: ClassifierOutputs, gaps: np.ndarray) -> np.ndarray | None:
    """The placeholder among the logits, or None if there is none. `gaps` are from `label_gaps`.

    It is a very low value that stands far apart from all other logits, and is either round or in many rows.
    """
    if outputs.multilabel:
        return None
    # One label that lands on a filler is enough to ruin a fit, so the search includes the row with the largest gap.
    sample = outputs.logits[:: max(1, outputs.logits.size // SEARCH_VALUES)]
    worst_row = np.where(np.isfinite(gaps), gaps, 0).argmax()
    logits = np.vstack([sample, outputs.logits[worst_row]])
    finite = logits[logits > -MASKED_GAP]
    lowest = finite.min(initial=0)
    if lowest > _HIGHEST_FILLER:
        return None
    others = finite[finite != lowest]
    if (others <= lowest / 2).any():  # It does not stand apart.
        return None

    is_round = lowest <= _HIGHEST_ROUND_FILLER and lowest % 1 == 0
    rows_with_it = (sample == lowest).any(axis=1).sum()
    # The score of a binary task may have been clipped at such a value, so there only a round one counts.
    is_common = outputs.num_classes > 2 and rows_with_it >= max(3, _FILLED_ROWS * len(sample))
    return float32(lowest) if is_round or is_common else None


def mask_filler(rows: CalibrationSet, filler: np.ndarray) -> CalibrationSet:
    def mask(outputs: ClassifierOutputs) -> ClassifierOutputs:
        logits = map_rows(functools.partial(without_filler, filler), outputs.logits)
        return dataclasses.replace(outputs, logits=logits)

    return rows.map(mask)


def label_gaps(outputs: ClassifierOutputs) -> np.ndarray:
    """How far each label's logit is below its row's largest; infinite for a masked class, and 0 if not known."""
    gaps = np.where(outputs.labels < 0, 0, outputs.logits.max(axis=-1) - at_labels(outputs.logits, outputs.labels))
    return np.where(gaps > MASKED_GAP, np.inf, gaps)
