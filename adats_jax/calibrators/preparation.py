"""What happens to rows before any method sees them: zeros get a floor, and a table's columns become numbers."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.best_temperature import as_cells, best_temperature
from adats_jax.outputs.groups import effective_rows
from adats_jax.outputs.projection import Features
from adats_jax.outputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.outputs.schema import Schema
from adats_jax.outputs.softmax import MASKED, Logits, at_labels, centre, exp_of, log_softmax, scale
from adats_jax.runtime.records import Numbers, namespace, single, weights_record
from adats_jax.runtime.sharding import chunk_slices

_SEARCH_VALUES = 2**19
_BELOW_THE_SMALLEST = float(np.log(20))
_NATS_TO_MOVE = 2.0  # The floor leaves its usual place only for more than chance would gain.
_MISSING = -1


@weights_record
class Floor:
    """Makes log p into log(p + floor). Unless it `smooths` (1 or 0), only zeros are changed."""

    log_floor: Float[Numbers, ""]
    smooths: Float[Numbers, ""]

    def __call__(self, logits: Logits) -> Logits:
        xp, logs = namespace(logits), log_softmax(centre(logits))
        larger = xp.maximum(logs, self.log_floor)
        smoothed = larger + xp.log1p(exp_of(xp.minimum(logs, self.log_floor) - larger))
        return xp.where(self.smooths > 0, smoothed, xp.where(logs == MASKED, self.log_floor, logs))


@weights_record
class Encoding:
    """Numbers, with `fill` for the missing; then a 0 or 1 for each category, and for each column's being missing."""

    fill: Float[Numbers, " columns"]
    is_number: Float[Numbers, " columns"]
    sources: Float[Numbers, " flags"]
    codes: Float[Numbers, " flags"]

    def __call__(self, features: Features) -> Features:
        xp, missing = namespace(features), features != features
        numbers = xp.where(missing, self.fill, features) * self.is_number
        if not len(self.codes):
            return numbers
        codes = xp.where(missing, _MISSING, features * (1 - self.is_number))[:, self.sources.astype("int32")]
        return xp.concatenate([numbers, (codes == self.codes).astype("float32")], axis=1)


@weights_record
class Preparation:
    floor: Floor | None = None
    encoding: Encoding | None = None

    def __call__(self, logits: Logits, features: Any) -> tuple[Logits, Any]:
        return (
            logits if self.floor is None else self.floor(logits),
            features if self.encoding is None or features is None else self.encoding(features),
        )


def label_gaps(outputs: ClassifierOutputs) -> np.ndarray:
    """How far each label's logit is below its row's largest; infinite if the label is a masked class."""
    parts = chunk_slices(len(outputs), outputs.logits[0].size)
    return -np.concatenate([at_labels(centre(outputs.logits[part]), outputs.labels[part]) for part in parts])


def _total_nll(cells: ClassifierOutputs, log_floor: float) -> float:
    floored = Floor(single(log_floor), single(1))(cells.logits)
    scaled = scale(floored, best_temperature(dataclasses.replace(cells, logits=floored)))
    mean = np.average(-at_labels(log_softmax(scaled), cells.labels), weights=cells.row_weights)
    return float(mean * effective_rows(cells.row_weights))


def _fit_floor(outputs: ClassifierOutputs, has_impossible_labels: bool) -> Floor:
    """The floor that, with its own best temperature, gives the lowest NLL."""
    cells = as_cells(
        outputs.take(slice(None, None, max(1, min(len(outputs) // 256, outputs.logits.size // _SEARCH_VALUES))))
    )
    logs = log_softmax(centre(cells.logits))
    usual = min(float(logs[logs > MASKED].min()), -1.0) - _BELOW_THE_SMALLEST
    if not has_impossible_labels and (logs > MASKED).all():
        return Floor(single(usual), single(0))
    # If no label has a probability of 0, a lower floor would always seem better.
    lowest = 2 * usual if has_impossible_labels else usual
    nll = {float(value): _total_nll(cells, value) for value in (*-np.geomspace(1.5, -lowest, 10), usual)}
    for step in (1.15, 1.06):
        best = min(nll, key=nll.__getitem__)
        nll |= {value: _total_nll(cells, value) for value in (best / step, max(lowest, best * step))}
    best = min(nll, key=nll.__getitem__)
    return Floor(single(best if nll[best] < nll[usual] - _NATS_TO_MOVE else usual), single(1))


def _fit_encoding(features: np.ndarray, schema: Schema) -> Encoding:
    missing = np.isnan(features)
    fill = features.sum(axis=0, where=~missing, dtype=np.float64) / np.maximum(1, (~missing).sum(axis=0))
    flags = [(column, code) for column, names in enumerate(schema.categories) for code in range(len(names or ()))]
    flags += [(column, _MISSING) for column in np.flatnonzero(missing.any(axis=0)).tolist()]
    sources, codes = single(flags).reshape(-1, 2).T
    return Encoding(single(fill), single([names is None for names in schema.categories]), sources, codes)


def _by_chunks(function: Any, array: Any) -> Any:
    if function is None:
        return array
    result = np.empty((len(array), *function(array[:1]).shape[1:]), np.float32)
    for part in chunk_slices(len(array), result[0].size):
        result[part] = function(array[part])
    return result


def prepare(rows: CalibrationSet, has_impossible_labels: bool) -> tuple[Preparation, CalibrationSet]:
    """Learn the preparation, and apply it. A zero from a model is no mask; nor is -inf, if labels land on it."""
    schema, features = rows.schema, rows.clean.features
    floor = (
        _fit_floor(rows.clean, has_impossible_labels) if has_impossible_labels or schema.from_probabilities else None
    )
    encoding = None if schema.feature_names is None or features is None else _fit_encoding(features, schema)
    clean, *copies = (
        dataclasses.replace(one, logits=_by_chunks(floor, one.logits), features=_by_chunks(encoding, one.features))
        for one in (rows.clean, *rows.copies)
    )
    return Preparation(floor, encoding), CalibrationSet(clean, tuple(copies), schema)
