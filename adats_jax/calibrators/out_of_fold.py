"""A method's results on rows that it was not fitted on. Its gain, sets and thresholds all come from them."""

from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import Logits, at_labels, centre, log_softmax, scale
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import AnyArray, namespace


class OutOfFold(NamedTuple):
    """Results for the `rows` of a set. In a multi-label task they have a second axis, for the labels."""

    rows: np.ndarray
    log_probability: np.ndarray  # Of the label.
    confidence: np.ndarray
    predicted: np.ndarray

    @property
    def nll(self) -> np.ndarray:
        return -self.log_probability.reshape(len(self.rows), -1).mean(axis=1, dtype=np.float64)


def row_results(logits: Logits, labels: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The last three fields of `OutOfFold`, from calibrated logits."""
    logs = log_softmax(logits)
    return at_labels(logs, labels), namespace(logs).exp(logs.max(axis=-1)), logs.argmax(axis=-1)


def _tempered_results(temperature: AnyArray, logits: Logits, labels: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    return row_results(scale(centre(logits), temperature), labels)


def one_temperature_results(
    outputs: ClassifierOutputs, temperature: np.ndarray, rows: np.ndarray | None = None
) -> OutOfFold:
    """One temperature is a single parameter, so its own rows can stand in for held-out ones."""
    labels = outputs.labels if rows is None else outputs.labels[rows]
    results = map_rows(Partial(_tempered_results, temperature), outputs.logits, labels, rows=rows)
    return OutOfFold(np.arange(len(outputs)) if rows is None else rows, *results)
