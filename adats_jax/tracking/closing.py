"""Closing a period once a newer one has begun: its test for drift, its summary, and in the end its expiry."""

import datetime
import time
from collections.abc import Callable
from typing import Any

from adats_jax.calibrators.frozen import Frozen
from adats_jax.limits import KEPT_DAYS, KEPT_PERIODS
from adats_jax.monitoring.batch import MIN_ROWS
from adats_jax.tracking.period_rows import unit_codes
from adats_jax.tracking.store import Store, optional


def drift_of(store: Store, frozen: Frozen, period: int) -> dict[str, Any] | None:
    """Test the period's sample for drift. None if there were too few rows.

    A period that gets more rows after it was closed starts a new sample. Its earlier result stands until that sample
    is the larger.
    """
    earlier = store.finding(period, "drift")
    needed_rows = max(MIN_ROWS, earlier["rows"] + 1) if earlier else MIN_ROWS
    sample = store.get("samples", period)
    if sample is None or len(sample["keys"]) < needed_rows:
        return earlier
    found = frozen.detect(sample["logits"], sample.get("features"), unit_codes(optional(sample, "groups")))
    kind = "inputs" if found.features_broken else found.kind
    return {"rows": len(sample["keys"]), "kind": kind, "inputs": found.input_drift, "classes": found.class_drift}


def close_periods(store: Store, frozen: Frozen, summarise: Callable[[int], Any], before: list[int]) -> None:
    """Test and summarise all periods but the newest, and expire the oldest rows.

    `before` are the periods that were kept before the rows that have just been recorded.
    """
    kept = store.kept_periods()
    for period in set(store.periods_in("samples")) - {kept[-1]}:
        store.set_finding(period, "drift", drift_of(store, frozen, period))
        store.set_finding(period, "summary", store.finding(period, "summary") or summarise(period))
        store.remove(period, "samples")

    periods_to_keep = store.expire_after or KEPT_PERIODS
    seconds_to_keep = 0 if store.expire_after else datetime.timedelta(days=KEPT_DAYS).total_seconds()
    oldest_kept = time.time() - seconds_to_keep
    for period in kept[:-periods_to_keep]:
        # Periods that have only just come stay until the next call, so that their labels can follow.
        if period not in before or store.finding(period, "recorded") > oldest_kept:
            break
        store.set_finding(period, "summary", store.finding(period, "summary") or summarise(period))
        store.expire(period)
