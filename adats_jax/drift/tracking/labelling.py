"""Taking in labels: finding their rows, storing those that changed, and learning from them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from adats_jax.drift.tracking.learning.label_check import PeriodLabels, check_periods_labels
from adats_jax.drift.tracking.learning.replay import Replay
from adats_jax.drift.tracking.storage.store import Store
from adats_jax.errors import InputError, warn
from adats_jax.inputs.ids import Ids
from adats_jax.inputs.labels import LabelKind, ReadLabels
from adats_jax.inputs.meaning.agreement import Reading
from adats_jax.inputs.periods import periods_in_words
from adats_jax.limits import KEPT_DAYS
from adats_jax.names import listing

_POOLED_PERIODS = 30  # Bounds the time that the check of a few labels takes.


class Labels(NamedTuple):
    ids: Ids
    labels: ReadLabels
    propensity: np.ndarray  # NaN where none is given.


class LatestLabels(NamedTuple):
    """One label for each id. Of two that were given, it is the later."""

    ids: list[str]
    labels: np.ndarray
    propensities: np.ndarray
    kind: LabelKind

    @classmethod
    def of(cls, chunks: Iterable[Labels]) -> "LatestLabels":
        latest = dict[str, tuple[int, float]]()
        kind: LabelKind = "names"
        for chunk in chunks:
            kind = chunk.labels.kind
            given = zip(chunk.ids.texts, chunk.labels.indices.tolist(), chunk.propensity.tolist(), strict=True)
            latest.update((text, (label, propensity)) for text, label, propensity in given if label >= 0)
        labels = np.array([label for label, _ in latest.values()], int)
        propensities = np.array([propensity for _, propensity in latest.values()], float)
        return cls(list(latest), labels, propensities, kind)


def _report_unknown(store: Store, unknown: list[str], total: int) -> None:
    periods = store.timing().expire_after
    expiry = periods_in_words(periods) if periods else f"{KEPT_DAYS} days or more"
    examples = listing(unknown[:5])
    if len(unknown) > 5:
        examples += ", ..."
    message = (
        f"{len(unknown):,} of {total:,} ids are unknown: {examples}. "
        f"Rows must be observed before their labels, and they expire after {expiry}"
    )
    if len(unknown) == total:
        raise InputError(message)
    warn(f"{message}. The other labels were recorded")


def _check_labels(store: Store, replay: Replay, changed: dict[int, PeriodLabels], kind: LabelKind) -> None:
    """Periods that wait are left out. Their labels are no fair sample, and teach nothing yet."""
    waiting = store.waiting()
    labelled = [period for period in store.suspicions() if period not in waiting]
    newest_others = [period for period in reversed(labelled) if period not in changed][:_POOLED_PERIODS]
    own = [changed[period] for period in labelled if period in changed]
    check_periods_labels(own, map(replay.labels, newest_others), Reading(replay.model.frozen.schema, kind))


def record_labels(store: Store, replay: Replay, given: LatestLabels, trust_labels: bool) -> int:
    """Store labels and learn from them. Gives the number that are new or corrected."""
    found = list(store.find(given.ids))
    is_unknown = np.ones(len(given.ids), bool)
    for _, rows, _ in found:
        is_unknown[rows] = False
    if is_unknown.any():
        _report_unknown(store, [given.ids[row] for row in np.flatnonzero(is_unknown)], len(given.ids))

    now = store.moment()
    changed = set[int]()
    count = 0
    for batch, rows, positions in found:
        changed_labels = store.set_labels(batch, now, positions, given.labels[rows], given.propensities[rows])
        if changed_labels:
            count += changed_labels
            changed.add(store.period_of(batch))
    if changed:
        samples = {period: replay.examine(period) for period in sorted(changed)}
        replay.learn_again(changed | replay.settle())
        if not trust_labels:
            _check_labels(store, replay, samples, given.kind)
    return count
