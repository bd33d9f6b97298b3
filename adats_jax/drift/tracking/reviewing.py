"""Choosing the rows that a reviewer should label."""

import numpy as np

from adats_jax.drift.tracking.learning.priority_sampling import cutoff_for
from adats_jax.drift.tracking.storage.period_rows import read_period
from adats_jax.drift.tracking.storage.store import Store
from adats_jax.inputs.ids import IdKind, Ids


def choose_rows(store: Store, count: int) -> Ids:
    """The ids of unlabelled rows of the newest period, and of earlier ones if it has too few."""
    texts = list[str]()
    kinds = set[IdKind]()
    for period in reversed(store.kept_periods()):
        if len(texts) == count:
            break
        rows = read_period(store, period)
        unlabelled = np.flatnonzero(~rows.is_labelled)
        if not len(unlabelled):  # Its cut-off must stay, or every label would count as one that was asked for.
            continue
        priority = rows.review_priority
        wanted = count - len(texts)
        cutoff = cutoff_for(priority[unlabelled], wanted)
        store.set_finding(period, "cutoff", max(cutoff, store.finding(period, "cutoff") or 0))
        # In this order the first few are a sample of the same kind, in case the reviewer stops early.
        chosen = unlabelled[np.argsort(priority[unlabelled])[:wanted]]
        ids = {batch: store.ids(batch) for batch in np.unique(rows.batch[chosen]).tolist()}
        for batch, position in zip(rows.batch[chosen], rows.position[chosen], strict=True):
            texts.append(ids[batch].texts[position])
        kinds.update(one.kind for one in ids.values())
    if len(kinds) > 1:  # Ids of mixed kinds can only be given back as text.
        return Ids(texts, IdKind.TEXT)
    return Ids(texts, kinds.pop() if kinds else IdKind.NUMBERS)
