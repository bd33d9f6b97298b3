"""A method's results on rows that it was not fitted on. Its gain, sets and thresholds all come from them."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import MAX_FLAGGED_CLASSES
from adats_jax.numerics.softmax import (
    Logits,
    at_labels,
    confidence_log_odds,
    flushed_exp,
    log_softmax,
    tempered_softmax,
)
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import NumpyOrJax
from adats_jax.statistics.bias import Bias

# Tests of bias and the thresholds of `flag` read every class of every row. With many classes they take a sample of this
# many probabilities, which NumPy sorts in about a second.
_MAX_VALUES = 2**22
_MIN_ROWS = 64


class OutOfFold(NamedTuple):
    """Results for the `rows` of a set. In a multi-label task they have a second axis, for the labels."""

    rows: np.ndarray  # Their indices in the set.
    log_probability: np.ndarray  # The log-probability of the true label.
    log_odds: np.ndarray  # log(c / (1 - c)) for the confidence c. Unlike c itself, it keeps its precision near 1.
    predicted: np.ndarray  # The most probable class.
    probabilities: np.ndarray | None = None  # Every class's probability, unless there are too many classes.
    sampling_factors: np.ndarray | None = None  # Factors on the weights, if the rows favour rare classes.

    def weights(self, outputs: ClassifierOutputs) -> np.ndarray:
        """How much each of these rows counts. `outputs` is the whole set."""
        factors = 1 if self.sampling_factors is None else self.sampling_factors
        return outputs.row_weights[self.rows] * factors

    @property
    def nll(self) -> np.ndarray:
        return -self.log_probability.reshape(len(self.rows), -1).mean(axis=1, dtype=np.float64)

    @property
    def confidence(self) -> np.ndarray:
        return 1 / (1 + np.exp(-self.log_odds.astype(np.float64)))

    def take(self, entries: np.ndarray) -> "OutOfFold":
        return jax.tree.map(lambda values: values[entries], self)


def row_results(logits: Logits, labels: NumpyOrJax) -> tuple[NumpyOrJax, NumpyOrJax, NumpyOrJax, NumpyOrJax | None]:
    """The fields of `OutOfFold` from `log_probability` to `probabilities`, given calibrated logits."""
    logs = log_softmax(logits)
    probabilities = flushed_exp(logs) if logits.shape[1] <= MAX_FLAGGED_CLASSES else None
    return at_labels(logs, labels), confidence_log_odds(np.float32(1), logits), logits.argmax(axis=-1), probabilities


def one_temperature_results(outputs: ClassifierOutputs, temperature: np.ndarray) -> OutOfFold:
    """The results of one temperature. It is a single parameter, so its own rows can stand in for held-out ones."""
    log_odds = map_rows(functools.partial(confidence_log_odds, temperature), outputs.logits)
    predicted = outputs.logits.argmax(axis=-1)
    gaps = np.subtract(at_labels(outputs.logits, predicted), at_labels(outputs.logits, outputs.labels))
    log_probability = -gaps / temperature - np.logaddexp(0, -log_odds)  # The second term gives the log-confidence.
    return OutOfFold(np.arange(len(outputs)), log_probability, log_odds, predicted)


class AllClasses(NamedTuple):
    """The out-of-fold probability of every class for a bounded sample of rows, with their labels and weights."""

    probabilities: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    units: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, results: OutOfFold, outputs: ClassifierOutputs, temperature: np.ndarray) -> "AllClasses":
        """Sample the `results`. If they hold no probabilities, those of one `temperature` stand in.

        The groups of `outputs` must be its independent units.
        """
        assert outputs.groups is not None
        most = max(_MIN_ROWS, _MAX_VALUES // outputs.num_classes)
        chosen = np.sort(np.random.default_rng(0).permutation(len(results.rows))[:most])
        rows = results.rows[chosen]
        if results.probabilities is None:
            probabilities = map_rows(functools.partial(tempered_softmax, temperature), outputs.logits, rows=rows)
        else:
            probabilities = results.probabilities[chosen]
        weights = results.weights(outputs)[chosen]
        return cls(probabilities, outputs.known_labels[rows], weights, outputs.groups[rows], rows)

    def bias(self, positive: int) -> Bias:
        """The test of whether each class comes as often as its probabilities say."""
        return Bias.of(self.probabilities, self.labels, self.weights, self.units, positive)
