"""A method's results on rows that it was not fitted on. Its gain, sets and thresholds all come from them."""

from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import Logits, at_labels, confidence_log_odds, log_softmax
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import AnyArray


class OutOfFold(NamedTuple):
    """Results for the `rows` of a set. In a multi-label task they have a second axis, for the labels."""

    rows: np.ndarray
    log_probability: np.ndarray  # Of the label.
    log_odds: np.ndarray  # Of the confidence. Unlike the confidence itself, it keeps its precision near 1.
    predicted: np.ndarray

    @property
    def nll(self) -> np.ndarray:
        return -self.log_probability.reshape(len(self.rows), -1).mean(axis=1, dtype=np.float64)

    @property
    def confidence(self) -> np.ndarray:
        return 1 / (1 + np.exp(-self.log_odds.astype(np.float64)))

    def take(self, entries: np.ndarray) -> "OutOfFold":
        return OutOfFold(*(values[entries] for values in self))


def row_results(logits: Logits, labels: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The last three fields of `OutOfFold`, from calibrated logits."""
    return at_labels(log_softmax(logits), labels), confidence_log_odds(np.float32(1), logits), logits.argmax(axis=-1)


def one_temperature_results(outputs: ClassifierOutputs, temperature: np.ndarray) -> OutOfFold:
    """One temperature is a single parameter, so its own rows can stand in for held-out ones."""
    log_odds = map_rows(Partial(confidence_log_odds, temperature), outputs.logits)
    predicted = outputs.logits.argmax(axis=-1)
    gaps = np.subtract(at_labels(outputs.logits, predicted), at_labels(outputs.logits, outputs.labels))
    return OutOfFold(np.arange(len(outputs)), -gaps / temperature - np.logaddexp(0, -log_odds), log_odds, predicted)
