"""A period's rows as the store holds them."""

import operator
from typing import NamedTuple

import jax
import numpy as np

from adats_jax.calibrators.tracking import Served
from adats_jax.numerics.softmax import at_labels
from adats_jax.tracking import sampling
from adats_jax.tracking.store import Arrays, Batch, Store, segments_of

_SMALLEST_PROBABILITY = 1e-30  # As in `metrics.nll`.


def stored_form(served: Served, predicted: np.ndarray) -> Arrays:
    """`predicted` are the classifier's own classes. Logs in half precision keep three digits even near 0 and 1."""
    frozen, after = (np.log(np.maximum(one, _SMALLEST_PROBABILITY)) for one in (served.frozen, served.probabilities))
    return {
        "frozen_logs": frozen.astype(np.float16),
        "served_logs": after.astype(np.float16),
        "covariates": served.covariates.astype(np.float16),
        "sets": np.packbits(served.prediction_set, axis=1),
        "predicted": predicted.astype(np.int32),
        "set_probability": np.einsum("rc,rc->r", served.probabilities, served.prediction_set),
        "set_size": served.prediction_set.sum(axis=1, dtype=np.int32),
    }


class Answers(NamedTuple):
    """How one calibrator's probabilities did on labelled rows."""

    confidence: np.ndarray
    correct: np.ndarray
    nll: np.ndarray

    @classmethod
    def of(cls, logs: np.ndarray, labels: np.ndarray) -> "Answers":
        logs = logs.astype(np.float32)
        return cls(np.exp(logs.max(axis=1)), logs.argmax(axis=1) == labels, -np.asarray(at_labels(logs, labels)))


class PeriodRows(NamedTuple):
    """A few numbers for each row. Confidences are the probabilities of the classifier's own prediction."""

    batch: np.ndarray
    position: np.ndarray
    uniform: np.ndarray
    predicted: np.ndarray
    frozen_confidence: np.ndarray
    served_confidence: np.ndarray
    set_probability: np.ndarray
    set_size: np.ndarray
    labels: np.ndarray
    segments: np.ndarray
    # These two have an entry for each segment of each batch: the segment, and the sum of its served probabilities.
    totalled_segments: np.ndarray
    class_totals: np.ndarray
    # The rest are for the labelled rows alone.
    probabilities: np.ndarray  # As served.
    propensity: np.ndarray
    covered: np.ndarray
    frozen: Answers
    served: Answers

    @property
    def is_labelled(self) -> np.ndarray:
        return self.labels >= 0

    @property
    def correct(self) -> np.ndarray:
        return (self.labels == self.predicted)[self.is_labelled]

    @property
    def review_priority(self) -> np.ndarray:
        return self.uniform / sampling.review_sizes(self.served_confidence)

    def of_segment(self, segment: int) -> "PeriodRows":
        members, first_total = self.segments == segment, self._fields.index("totalled_segments")
        parts = (
            (self[:first_total], members),
            (self[first_total : first_total + 2], self.totalled_segments == segment),
            (self[first_total + 2 :], members[self.is_labelled]),
        )
        return PeriodRows(
            *(field for fields, kept in parts for field in jax.tree.map(operator.itemgetter(kept), fields))
        )


def _batch_rows(batch: Batch) -> PeriodRows:
    arrays, count, labelled = batch.arrays, len(batch.labels), np.flatnonzero(batch.labels >= 0)
    predicted, labels = arrays["predicted"], batch.labels[labelled]
    frozen_logs, served_logs = arrays["frozen_logs"], arrays["served_logs"]
    probabilities, segments = np.exp(served_logs, dtype=np.float32), segments_of(arrays)
    return PeriodRows(
        batch=np.full(count, batch.number),
        position=np.arange(count),
        uniform=sampling.uniforms(batch.number, count),
        predicted=predicted,
        frozen_confidence=np.exp(at_labels(frozen_logs, predicted), dtype=np.float64),
        served_confidence=np.exp(at_labels(served_logs, predicted), dtype=np.float64),
        set_probability=arrays["set_probability"],
        set_size=arrays["set_size"],
        labels=batch.labels,
        segments=segments,
        totalled_segments=np.unique(segments),
        class_totals=np.stack(
            [probabilities[segments == one].sum(axis=0, dtype=np.float64) for one in np.unique(segments)]
        ),
        probabilities=probabilities[labelled],
        propensity=batch.propensity[labelled],
        covered=np.asarray(at_labels(np.unpackbits(arrays["sets"][labelled], axis=1), labels)),
        frozen=Answers.of(frozen_logs[labelled], labels),
        served=Answers.of(served_logs[labelled], labels),
    )


def read_period(store: Store, period: int) -> PeriodRows:
    parts = [_batch_rows(store.batch(number)) for number in store.batches_of(period)]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)
