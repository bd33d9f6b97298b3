"""What happens to rows before any method sees them: zeros get a floor, and a table's columns become numbers."""

import dataclasses
from typing import Any

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from adats_jax.calibrators.best_temperature import best_temperature
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.inputs.schema import Schema
from adats_jax.limits import MASKED_GAP, MIN_ROWS_IN_A_MEAN
from adats_jax.numerics.effective_size import effective_size
from adats_jax.numerics.projection import Features
from adats_jax.numerics.softmax import MASKED, Logits, at_labels, centre, flushed_exp, largest, log_softmax, scale
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import AnyArray, float32, namespace, weights_record

_SEARCH_VALUES = 2**19  # The search fits 15 temperatures, so it uses a sample of this many probabilities.
_BELOW_THE_SMALLEST = float(np.log(20))  # The default floor is a twentieth of the smallest probability seen.
_NATS_TO_MOVE = 2.0  # The default gives way to a floor that gains this much: a likelihood-ratio test at 5%.
_HIGHEST_FILLER = -99.0  # People fill with -99, -100, -1000 or -9999. No softmax in float32 can tell them from -inf.
_HIGHEST_ROUND_FILLER = -999.0  # In half precision, real logits above this may be whole numbers too.
_FILLED_ROWS, _NEAR_THE_FILLER = 0.01, 0.75
_MISSING = -1  # Categories count from 0.


@weights_record
class Floor:
    """Makes log p into log(p + floor). Unless it `smooths` (1 or 0), only zeros are changed."""

    log_floor: Float[AnyArray, ""]
    smooths: Float[AnyArray, ""]

    def __call__(self, logits: Logits) -> Logits:
        xp, logs = namespace(logits), log_softmax(centre(logits))
        larger = xp.maximum(logs, self.log_floor)
        smoothed = larger + xp.log1p(flushed_exp(xp.minimum(logs, self.log_floor) - larger))
        return xp.where(self.smooths > 0, smoothed, xp.where(logs == MASKED, self.log_floor, logs))


@weights_record
class Encoding:
    """A table's numeric columns, with `fill` for missing values, and then its indicator columns.

    Indicator i is 1 where column `sources[i]` has the category `codes[i]`, or for the code -1 is missing.
    """

    fill: Float[AnyArray, " columns"]
    is_number: Float[AnyArray, " columns"]
    sources: Float[AnyArray, " flags"]
    codes: Float[AnyArray, " flags"]

    def __call__(self, features: Features) -> Features:
        xp, missing = namespace(features), features != features
        numbers = xp.where(missing, self.fill, features) * self.is_number
        if not len(self.codes):
            return numbers
        codes = xp.where(missing, _MISSING, features * (1 - self.is_number))[:, self.sources.astype("int32")]
        return xp.concatenate([numbers, (codes == self.codes).astype("float32")], axis=1)


def without_filler(filler: AnyArray, logits: Logits) -> Logits:
    """Half precision moves a filler a little, so whatever is near it counts. A row's largest logit always stays."""
    is_filler = (logits < _NEAR_THE_FILLER * filler) & (logits < largest(logits))
    return namespace(logits).where(is_filler, MASKED, logits)


def find_filler(outputs: ClassifierOutputs, gaps: np.ndarray) -> np.ndarray | None:
    """A very low logit with nothing else half as low, which is a round number or is in many rows. See `label_gaps`."""
    if outputs.multilabel:
        return None
    # One label that lands on a filler is enough to ruin a fit, so the sample holds the worst row.
    sample = outputs.logits[:: max(1, outputs.logits.size // _SEARCH_VALUES)]
    logits = np.vstack([sample, outputs.logits[np.where(np.isfinite(gaps), gaps, 0).argmax()]])
    finite = logits[logits > -MASKED_GAP]
    if (lowest := finite.min(initial=0)) > _HIGHEST_FILLER or (finite[finite != lowest] <= lowest / 2).any():
        return None
    # The score of a binary task may have been clipped at such a value, so there only a round one counts.
    is_common = outputs.num_classes > 2 and (sample == lowest).any(axis=1).sum() >= max(3, _FILLED_ROWS * len(sample))
    return float32(lowest) if is_common or (lowest <= _HIGHEST_ROUND_FILLER and lowest % 1 == 0) else None


@weights_record
class Preprocessing:
    floor: Floor | None = None
    encoding: Encoding | None = None
    filler: Float[AnyArray, ""] | None = None  # A logit such as -9999 that stands for -inf.

    def __call__(self, logits: Logits, features: Any) -> tuple[Logits, Any]:
        logits = logits if self.filler is None else without_filler(self.filler, logits)
        return (
            logits if self.floor is None else self.floor(logits),
            features if self.encoding is None or features is None else self.encoding(features),
        )


def mask_filler(rows: CalibrationSet, filler: np.ndarray) -> CalibrationSet:
    return rows.map(lambda one: dataclasses.replace(one, logits=map_rows(Partial(without_filler, filler), one.logits)))


def label_gaps(outputs: ClassifierOutputs) -> np.ndarray:
    """How far each label's logit is below its row's largest; infinite for a masked class, and 0 if not known."""
    gaps = np.where(outputs.labels < 0, 0, outputs.logits.max(axis=-1) - at_labels(outputs.logits, outputs.labels))
    return np.where(gaps > MASKED_GAP, np.inf, gaps)


def _total_nll(cells: ClassifierOutputs, log_floor: float) -> float:
    floored = np.asarray(Floor(float32(log_floor), float32(1))(cells.logits))
    scaled = scale(floored, best_temperature(dataclasses.replace(cells, logits=floored)))
    mean = np.average(-at_labels(log_softmax(scaled), cells.labels), weights=cells.row_weights)
    return float(mean * effective_size(cells.row_weights))


def _fit_floor(outputs: ClassifierOutputs, has_impossible_labels: bool) -> Floor:
    """The floor that, with its own best temperature, gives the lowest NLL."""
    stride = max(1, min(len(outputs) // 256, outputs.logits.size // _SEARCH_VALUES))
    cells = outputs.take(slice(None, None, stride)).as_cells()
    logs = log_softmax(centre(cells.logits))
    default = min(float(logs[logs > MASKED].min()), -1.0) - _BELOW_THE_SMALLEST
    if not has_impossible_labels and (logs > MASKED).all():
        return Floor(float32(default), float32(0))
    # If no label has a probability of 0, a lower floor would always seem better.
    lowest = 2 * default if has_impossible_labels else default
    nll = {float(value): _total_nll(cells, value) for value in (*-np.geomspace(1.5, -lowest, 10), default)}
    for step in (1.15, 1.06):
        best = min(nll, key=nll.__getitem__)
        nll |= {value: _total_nll(cells, value) for value in (best / step, max(lowest, best * step))}
    best = min(nll, key=nll.__getitem__)
    return Floor(float32(best if nll[best] < nll[default] - _NATS_TO_MOVE else default), float32(1))


def _fit_encoding(features: np.ndarray, schema: Schema) -> Encoding:
    missing = np.isnan(features)
    counts = (~missing).sum(axis=0)
    # The mean of a column that only a few rows fill in would show their values, so it only says who is missing.
    is_number = np.array([names is None for names in schema.categories]) & (counts >= MIN_ROWS_IN_A_MEAN)
    fill = is_number * features.sum(axis=0, where=~missing, dtype=np.float64) / np.maximum(1, counts)
    flags = [(column, code) for column, names in enumerate(schema.categories) for code in range(len(names or ()))]
    flags += [(column, _MISSING) for column in np.flatnonzero(missing.any(axis=0)).tolist()]
    sources, codes = float32(flags).reshape(-1, 2).T
    return Encoding(float32(fill), float32(is_number), sources, codes)


def preprocess(rows: CalibrationSet, has_impossible_labels: bool) -> tuple[Preprocessing, CalibrationSet]:
    """Learn the preprocessing, and apply it. Zeros get a floor, and so does -inf if some label has that logit."""
    schema, features = rows.schema, rows.clean.features
    floor = (
        _fit_floor(rows.clean, has_impossible_labels) if has_impossible_labels or schema.from_probabilities else None
    )
    encoding = None if schema.feature_names is None or features is None else _fit_encoding(features, schema)

    def apply(outputs: ClassifierOutputs) -> ClassifierOutputs:
        if floor is not None:
            outputs = dataclasses.replace(outputs, logits=map_rows(floor, outputs.logits))
        if encoding is not None and outputs.features is not None:
            width = len(encoding.fill) + len(encoding.codes)
            outputs = dataclasses.replace(outputs, features=map_rows(encoding, outputs.features, width=width))
        return outputs

    return Preprocessing(floor, encoding), rows.map(apply)
