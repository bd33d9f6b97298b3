"""A period's rows as the store holds them."""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from adats_jax.drift.tracking.frozen import Served
from adats_jax.drift.tracking.learning import priority_sampling
from adats_jax.drift.tracking.storage.store import Arrays, Store, StoredBatch, optional
from adats_jax.inputs.columns import category_key
from adats_jax.metrics.proper_scores import PROBABILITY_FLOOR
from adats_jax.numerics.softmax import at_labels


def _half_precision_logs(probabilities: np.ndarray) -> np.ndarray:
    """Logs in half precision keep three digits of a probability, even near 0 and 1."""
    return np.log(np.maximum(probabilities, PROBABILITY_FLOOR)).astype(np.float16)


def stored_form(served: Served, predicted: np.ndarray) -> Arrays:
    """The arrays that the store keeps for served rows. `predicted` are the classifier's own classes."""
    return {
        "frozen_logs": _half_precision_logs(served.frozen),
        "served_logs": _half_precision_logs(served.probabilities),
        "covariates": served.covariates.astype(np.float16),
        "sets": np.packbits(served.prediction_set, axis=1),
        "predicted": predicted.astype(np.int32),
        "set_probability": np.einsum("rc,rc->r", served.probabilities, served.prediction_set),
        "set_size": served.prediction_set.sum(axis=1, dtype=np.int32),
    }


def flagged(probabilities: np.ndarray, positive: int, threshold: float | None) -> Arrays:
    """Which rows of a task of two classes were flagged, as an array for the store; or nothing without a threshold."""
    return {} if threshold is None else {"flagged": (probabilities[:, positive] >= threshold).astype(np.int8)}


def review_confidence(arrays: Arrays) -> np.ndarray:
    """The confidence by which `to_label` chose among a batch's rows: the served one, unless they were served again."""
    served = np.exp(at_labels(arrays["served_logs"], arrays["predicted"]), dtype=np.float64)
    return arrays.get("review_confidence", served)


def unit_codes(groups: np.ndarray) -> np.ndarray:
    """From stored groups to codes that start at 0. A row with no group is a unit of its own."""
    return np.unique(np.where(groups < 0, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]


class Answers(NamedTuple):
    """How one calibrator's probabilities did on labelled rows."""

    confidence: np.ndarray
    correct: np.ndarray
    nll: np.ndarray

    @classmethod
    def of(cls, logs: np.ndarray, labels: np.ndarray) -> "Answers":
        logs = logs.astype(np.float32)
        return cls(
            confidence=np.exp(logs.max(axis=1)),
            correct=logs.argmax(axis=1) == labels,
            nll=-np.asarray(at_labels(logs, labels)),
        )


class PeriodRows(NamedTuple):
    """A few numbers for each row. Confidences are the probabilities of the classifier's own prediction."""

    batch: np.ndarray  # The number of the stored batch that holds the row.
    serving: np.ndarray  # The number of the calibrator that served it.
    position: np.ndarray  # Its index in its batch.
    uniform: np.ndarray  # Its random number for priority sampling.
    predicted: np.ndarray
    frozen_confidence: np.ndarray
    served_confidence: np.ndarray
    review_confidence: np.ndarray
    flagged: np.ndarray  # 1 or 0; -1 unless there are two classes and the calibrator has flags.
    set_probability: np.ndarray
    set_size: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    segments: np.ndarray
    # These two have an entry for each segment of each batch: the segment, and the sum of its served probabilities.
    totalled_segments: np.ndarray
    class_totals: np.ndarray
    # The rest are for the labelled rows alone.
    probabilities: np.ndarray  # As served.
    frozen_logs: np.ndarray
    propensity: np.ndarray
    covered: np.ndarray
    frozen: Answers
    served: Answers
    segment_names: tuple[str, ...] = ()

    @property
    def is_labelled(self) -> np.ndarray:
        return self.labels >= 0

    @property
    def correct(self) -> np.ndarray:
        return (self.labels == self.predicted)[self.is_labelled]

    @property
    def residuals(self) -> np.ndarray:
        """The one-hot label less the frozen probabilities, for each labelled row and class."""
        labels = self.labels[self.is_labelled, None]
        return (labels == np.arange(self.frozen_logs.shape[1])) - np.exp(self.frozen_logs, dtype=np.float32)

    @property
    def units(self) -> np.ndarray:
        """The independent unit of each labelled row."""
        return unit_codes(self.groups[self.is_labelled])

    @property
    def review_priority(self) -> np.ndarray:
        """`to_label` asks for the rows whose priority is lowest."""
        return self.uniform / priority_sampling.review_sizes(self.review_confidence)

    def taking(self, names: Sequence[str], kept: np.ndarray) -> "PeriodRows":
        """With only the `kept` entries of these fields."""
        return self._replace(**{name: jax.tree.map(operator.itemgetter(kept), getattr(self, name)) for name in names})

    def of_segment(self, segment: int) -> "PeriodRows":
        members = self.segments == segment
        taken = self.taking(_OF_ROWS, members)
        taken = taken.taking(_OF_TOTALS, self.totalled_segments == segment)
        return taken.taking(_OF_LABELLED, members[self.is_labelled])

    def with_labels_of(self, kept: np.ndarray) -> "PeriodRows":
        """The same rows, as if only those that are `kept` had got their labels."""
        return self.taking(_OF_LABELLED, kept[self.is_labelled])._replace(labels=np.where(kept, self.labels, -1))


_OF_TOTALS = "totalled_segments", "class_totals"
_OF_LABELLED = "probabilities", "frozen_logs", "propensity", "covered", "frozen", "served"
_OF_ROWS = [name for name in PeriodRows._fields if name not in (*_OF_TOTALS, *_OF_LABELLED, "segment_names")]


def _batch_rows(batch: StoredBatch, segment_codes: list[int]) -> PeriodRows:
    arrays = batch.arrays
    count = len(batch.labels)
    labelled = np.flatnonzero(batch.labels >= 0)
    predicted = arrays["predicted"]
    labels = batch.labels[labelled]
    frozen_logs = arrays["frozen_logs"]
    served_logs = arrays["served_logs"]
    probabilities = np.exp(served_logs, dtype=np.float32)
    segments = np.array([*segment_codes, -1])[optional(arrays, "segments")]
    return PeriodRows(
        batch=np.full(count, batch.number),
        serving=np.full(count, batch.serving),
        position=np.arange(count),
        uniform=priority_sampling.uniforms(batch.number, count),
        predicted=predicted,
        frozen_confidence=np.exp(at_labels(frozen_logs, predicted), dtype=np.float64),
        served_confidence=np.exp(at_labels(served_logs, predicted), dtype=np.float64),
        review_confidence=review_confidence(arrays),
        flagged=optional(arrays, "flagged"),
        set_probability=arrays["set_probability"],
        set_size=arrays["set_size"],
        labels=batch.labels,
        groups=optional(arrays, "groups"),
        segments=segments,
        totalled_segments=np.unique(segments),
        class_totals=np.stack(
            [probabilities[segments == one].sum(axis=0, dtype=np.float64) for one in np.unique(segments)]
        ),
        probabilities=probabilities[labelled],
        frozen_logs=frozen_logs[labelled],
        propensity=batch.propensity[labelled],
        covered=np.asarray(at_labels(np.unpackbits(arrays["sets"][labelled], axis=1), labels)),
        frozen=Answers.of(frozen_logs[labelled], labels),
        served=Answers.of(served_logs[labelled], labels),
    )


def read_period(store: Store, period: int, since_model: int = 0) -> PeriodRows:
    """Join a period's stored batches, from this model's on. A segment keeps the spelling that it first came with."""
    parts = []
    codes = dict[str, int]()
    names = dict[int, str]()
    for batch in map(store.batch, store.batches_of(period, since_model)):
        own = [codes.setdefault(category_key(name), len(codes)) for name in batch.segment_names]
        for code, name in zip(own, batch.segment_names, strict=True):
            names.setdefault(code, name)
        parts.append(_batch_rows(batch, own))
    rows = jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)
    return rows._replace(segment_names=tuple(names[code] for code in range(len(names))))


def frozen_probabilities(store: Store, period: int) -> Iterator[np.ndarray]:
    """The frozen calibrator's probabilities for all the period's rows, a batch at a time."""
    return (np.exp(store.batch(number).arrays["frozen_logs"], dtype=np.float32) for number in store.batches_of(period))
