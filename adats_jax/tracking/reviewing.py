"""Choosing the rows that a reviewer should label."""

import numpy as np

from adats_jax.inputs.ids import IdKind, Ids
from adats_jax.tracking.period_rows import read_period
from adats_jax.tracking.priority_sampling import cutoff_for
from adats_jax.tracking.store import Store


def choose_rows(store: Store, count: int) -> Ids:
    """The ids of unlabelled rows of the newest period, and of earlier ones if it has too few."""
    texts = list[str]()
    kinds = set[IdKind]()
    for period in reversed(store.kept_periods()):
        if len(texts) == count:
            break
        rows = read_period(store, period)
        unlabelled = np.flatnonzero(~rows.is_labelled)
        priority = rows.review_priority
        cutoff = cutoff_for(priority[unlabelled], count - len(texts))
        store.set_finding(period, "cutoff", max(cutoff, store.finding(period, "cutoff") or 0))
        # In this order the first few are a sample of the same kind, in case the reviewer stops early.
        chosen = unlabelled[np.argsort(priority[unlabelled])[: count - len(texts)]]
        ids = {batch: store.ids(batch) for batch in np.unique(rows.batch[chosen]).tolist()}
        texts += [
            ids[batch].texts[position]
            for batch, position in zip(rows.batch[chosen], rows.position[chosen], strict=True)
        ]
        kinds.update(one.kind for one in ids.values())
    return Ids(texts, IdKind.TEXT if len(kinds) > 1 else next(iter(kinds), IdKind.NUMBERS))
