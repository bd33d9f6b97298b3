"""From the stored rows and labels to the next calibrator.

When labels come or change, their period and all later ones are learnt again, from the checkpoint before. So labels
may come in any order. How rows were served is history, and stays as it was.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators import tracked
from adats_jax.calibrators.tracking import Frozen
from adats_jax.errors import warn
from adats_jax.inputs.periods import Period
from adats_jax.monitoring.mixture import Mixture, floored
from adats_jax.numerics.softmax import softmax
from adats_jax.runtime.records import float32
from adats_jax.tracking.experts import Belief, Examples, component_count
from adats_jax.tracking.label_weights import LabelWeights, learning_weights, weigh_labels, with_propensity
from adats_jax.tracking.learner import Feedback, Learner, Learnt, served_log_likelihoods
from adats_jax.tracking.period_rows import PeriodRows, read_period
from adats_jax.tracking.store import Arrays, Store
from adats_jax.tracking.summary import stored_summary, whole_period

_RECENT_ROWS, _MIN_RECENT_ROWS, _MAX_RECENT_VALUES = 1024, 64, 2**16  # They place a set's threshold to about a point.
_MIN_LABELS_TO_CERTIFY, _LABELS_TO_CERTIFY = 200, 2000  # With no mistake, they certify accuracies of 98.5% and 99.8%.
_SERVED_FIELDS = ("weights", "slopes", "coefficients")


def _as_arrays(learnt: Learnt) -> Arrays:
    arrays = {"weights": learnt.weights, "offset": learnt.offset}
    for family, belief in enumerate(learnt.beliefs):
        arrays |= {f"means/{family}": belief.means, f"covariances/{family}": belief.covariances}
    return arrays


def _as_learnt(arrays: Any) -> Learnt:
    families = range(sum(name.startswith("means/") for name in arrays))
    beliefs = tuple(Belief(arrays[f"means/{family}"], arrays[f"covariances/{family}"]) for family in families)
    return Learnt(beliefs, arrays["weights"], arrays["offset"])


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
    def __init__(self, store: Store, frozen: Frozen, coverage: float) -> None:
        self._store, self._coverage, self._classes = store, coverage, frozen.schema.num_classes
        self._positive = frozen.schema.positive_column
        projection = frozen.projection(component_count(self._classes))
        self._learner = Learner(frozen.class_shares, projection, coverage)
        self._untouched = frozen.untouched(self._learner.mixture(self._learner.prior), coverage)

    def tracked(self, serving: dict[str, Any]) -> tracked.Tracked:
        """A calibrator's tracked part, from what `publish` stored of it."""
        mixture = dataclasses.replace(self._untouched.mixture, **{name: serving[name] for name in _SERVED_FIELDS})
        thresholds = {name: serving[name] for name in ("set_thresholds", "accept_thresholds")}
        return dataclasses.replace(self._untouched, mixture=mixture, **thresholds)

    def summary(self, period: int) -> dict[str, Any]:
        rows = read_period(self._store, period)
        weights = weigh_labels(rows, self._store.finding(period, "cutoff") or 0)
        return stored_summary(rows, weights, self._store.segment_names(), self._positive)

    def _examples(self, rows: PeriodRows, weights: np.ndarray) -> tuple[Examples, np.ndarray, np.ndarray, np.ndarray]:
        """The rows that have a weight, and the first three fields of their `Feedback`."""
        pieces = []
        for number in np.unique(rows.batch[weights > 0]).tolist():
            batch, chosen = self._store.batch(number), (rows.batch == number) & (weights > 0)
            logs, covariates = (
                float32(batch.arrays[name][rows.position[chosen]]) for name in ("frozen_logs", "covariates")
            )
            labels, serving = rows.labels[chosen, None], self._store.serving(batch.serving)[1]
            targets = float32(np.where(labels < 0, softmax(logs), labels == np.arange(self._classes)))
            examples = Examples(np.asarray(floored(logs)), covariates, targets, weights[chosen])
            likelihoods = served_log_likelihoods(self.tracked(serving).mixture, logs, examples)
            pieces.append(
                (examples, likelihoods, *(np.full(len(logs), serving[name]) for name in ("staleness", "offset")))
            )
        return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)

    def _learn_period(self, period: int, learnt: Learnt) -> Learnt:
        store, rows = self._store, read_period(self._store, period)
        weights = weigh_labels(rows, store.finding(period, "cutoff") or 0)
        stored = stored_summary(rows, weights, store.segment_names(), self._positive)
        summary, stands_for = whole_period(stored), weights.sample.stands_for
        store.set_finding(period, "summary", stored)
        recent = np.flatnonzero(stands_for)
        recent = recent[:: len(recent) // _LABELS_TO_CERTIFY + 1]
        answers = {"confidence": rows.served.confidence, "correct": rows.served.correct, "weights": stands_for}
        store.put("answers", period, {name: values[recent] for name, values in answers.items()})
        _warn_of_propensities(store.period(period), rows, weights)
        if summary.coverage is None:
            return learnt
        examples, likelihoods, staleness, offsets = self._examples(rows, learning_weights(rows, weights))
        feedback = Feedback(
            likelihoods, staleness, offsets, self._coverage - summary.coverage, int((stands_for > 0).sum())
        )
        return self._learner.update(learnt, examples, feedback)

    def _forecast(self, checkpoint: int | None, period: int, beyond: int = 0) -> Learnt:
        if checkpoint is None:
            return self._learner.prior
        steps = self._store.periods_between(checkpoint, period) + beyond
        return self._learner.forecast(_as_learnt(self._store.get("checkpoints", checkpoint)), steps)

    def learn(self, changed: set[int]) -> None:
        """Learn again from the earliest of the periods with new or corrected labels."""
        checkpoints, first = self._store.periods_in("checkpoints"), min(changed)
        previous = max((period for period in checkpoints if period < first), default=None)
        for period in sorted(changed.union(period for period in checkpoints if period > first)):
            learnt = self._learn_period(period, self._forecast(previous, period))
            self._store.put("checkpoints", previous := period, _as_arrays(learnt))

    def _recent_probabilities(self, mixture: Mixture) -> np.ndarray:
        """What `mixture` gives for a sample of the newest period's rows, and for earlier ones if those are few."""
        wanted, pieces = int(np.clip(_MAX_RECENT_VALUES // self._classes, _MIN_RECENT_ROWS, _RECENT_ROWS)), []
        for period in reversed(self._store.kept_periods()):
            batches = self._store.batches_of(period)
            stride = self._store.rows_in(period) // wanted + 1
            for arrays in (self._store.batch(number).arrays for number in batches):
                pieces.append([float32(arrays[name][::stride]) for name in ("frozen_logs", "covariates")])
            if sum(len(logs) for logs, _ in pieces) >= wanted / 4:
                break
        logs, covariates = map(np.concatenate, zip(*pieces, strict=True))
        return mixture.on_host(logs, covariates)

    def _accept_thresholds(self) -> Any:
        """From the newest labelled rows, as they were served."""
        pieces: list[Any] = []
        for period in reversed(self._store.periods_in("answers")):
            if sum(len(piece["correct"]) for piece in pieces) < _LABELS_TO_CERTIFY:
                pieces.append(self._store.get("answers", period))
        if sum(len(piece["correct"]) for piece in pieces) < _MIN_LABELS_TO_CERTIFY:
            return self._untouched.accept_thresholds
        answers = jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
        return tracked.accept_thresholds_certified_by(**answers, targets=np.asarray(self._untouched.targets))

    def publish(self) -> None:
        """Store the calibrator for the period after the newest."""
        store, part, staleness, account = self._store, self._untouched, 1, "Tracked, with no labels yet."
        learnt = self._learner.prior
        if checkpoints := store.periods_in("checkpoints"):
            newest = store.kept_periods()[-1]
            learnt, staleness = (
                self._forecast(checkpoints[-1], newest, 1),
                store.periods_between(checkpoints[-1], newest) + 1,
            )
            mixture = self._learner.mixture(learnt, part.mixture)
            # Every target misses more or less often by the same factor as the one that feedback holds.
            levels = 1 - (1 - np.asarray(part.targets)) * (1 - learnt.offset / (1 - self._coverage))
            thresholds = tracked.set_thresholds_promised_by(self._recent_probabilities(mixture), levels)
            part = dataclasses.replace(
                part, mixture=mixture, set_thresholds=thresholds, accept_thresholds=self._accept_thresholds()
            )
            account = f"Tracked with late labels; the original fit has {mixture.weights[0]:.0%} of the weight."
        arrays = {name: getattr(part.mixture, name) for name in _SERVED_FIELDS} | {"staleness": np.array(staleness)}
        arrays |= {"set_thresholds": part.set_thresholds, "accept_thresholds": part.accept_thresholds}
        arrays["offset"] = learnt.offset
        store.add_serving(account, arrays)
