"""From the stored rows and labels to what has been learnt.

When labels come or change, their period and all later ones are learnt again, from the checkpoint before. So labels
may come in any order. How rows were served is history, and stays as it was.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.frozen import Frozen
from adats_jax.errors import warn
from adats_jax.inputs.periods import Period
from adats_jax.limits import LABELS_TO_CERTIFY
from adats_jax.monitoring.experts import Belief, Examples, Mixture, component_count, floored
from adats_jax.monitoring.selection import WELL_REPRESENTED, LabelSample
from adats_jax.numerics.softmax import softmax
from adats_jax.runtime.records import float32
from adats_jax.tracking import settling
from adats_jax.tracking.label_weights import LabelWeights, asked_alone, learning_weights, weigh_labels, with_propensity
from adats_jax.tracking.learner import Feedback, Learner, Learnt, served_log_likelihoods
from adats_jax.tracking.period_rows import PeriodRows, read_period
from adats_jax.tracking.period_summary import PeriodSummary, stored_summary, whole_period
from adats_jax.tracking.store import Arrays, Store, TrackerSettings

SERVED_FIELDS = ("weights", "slopes", "coefficients")  # Those of a `Mixture` that change.


def _as_arrays(learnt: Learnt) -> Arrays:
    arrays = {"weights": learnt.weights, "offsets": learnt.offsets}
    for family, belief in enumerate(learnt.beliefs):
        arrays |= {f"means/{family}": belief.means, f"covariances/{family}": belief.covariances}
    return arrays


def _as_learnt(arrays: Any) -> Learnt:
    families = range(sum(name.startswith("means/") for name in arrays))
    beliefs = tuple(Belief(arrays[f"means/{family}"], arrays[f"covariances/{family}"]) for family in families)
    return Learnt(beliefs, arrays["weights"], arrays["offsets"])


def _warn_of_propensities(period: Period, rows: PeriodRows, weights: LabelWeights) -> None:
    if not weights.sample.stands_for.all():
        warn(
            f"in period {period}, the labels with a propensity under 1 are all mistakes or all of one class, as "
            "complaints are. They are left out until random rows have labels too; to_label picks such rows"
        )
    elif (given := with_propensity(rows)).overcounts:
        warn(
            f"in period {period}, the propensities make the labels stand for {given.stands_for.sum():,.0f} of "
            f"{given.rows:,} rows. Each must be the whole chance of a label, for such a row with that outcome"
        )


class Replay:
    def __init__(self, store: Store, frozen: Frozen, settings: TrackerSettings) -> None:
        self._store = store
        self._frozen = frozen
        self._classes = frozen.schema.num_classes
        self._targets = np.append(settings.coverage, np.full(self._classes, settings.recall))
        projection = frozen.projection(component_count(self._classes))
        self.learner = Learner(frozen.class_shares, projection, frozen.keeps_class, self._targets)
        self._untouched = self.learner.mixture(self.learner.prior)

    def mixture(self, serving: Arrays) -> Mixture:
        return dataclasses.replace(self._untouched, **{name: serving[name] for name in SERVED_FIELDS})  # type: ignore[arg-type]

    def _trusted(self, period: int, is_waiting: bool) -> tuple[PeriodRows, PeriodRows, LabelWeights]:
        """The period's rows with all their labels; with those that can be trusted; and the weights of these."""
        rows = trusted = read_period(self._store, period)
        cutoff = self._store.finding(period, "cutoff") or 0
        if is_waiting:
            trusted, cutoff = asked_alone(rows, cutoff)
        return rows, trusted, weigh_labels(trusted, cutoff)

    def summary(self, period: int) -> dict[str, Any]:
        return stored_summary(*self._trusted(period, period in self._store.waiting()), self._frozen)

    def _examples(self, rows: PeriodRows, weights: np.ndarray) -> tuple[Examples, np.ndarray, np.ndarray]:
        """The rows that have a weight, and the first two fields of their `Feedback`."""
        pieces = []
        for number in np.unique(rows.batch[weights > 0]).tolist():
            batch = self._store.batch(number)
            chosen = (rows.batch == number) & (weights > 0)
            logs, covariates = (
                float32(batch.arrays[name][rows.position[chosen]]) for name in ("frozen_logs", "covariates")
            )
            labels = rows.labels[chosen, None]
            serving = self._store.serving(batch.serving)
            targets = float32(np.where(labels < 0, softmax(logs), labels == np.arange(self._classes)))
            examples = Examples(np.asarray(floored(logs)), covariates, targets, weights[chosen])
            likelihoods = served_log_likelihoods(self.mixture(serving), logs, examples)
            pieces.append((examples, likelihoods, np.full(len(logs), serving["staleness"])))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)

    def _needed_offsets(self, rows: PeriodRows, sample: LabelSample, summary: PeriodSummary) -> list[np.ndarray]:
        """Each is the offset that was served, plus what its target was missed by. Also how many labels say so."""
        labels = rows.labels[rows.is_labelled]
        numbers, served_by = np.unique(rows.serving[rows.is_labelled], return_inverse=True)
        servings = [self._store.serving(number) for number in numbers.tolist()]
        offsets, thresholds = (np.stack([one[name] for one in servings]) for name in ("offsets", "flag_thresholds"))
        for_sets = sample.mean(offsets[served_by, 0]) + self._targets[0] - (summary.coverage or 0)

        threshold = thresholds[served_by, labels]
        # Rounded as the stored logs are.
        was_flagged = -rows.served.nll >= np.log(np.maximum(threshold, 1e-38)).astype(np.float16)
        needed = offsets[served_by, 1 + labels] + self._targets[1] - was_flagged
        # Labels of the highest scores alone would say that every row of a class is flagged.
        weights = sample.stands_for * ~np.isnan(threshold) * (sample.represented >= WELL_REPRESENTED)
        totals, counts, sums = (
            np.bincount(labels, one, self._classes) for one in (weights, weights > 0, weights * needed)
        )
        return [np.append(for_sets, sums / totals.clip(1e-12)), np.append((sample.stands_for > 0).sum(), counts)]

    def _learn_period(self, period: int, learnt: Learnt, is_waiting: bool, is_changed: bool) -> Learnt | None:
        """None if the period has nothing to teach."""
        store = self._store
        stored = None if is_changed else self._store.finding(period, "summary")
        if stored is not None and stored["coverage"] is None:
            return None
        everything, rows, weights = self._trusted(period, is_waiting)
        sample = weights.sample
        if stored is None:
            stored = stored_summary(everything, rows, weights, self._frozen)
            store.set_finding(period, "summary", stored)
            store.remove(period, "answers", "checkpoints")
        if stored["coverage"] is None:
            return None
        kept = np.flatnonzero(sample.stands_for)
        kept = kept[:: len(kept) // LABELS_TO_CERTIFY + 1]
        answers = {"confidence": rows.served.confidence, "correct": rows.served.correct, "weights": sample.stands_for}
        answers["groups"] = rows.groups[rows.is_labelled]
        store.put("answers", period, {name: values[kept] for name, values in answers.items()})
        design_effect = sample.design_effect(rows.residuals)
        examples, likelihoods, staleness = self._examples(rows, learning_weights(rows, weights) / design_effect)
        needed, counts = self._needed_offsets(rows, sample, whole_period(stored))
        return self.learner.update(learnt, examples, Feedback(likelihoods, staleness, needed, counts / design_effect))

    def forecast(self, checkpoint: int | None, period: int, beyond: int = 0) -> Learnt:
        if checkpoint is None:
            return self.learner.prior
        steps = self._store.periods_between(checkpoint, period) + beyond
        return self.learner.forecast(_as_learnt(self._store.get("checkpoints", checkpoint)), steps)

    def examine(self, period: int) -> None:
        """Look at the labels of a period that has new ones, before `learn` decides whether to trust them."""
        rows, _, weights = self._trusted(period, is_waiting=False)
        _warn_of_propensities(self._store.period(period), rows, weights)
        self._store.set_suspicion(
            period, settling.suspect(self._store, period, rows, weights, self._frozen.class_shares)
        )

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
            learnt = self._learn_period(period, self.forecast(previous, period), period in waiting, period in changed)
            if learnt is not None:
                store.put("checkpoints", previous := period, _as_arrays(learnt))
