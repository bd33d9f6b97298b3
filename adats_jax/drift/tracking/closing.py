"""Closing a period once a newer one has begun: its test for drift, its summary, and in the end its expiry."""

import datetime
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from adats_jax.drift.monitoring.batch import MIN_ROWS
from adats_jax.drift.tracking.learning.replay import Replay
from adats_jax.drift.tracking.models import Model
from adats_jax.drift.tracking.storage.period_rows import unit_codes
from adats_jax.drift.tracking.storage.store import Store, optional
from adats_jax.limits import KEPT_DAYS, KEPT_PERIODS

_STORED_COLUMNS = 10  # Of those that moved. A period's findings are kept for good.


def drift_of(store: Store, model: Model, period: int) -> dict[str, Any] | None:
    """Test the period's sample, which is of the newest model's rows, for drift. None if there were too few.

    A period that gets more rows after it was closed starts a new sample. Its earlier result stands until that sample
    is the larger, unless it was another model's.
    """
    earlier = store.finding(period, "drift")
    if earlier and earlier.get("model", 0) != model.number:
        earlier = None
    needed_rows = max(MIN_ROWS, earlier["rows"] + 1) if earlier else MIN_ROWS
    sample = store.get("samples", period)
    if sample is None or len(sample["keys"]) < needed_rows:
        return earlier
    groups = unit_codes(optional(sample, "groups"))
    length = store.rows_in(period, model.number)
    are_raw = bool(np.all(sample.get("are_raw", True)))
    found = model.frozen.detect(sample["logits"], sample.get("features"), groups, length, are_raw)
    return {
        "model": model.number,
        "rows": len(sample["keys"]),
        "kind": found.alarm,
        "inputs": found.input_drift,
        "classes": found.class_drift,
        "features_broken": found.features_broken,
        "columns": list(found.moved_columns.items())[:_STORED_COLUMNS],
    }


def close_samples(store: Store, replay: Replay, periods: Iterable[int]) -> None:
    """Test and summarise these periods, and delete their samples."""
    for period in periods:
        store.set_finding(period, "drift", drift_of(store, replay.model, period))
        store.set_finding(period, "summary", store.finding(period, "summary") or replay.summary(period))
        store.remove(period, "samples")


def close_periods(store: Store, replay: Replay, before: list[int]) -> None:
    """Close all periods but the newest, and expire the oldest rows.

    `before` are the periods that were kept before the rows that have just been recorded.
    """
    kept = store.kept_periods()
    close_samples(store, replay, set(store.periods_in("samples")) - {kept[-1]})

    expire_after, settles_after = store.timing()
    periods_to_keep = expire_after or KEPT_PERIODS + (settles_after or 0)
    seconds_to_keep = 0 if expire_after else datetime.timedelta(days=KEPT_DAYS).total_seconds()
    oldest_kept = time.time() - seconds_to_keep
    for period in kept[:-periods_to_keep]:
        # Periods that have only just come stay until the next call, so that their labels can follow.
        if period not in before or store.finding(period, "recorded") > oldest_kept:
            break
        store.set_finding(period, "summary", store.finding(period, "summary") or replay.summary(period))
        store.expire(period)
