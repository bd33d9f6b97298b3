"""Removing a period, so that the tracker is as if it had never come.

Its labels shaped the calibrators that served later rows, and the tracker learns from how those did. So learning again
without it is not enough. Each of them is rebuilt, in order, from what else was known then, and serves its rows again.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.frozen import Served
from adats_jax.runtime.records import float32
from adats_jax.tracking import publishing
from adats_jax.tracking.period_rows import flagged, review_confidence, stored_form
from adats_jax.tracking.replay import Replay
from adats_jax.tracking.store import Store


class _TaughtServing(NamedTuple):
    """A calibrator that may have learnt from the removed period."""

    number: int
    first_batch: int
    learnt_until: int  # The newest period that it had learnt from.


def _taught_servings(store: Store, period: int, model: int) -> list[_TaughtServing]:
    first_labels = store.first_labels().get(period)
    if first_labels is None or store.model_of(period) != model:
        return []
    beginnings = store.beginnings()
    taught = []
    for number, first_batch in store.first_batches().items():
        serving = store.serving(number)
        is_original_fit = serving["weights"][0] == 1
        if first_batch > first_labels and not is_original_fit:
            begun = [other for other in sorted(beginnings) if beginnings[other] < first_batch]
            # Its staleness counts back from the period that it was published for. Expired periods come before all.
            newest_first = [*reversed(begun), min(beginnings) - 1]
            learnt_until = newest_first[min(int(serving["staleness"]) - 1, len(begun))]
            taught.append(_TaughtServing(number, first_batch, learnt_until))
    return taught


def _serve_again(store: Store, replay: Replay, taught: _TaughtServing) -> set[int]:
    """Rebuild a serving, and store its answers in place of the old ones. Gives the periods of their rows."""
    model = replay.model
    unlabelled_then = {period for period, moment in store.first_labels().items() if moment >= taught.first_batch}
    known = [period for period in store.periods_in("checkpoints") if period <= taught.learnt_until]
    checkpoint = max(set(known) - unlabelled_then, default=None)
    serving = publishing.next_serving(store, replay, checkpoint, before_batch=taught.first_batch)
    store.replace_serving(taught.number, serving.arrays)
    set_threshold = model.frozen.set_threshold(serving.mixture, serving.tables, *replay.targets)
    flag_threshold = model.frozen.flag_threshold(serving.arrays["flag_thresholds"], replay.targets.recall)

    periods = set()
    for number in store.batches_served_by(taught.number):
        arrays = store.batch(number).arrays
        logs = float32(arrays["frozen_logs"])
        covariates = float32(arrays["covariates"])
        probabilities = serving.mixture.on_host(logs, covariates)
        sets = (probabilities >= set_threshold) | (probabilities == probabilities.max(axis=1, keepdims=True))
        again = stored_form(Served(np.exp(logs), covariates, probabilities, sets), arrays["predicted"])
        again |= flagged(probabilities, model.frozen.schema.positive_column, flag_threshold)
        again["frozen_logs"] = arrays["frozen_logs"]
        period = store.period_of(number)
        if store.finding(period, "cutoff"):  # The rows that were asked for keep the chances that they had.
            again["review_confidence"] = review_confidence(arrays)
        store.replace_arrays(number, arrays | again)
        periods.add(period)
    return periods


def remove_period(store: Store, replay: Replay, period: int) -> None:
    """Delete a kept period, and learn again. Call it inside `writing`, and then publish a calibrator."""
    taught = _taught_servings(store, period, replay.model.number)
    store.remove_rows(period)
    store.remove(period, "checkpoints", "periods")
    pending = {period, *(later for later in store.periods_in("checkpoints") if later > period)}
    pending |= replay.settle()
    for serving in taught:
        due = {other for other in pending if other <= serving.learnt_until}
        replay.learn_again(due, until=serving.learnt_until)
        pending = (pending - due) | _serve_again(store, replay, serving)
    replay.learn_again(pending | {period})
