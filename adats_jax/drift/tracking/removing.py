"""Removing a period, so that the tracker is as if it had never come.

Its labels shaped the calibrators that served later rows, and the tracker learns from how those did. So learning again
without it is not enough. The tracker goes back to when the period came, and lives the time since then again.
In that second life, a label that was corrected counts from its correction on.
"""

import numpy as np

from adats_jax.drift.tracking import publishing
from adats_jax.drift.tracking.frozen import Served
from adats_jax.drift.tracking.learning.replay import Replay
from adats_jax.drift.tracking.storage.period_rows import flagged, review_confidence, stored_form
from adats_jax.drift.tracking.storage.store import Store
from adats_jax.runtime.records import float32


def _learn_labels(store: Store, replay: Replay, periods: set[int]) -> None:
    """Learn as if the labels that these periods have had just come."""
    labelled = periods & store.labelled_periods()
    for period in labelled:
        replay.judge(period)
    changed = labelled | replay.settle()
    # A period with a switch in its course may have none of its last model's rows yet.
    replay.learn_again({period for period in changed if store.batches_of(period, store.model_of(period))})


def _serve_again(store: Store, replay: Replay, number: int) -> set[int]:
    """Rebuild a serving from what is known, and store its answers in place of the old ones. Gives their periods."""
    frozen = replay.model.frozen
    serving = publishing.next_serving(store, replay)
    store.replace_serving(number, serving.arrays)
    set_threshold = frozen.set_threshold(serving.mixture, serving.tables, *replay.targets)
    flag_threshold = frozen.flag_threshold(serving.arrays["flag_thresholds"], replay.targets.recall)

    periods = set()
    for batch in store.batches_served_by(number):
        arrays = store.batch(batch).arrays
        logs = float32(arrays["frozen_logs"])
        covariates = float32(arrays["covariates"])
        probabilities = serving.mixture.on_host(logs, covariates)
        sets = (probabilities >= set_threshold) | (probabilities == probabilities.max(axis=1, keepdims=True))
        again = stored_form(Served(np.exp(logs), covariates, probabilities, sets), arrays["predicted"])
        again |= flagged(probabilities, frozen.schema.positive_column, flag_threshold)
        again["frozen_logs"] = arrays["frozen_logs"]
        period = store.period_of(batch)
        if store.finding(period, "cutoff"):  # The rows that were asked for keep the chances that they had.
            again["review_confidence"] = review_confidence(arrays)
        store.replace_arrays(batch, arrays | again)
        periods.add(period)
    return periods


def _live_again(store: Store, replay: Replay, start: int, removed: int) -> set[int]:
    """Go back to the serving `start`, and rebuild each later one in turn. Gives the periods that this touched."""
    touched = store.labelled_periods(since_serving=start)
    for period in touched:
        store.remove(period, "settling", "checkpoints", "answers")
    # Those that had labels by then are learnt again first, as are all that had been learnt on top of the removed one.
    due = touched | {period for period in store.periods_in("checkpoints") if period > removed}
    previous = start
    for serving in store.servings_with_rows():
        if serving > start:
            with store.as_before(serving):
                _learn_labels(store, replay, due | store.labelled_periods(since_serving=previous))
                touched |= _serve_again(store, replay, serving)
            due = set()
            previous = serving
    for period in touched & store.labelled_periods():
        replay.judge(period)
    return touched


def remove_period(store: Store, replay: Replay, period: int) -> None:
    """Delete a kept period, and learn again. Call it inside `writing`, and then publish a calibrator."""
    own_batches = store.batches_of(period, since_model=replay.model.number)
    # Without labels it taught nothing, and what was served since then stays on record.
    has_taught = own_batches and period in store.labelled_periods()
    start = store.batch(own_batches[0]).serving if has_taught else None
    store.remove_rows(period)
    store.remove(period, "checkpoints", "periods")
    changed = {period} if start is None else {period} | _live_again(store, replay, start, period)
    replay.learn_again(changed | replay.settle())
