"""Taking in rows as they are served: each once, with a sample of its period for the tests of drift."""

import collections
import datetime
import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from adats_jax.drift.monitoring.batch import MIN_ROWS
from adats_jax.drift.tracking.frozen import serve
from adats_jax.drift.tracking.publishing import Current
from adats_jax.drift.tracking.storage.period_rows import flagged, stored_form
from adats_jax.drift.tracking.storage.store import Arrays, Store, Targets, joined, optional
from adats_jax.errors import InputError, warn
from adats_jax.inputs.columns import category_key
from adats_jax.inputs.ids import Ids
from adats_jax.inputs.per_row import check_segments, group_ids, refuse_many_segments
from adats_jax.inputs.periods import Period, check_periods, refuse_stray_dates
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.names import as_text, listing
from adats_jax.runtime.chunks import row_slices

# A row that comes again is the same row if its probabilities moved no more than running the classifier again, or
# saving its scores as text, would move them.
_SAME_PROBABILITY = 0.02
_SAME_LOG = 0.3
_ROUNDED_AWAY = 1e-3  # Added before taking logs, since a smaller probability may have been rounded to 0.
_SAMPLE_ROWS = 1000  # As many as `monitor` advises.
_SAMPLE_VALUES = 2**22  # 16 MiB.
_BATCH_VALUES = 2**22  # Of the scores in one stored batch, which is read whole.


class Observed(NamedTuple):
    rows: UncheckedRows
    ids: Ids
    period: Any  # One for all rows, one for each, or None for today.
    by: Any = None  # Each row's segment.
    groups: Any = None


def _id_is_taken(text: str, how: str) -> InputError:
    return InputError(
        f"the id {text!r} already belongs to a row {how}. Each row needs an id of its own, in all periods; nothing "
        "was recorded"
    )


def _refuse_other_rows(ids: Ids, rows: np.ndarray, logs: np.ndarray, earlier: np.ndarray, moved: np.ndarray) -> None:
    """Raise if any of `rows`, whose ids have been seen before, is not the row that had its id.

    `logs` are their log-probabilities and `earlier` those that were recorded. `moved` says which are now in another
    period.
    """
    now = np.exp(logs, dtype=np.float32)
    before = np.exp(earlier, dtype=np.float32)
    log_gaps = np.abs(np.log((now + _ROUNDED_AWAY) / (before + _ROUNDED_AWAY)))
    differs = ((np.abs(now - before) > _SAME_PROBABILITY) | (log_gaps > _SAME_LOG)).any(axis=1)
    if differs.any():
        raise _id_is_taken(ids.texts[rows[np.argmax(differs)]], "with other scores")
    if moved.any():
        raise _id_is_taken(ids.texts[rows[np.argmax(moved)]], "of another period")


def _unseen_rows(store: Store, ids: Ids, logs: np.ndarray, periods: np.ndarray, are_stated: bool) -> np.ndarray:
    """For each row, whether it is new. A row that comes again under its id is passed over, and another is refused."""
    is_new = np.ones(len(logs), bool)
    for batch, rows, positions in store.find(ids.texts):
        # A job that states no period may be run again on the next day.
        moved = (periods[rows] != store.period_of(batch)) & are_stated
        stored = store.batch(batch)
        is_comparable = stored.serving >= store.first_serving()  # Another model gives the same row other scores.
        earlier = stored.arrays["frozen_logs"][positions] if is_comparable else logs[rows]
        _refuse_other_rows(ids, rows, logs[rows], earlier, moved)
        is_new[rows] = False
    if len(set(ids.texts)) < len(ids.texts):
        seen: dict[str, int] = {}
        first = np.array([seen.setdefault(text, row) for row, text in enumerate(ids.texts)])
        again = np.flatnonzero(first != np.arange(len(first)))
        _refuse_other_rows(ids, again, logs[again], logs[first[again]], periods[again] != periods[first[again]])
        is_new[again] = False
    return is_new


def _group_names(chunk: Observed) -> np.ndarray | None:
    """Each row's group, or None if the rows are independent."""
    groups = group_ids(chunk.groups, chunk.rows.leading, chunk.rows.first_row)
    if groups is None or chunk.groups is not None:
        return groups
    # These are sequences, such as a sentence's tokens. Their numbers recur in every call, but their first ids do not.
    _, first_rows, places = np.unique(groups, return_index=True, return_inverse=True)
    return np.array(chunk.ids.take(first_rows).texts)[places]


def _hashed(groups: np.ndarray) -> np.ndarray:
    """A code for each row's group: a hash of its name, so that it is the same in every call, and never negative."""
    names, places = np.unique(groups, return_inverse=True)
    codes = []
    for name in names.tolist():
        text = repr(name if isinstance(name, bytes) else as_text(name))
        codes.append(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest()))
    return np.array(codes, np.int64)[places]


def _add_to_sample(store: Store, period: int, rows: UncheckedRows, chosen: np.ndarray, arrays: Arrays) -> None:
    """Add the `chosen` rows to the period's sample, which holds the rows with the lowest random keys."""
    values_in_a_row = rows.num_classes + (rows.feature_width or 0)
    size = max(MIN_ROWS, min(_SAMPLE_ROWS, _SAMPLE_VALUES // values_in_a_row))
    keys = np.random.default_rng(store.rows_in(period)).random(len(chosen))
    lowest = np.argsort(keys)[:size]
    sample = {"keys": keys[lowest], "logits": rows.logits(chosen[lowest])}
    sample["are_raw"] = np.full(len(lowest), not rows.are_probabilities)
    sample["groups"] = optional(arrays, "groups")[chosen[lowest]]
    features = rows.checked_features(chosen[lowest])
    if features is not None:
        sample["features"] = features
    earlier = store.get("samples", period)
    if earlier is not None:
        if len(earlier["keys"]) >= size and keys.min() > earlier["keys"].max():
            return
        sample = joined(earlier, sample)
    lowest = np.argsort(sample["keys"])[:size]
    store.put("samples", period, {name: values[lowest] for name, values in sample.items()})


def _add_batches(
    store: Store, period: int, serving: int, chunk: Observed, chosen: np.ndarray, arrays: Arrays, names: list[str]
) -> None:
    for part in row_slices(len(chosen), max(1, _BATCH_VALUES // chunk.rows.num_classes)):
        own = {name: values[chosen[part]] for name, values in arrays.items()}
        used = np.arange(0)
        if names:
            used, own["segments"] = np.unique(own["segments"], return_inverse=True)
        store.add_rows(period, serving, chunk.ids.take(chosen[part]), own, [names[code] for code in used])
    if names:
        refuse_many_segments(len(set(map(category_key, store.segments_in(period)))))
    _add_to_sample(store, period, chunk.rows, chosen, arrays)


def record(store: Store, current: Current, targets: Targets, chunks: Iterable[Observed]) -> int:
    """Store the rows that are new, with the answers that the `current` calibrator gave them. Gives their number."""
    serving, calibrator, (_, frozen, _) = current
    flag_threshold = frozen.flag_threshold(store.serving(serving)["flag_thresholds"], targets.recall)
    expired = store.last_expired()
    today = datetime.date.today()
    before = store.kept_periods()
    added = collections.Counter[Period]()
    first_rows = dict[Period, int]()
    too_old = set[Period]()
    for chunk in chunks:
        rows = chunk.rows
        names = []
        periods = check_periods(today if chunk.period is None else chunk.period, len(rows))
        served = serve(calibrator, rows.flattened(), targets.coverage)
        arrays = stored_form(served, rows.predicted_classes())
        arrays |= flagged(served.probabilities, frozen.schema.positive_column, flag_threshold)
        if chunk.by is not None:
            arrays["segments"], segments = check_segments(chunk.by, rows.leading)
            names = list(map(as_text, segments))
        groups = _group_names(chunk)
        if groups is not None:
            arrays["groups"] = _hashed(groups)
        numbers = np.zeros(len(rows), np.int64)
        for period, members in periods.items():
            numbers[members] = store.number(period)
        is_new = _unseen_rows(store, chunk.ids, arrays["frozen_logs"], numbers, chunk.period is not None)
        for period, members in periods.items():
            number = int(numbers[members[0]])
            members = members[is_new[members]]
            if not len(members):
                continue
            first_rows.setdefault(period, rows.first_row + int(members[0]))
            if expired is None or number > expired:
                _add_batches(store, number, serving, chunk, members, arrays, names)
                added[period] += len(members)
            elif store.is_expired(number):
                too_old.add(period)
            else:
                raise InputError(
                    f"row {first_rows[period]} is of period {period}, which is before some that have expired; "
                    "nothing was recorded"
                )
    if any(isinstance(period, datetime.date) for period in added):
        refuse_stray_dates(added, first_rows, before)
    if too_old:
        names = sorted(map(str, too_old))
        warn(f"these periods have expired, so their rows were left out: {listing(names)}")
    return added.total()
