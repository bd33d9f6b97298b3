"""Learning again, from the stored rows and labels.

When labels come or change, their period and all later ones are learnt again, from the checkpoint before. So labels
may come in any order. How rows were served is history, and stays as it was, unless a period is removed.
"""

from typing import Any, NamedTuple

import numpy as np

from adats_jax.drift.tracking.history.period_summary import is_contradicted, stored_summary
from adats_jax.drift.tracking.learning import settling
from adats_jax.drift.tracking.learning.label_check import PeriodLabels
from adats_jax.drift.tracking.learning.label_weights import (
    LabelWeights,
    asked_alone,
    warn_of_propensities,
    weigh_labels,
)
from adats_jax.drift.tracking.learning.learner import Learnt
from adats_jax.drift.tracking.learning.period_feedback import examples_and_feedback
from adats_jax.drift.tracking.learning.suspicion import suspect
from adats_jax.drift.tracking.models import Model, Models
from adats_jax.drift.tracking.storage.period_rows import PeriodRows, read_period
from adats_jax.drift.tracking.storage.store import Arrays, Store, Waiting
from adats_jax.limits import LABELS_TO_CERTIFY
from adats_jax.statistics.selection_bias import LabelSample


class _WeighedPeriod(NamedTuple):
    everything: PeriodRows  # With all its labels.
    trusted: PeriodRows  # The same rows, with only the labels that can be trusted.
    weights: LabelWeights  # Those of the trusted labels.


def _answers(rows: PeriodRows, sample: LabelSample) -> Arrays:
    """A bounded sample of how the served answers did, from which the thresholds of `accept` are set."""
    kept = np.flatnonzero(sample.sampling_weights)
    stride = len(kept) // LABELS_TO_CERTIFY + 1
    kept = kept[::stride]
    return {
        "confidence": rows.served.confidence[kept],
        "correct": rows.served.correct[kept],
        "weights": sample.sampling_weights[kept],
        "groups": rows.groups[rows.is_labelled][kept],
    }


class Replay:
    """Runs the newest model's learner over a store's periods, and keeps a checkpoint of what is known after each.

    Labels of an earlier model's rows complete the summaries of their periods, and teach nothing.
    """

    def __init__(self, store: Store, models: Models) -> None:
        self._store = store
        self._models = models
        self.targets = models.targets

    @property
    def model(self) -> Model:
        return self._models.get(self._store)

    def _weighed(self, period: int, waiting: Waiting | None, since_model: int = 0) -> _WeighedPeriod:
        """Read a period from this model's rows on, and weigh the labels that count."""
        everything = read_period(self._store, period, since_model)
        trusted = everything
        cutoff = self._store.finding(period, "cutoff") or 0
        if waiting is not None:
            trusted, cutoff = asked_alone(everything, cutoff if waiting.trusts_asked else 0)
        return _WeighedPeriod(everything, trusted, weigh_labels(trusted, cutoff))

    def _summarise(self, period: int, waiting: Waiting | None) -> tuple[dict[str, Any], _WeighedPeriod]:
        """A period's summary; and its last model's rows, which are all of them unless a switch came in its course."""
        store = self._store
        number, frozen, _ = self._models.get(store, store.model_of(period))
        whole = self._weighed(period, waiting)
        own = whole
        if store.batches_of(period, number) != store.batches_of(period):
            own = self._weighed(period, waiting, number)
        summary = stored_summary(*whole, frozen)
        return summary | {"is_contradicted": is_contradicted(own.trusted, own.weights.sample, frozen)}, own

    def summary(self, period: int) -> dict[str, Any]:
        return self._summarise(period, self._store.waiting().get(period))[0]

    def _learn_period(self, period: int, learnt: Learnt, waiting: Waiting | None, is_changed: bool) -> Learnt | None:
        """Update the forecast `learnt` with the period's labels. None if it has none that can teach the model."""
        store = self._store
        model = self.model
        if is_changed or store.finding(period, "summary") is None:
            summary, own = self._summarise(period, waiting)
            store.set_finding(period, "summary", summary)
            store.remove(period, "answers", "checkpoints")
        else:
            own = self._weighed(period, waiting, model.number)
        sample = own.weights.sample
        if not sample.sampling_weights.any():
            return None
        store.put("answers", period, _answers(own.trusted, sample))
        return model.learner.update(learnt, *examples_and_feedback(store, model.learner, own.trusted, own.weights))

    def forecast(self, checkpoint: int | None, period: int, beyond: int = 0) -> Learnt:
        """What was known after the period `checkpoint`, carried forward to `period` and `beyond` periods more."""
        learner = self.model.learner
        if checkpoint is None:
            return learner.prior
        arrays = self._store.get("checkpoints", checkpoint)
        assert arrays is not None
        steps = self._store.periods_between(checkpoint, period) + beyond
        return learner.forecast(Learnt.from_arrays(arrays), steps)

    def labels(self, period: int) -> PeriodLabels:
        rows, _, weights = self._weighed(period, waiting=None)
        return PeriodLabels.of(rows, weights)

    def judge(self, period: int) -> tuple[PeriodRows, LabelWeights]:
        """Store the evidence against a period's labels, by which `settle` decides whether to trust them."""
        rows, _, weights = self._weighed(period, waiting=None)
        self._store.set_suspicion(period, suspect(self._store, period, rows, weights))
        return rows, weights

    def examine(self, period: int) -> PeriodLabels:
        """Judge a period that has new labels, and warn of what is odd about them."""
        rows, weights = self.judge(period)
        warn_of_propensities(self._store.period(period), rows, weights)
        return PeriodLabels.of(rows, weights)

    def settle(self) -> set[int]:
        """Decide anew which periods wait. Gives those that began or ceased to."""
        return settling.settle(self._store, self.model.frozen.schema.class_names)

    def learn_again(self, changed: set[int]) -> None:
        """Summarise the `changed` periods anew, and learn again from the earliest that the newest model served."""
        store = self._store
        model = self.model.number
        waiting = store.waiting()
        of_earlier_models = {period for period in changed if store.model_of(period) not in (model, None)}
        for period in of_earlier_models:
            store.set_finding(period, "summary", self._summarise(period, waiting.get(period))[0])
        changed = changed - of_earlier_models
        if not changed:
            return
        checkpoints = store.periods_in("checkpoints")
        first = min(changed)
        previous = max((period for period in checkpoints if period < first), default=None)
        again = changed.union(period for period in checkpoints if period > first)
        for period in sorted(again.intersection(store.kept_periods())):
            forecast = self.forecast(previous, period)
            learnt = self._learn_period(period, forecast, waiting.get(period), is_changed=period in changed)
            if learnt is not None:
                store.put("checkpoints", period, learnt.as_arrays())
                previous = period
