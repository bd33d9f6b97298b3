"""Learning again, from the stored rows and labels.

When labels come or change, their period and all later ones are learnt again, from the checkpoint before. So labels
may come in any order. How rows were served is history, and stays as it was.
"""

from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators.frozen import Frozen
from adats_jax.limits import LABELS_TO_CERTIFY
from adats_jax.monitoring.experts import component_count
from adats_jax.monitoring.selection import LabelSample
from adats_jax.tracking import settling
from adats_jax.tracking.label_check import PeriodLabels
from adats_jax.tracking.label_weights import LabelWeights, asked_alone, warn_of_propensities, weigh_labels
from adats_jax.tracking.learner import Learner, Learnt
from adats_jax.tracking.period_feedback import examples_and_feedback
from adats_jax.tracking.period_rows import PeriodRows, read_period
from adats_jax.tracking.period_summary import stored_summary
from adats_jax.tracking.store import Arrays, Store, TrackerSettings


class _WeighedPeriod(NamedTuple):
    everything: PeriodRows  # With all its labels.
    trusted: PeriodRows  # The same rows, with only the labels that can be trusted.
    weights: LabelWeights  # Those of the trusted labels.


def _answers(rows: PeriodRows, sample: LabelSample) -> Arrays:
    """A bounded sample of how the served answers did, from which the thresholds of `accept` are set."""
    kept = np.flatnonzero(sample.stands_for)
    stride = len(kept) // LABELS_TO_CERTIFY + 1
    kept = kept[::stride]
    return {
        "confidence": rows.served.confidence[kept],
        "correct": rows.served.correct[kept],
        "weights": sample.stands_for[kept],
        "groups": rows.groups[rows.is_labelled][kept],
    }


class Replay:
    """Runs the learner over a store's periods, and keeps a checkpoint of what is known after each."""

    def __init__(self, store: Store, frozen: Frozen, settings: TrackerSettings) -> None:
        self._store = store
        self._frozen = frozen
        classes = frozen.schema.num_classes
        targets = np.append(settings.coverage, np.full(classes, settings.recall))
        projection = frozen.projection(component_count(classes))
        self.learner = Learner(frozen.class_shares, projection, frozen.keeps_class, targets)

    def _weighed(self, period: int, is_waiting: bool) -> _WeighedPeriod:
        """Read a period and weigh its labels. While it is waiting, only those that `to_label` asked for count."""
        everything = read_period(self._store, period)
        trusted = everything
        cutoff = self._store.finding(period, "cutoff") or 0
        if is_waiting:
            trusted, cutoff = asked_alone(everything, cutoff)
        return _WeighedPeriod(everything, trusted, weigh_labels(trusted, cutoff))

    def summary(self, period: int) -> dict[str, Any]:
        everything, trusted, weights = self._weighed(period, is_waiting=period in self._store.waiting())
        return stored_summary(everything, trusted, weights, self._frozen)

    def _learn_period(self, period: int, learnt: Learnt, is_waiting: bool, is_changed: bool) -> Learnt | None:
        """Update the forecast `learnt` with the period's labels. None if it has no usable ones, and so no coverage."""
        store = self._store
        summary = None if is_changed else store.finding(period, "summary")
        if summary is not None and summary["coverage"] is None:
            return None
        everything, rows, weights = self._weighed(period, is_waiting)
        if summary is None:
            summary = stored_summary(everything, rows, weights, self._frozen)
            store.set_finding(period, "summary", summary)
            store.remove(period, "answers", "checkpoints")
        if summary["coverage"] is None:
            return None
        store.put("answers", period, _answers(rows, weights.sample))
        examples, feedback = examples_and_feedback(store, self.learner, rows, weights, summary["coverage"])
        return self.learner.update(learnt, examples, feedback)

    def forecast(self, checkpoint: int | None, period: int, beyond: int = 0) -> Learnt:
        """What was known after the period `checkpoint`, carried forward to `period` and `beyond` periods more."""
        if checkpoint is None:
            return self.learner.prior
        arrays = self._store.get("checkpoints", checkpoint)
        assert arrays is not None
        steps = self._store.periods_between(checkpoint, period) + beyond
        return self.learner.forecast(Learnt.from_arrays(arrays), steps)

    def labels(self, period: int) -> PeriodLabels:
        rows, _, weights = self._weighed(period, is_waiting=False)
        return PeriodLabels.of(rows, weights)

    def examine(self, period: int) -> PeriodLabels:
        """Look at the labels of a period that has new ones, before `learn` decides whether to trust them."""
        rows, _, weights = self._weighed(period, is_waiting=False)
        warn_of_propensities(self._store.period(period), rows, weights)
        suspicion = settling.suspect(self._store, period, rows, weights, self._frozen.class_shares)
        self._store.set_suspicion(period, suspicion)
        return PeriodLabels.of(rows, weights)

    def learn(self, changed: set[int]) -> None:
        """Learn again from the earliest period that changed, or that began or ceased to wait."""
        store = self._store
        changed = changed | settling.settle(store, self._frozen.schema.class_names)
        checkpoints = store.periods_in("checkpoints")
        first = min(changed)
        waiting = store.waiting()
        previous = max((period for period in checkpoints if period < first), default=None)
        again = changed.union(period for period in checkpoints if period > first)
        for period in sorted(again.intersection(store.kept_periods())):
            forecast = self.forecast(previous, period)
            learnt = self._learn_period(period, forecast, is_waiting=period in waiting, is_changed=period in changed)
            if learnt is not None:
                store.put("checkpoints", period, learnt.as_arrays())
                previous = period
