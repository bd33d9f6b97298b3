"""A period's rows as the store holds them, and the weights of their labels."""

from typing import NamedTuple

import jax
import numpy as np

from adats_jax.calibrators.tracking import Served
from adats_jax.monitoring.selection import LabelSample, label_rates, selection_scores
from adats_jax.numerics.softmax import at_labels
from adats_jax.tracking import sampling
from adats_jax.tracking.store import Arrays, Batch, Store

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


class Outcomes(NamedTuple):
    """How one calibrator's probabilities did on labelled rows."""

    confidence: np.ndarray
    correct: np.ndarray
    nll: np.ndarray

    @classmethod
    def of(cls, logs: np.ndarray, labels: np.ndarray) -> "Outcomes":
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
    class_totals: np.ndarray  # The served probabilities, summed over each batch.
    # The rest are for the labelled rows alone.
    probabilities: np.ndarray  # As served.
    propensity: np.ndarray
    covered: np.ndarray
    frozen: Outcomes
    served: Outcomes

    @property
    def is_labelled(self) -> np.ndarray:
        return self.labels >= 0

    @property
    def correct(self) -> np.ndarray:
        return (self.labels == self.predicted)[self.is_labelled]

    @property
    def review_priority(self) -> np.ndarray:
        return self.uniform / sampling.review_sizes(self.served_confidence)


def _batch_rows(batch: Batch) -> PeriodRows:
    arrays, count, labelled = batch.arrays, len(batch.labels), np.flatnonzero(batch.labels >= 0)
    both, labels = (arrays["frozen_logs"], arrays["served_logs"]), batch.labels[labelled]
    return PeriodRows(
        *(np.full(count, batch.number), np.arange(count), sampling.uniforms(batch.number, count), arrays["predicted"]),
        *(np.exp(at_labels(logs, arrays["predicted"]), dtype=np.float64) for logs in both),
        *(arrays["set_probability"], arrays["set_size"], batch.labels, np.exp(arrays["served_logs"], dtype=np.float32).sum(axis=0, keepdims=True, dtype=np.float64)),
        *(np.exp(arrays["served_logs"][labelled], dtype=np.float32), batch.propensity[labelled]),
        np.asarray(at_labels(np.unpackbits(arrays["sets"][labelled], axis=1), labels)),
        *(Outcomes.of(logs[labelled], labels) for logs in both),
    )


def read_period(store: Store, period: int) -> PeriodRows:
    parts = [_batch_rows(store.batch(number)) for number in store.batches_of(period)]
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)


class LabelWeights(NamedTuple):
    sample: LabelSample  # For means over the period's rows.
    likelihood: np.ndarray  # For learning. They differ from 1 only where a chance may depend on the label.


def _are_complaints(propensity: np.ndarray, correct: np.ndarray, unlabelled: int) -> np.ndarray:
    """Labels that came by chance, if all of them are mistakes and they stand for few of the rows without a label.

    Then right answers have no chance of a label, and no weights can make up for that.
    """
    by_chance = propensity < 1
    stand_for_few = (1 / propensity[by_chance] - 1).sum() < unlabelled / 2
    return by_chance & (stand_for_few and not correct[by_chance].any())


def weigh_labels(rows: PeriodRows, cutoff: float) -> LabelWeights:
    """A row's chance of a label is given, or else it comes from `to_label` and from the rate of other labels.

    `cutoff` is that of `to_label` in this period, or 0. Complaints get no weight.
    """
    labelled, count, is_given = np.flatnonzero(rows.is_labelled), len(rows.labels), ~np.isnan(rows.propensity)
    scores = selection_scores(rows.predicted, rows.frozen_confidence, int(np.bincount(rows.predicted).argmax()))
    not_asked = rows.review_priority >= cutoff

    def rate_of(among: np.ndarray, of: np.ndarray) -> np.ndarray:
        """For each labelled row, the share of the rows `among` with a like score that are labelled ones `of` a kind."""
        if not of.any():
            return np.zeros(len(labelled))
        return of.sum() / among.sum() * label_rates(scores, among * 1.0, scores[labelled], of * 1.0)

    if_asked = sampling.chances(sampling.review_sizes(rows.served_confidence[labelled]), cutoff)
    otherwise = rate_of(not_asked, not_asked[labelled] & ~is_given).clip(max=1)
    chance = np.where(is_given, rows.propensity, 1 - (1 - if_asked) * (1 - otherwise)).clip(1 / count)
    is_used = ~_are_complaints(rows.propensity, rows.correct, count - len(labelled))
    likelihood = np.ones(len(labelled))
    if is_given.any() and np.ptp(chance[is_given]):
        # Stabilised weights: any function of the score may go over the chance, and this one keeps them near 1.
        likelihood[is_given] = (rate_of(np.ones(count), is_given).clip(max=1) / chance)[is_given]
    return LabelWeights(LabelSample(is_used / chance, count), is_used * likelihood)
