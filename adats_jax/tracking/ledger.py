"""The tracker's work on rows that are already read. Each call is one transaction of the store."""

import datetime
import itertools
import numbers
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators import internal
from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.tracking import Frozen, serve
from adats_jax.errors import InputError, check_whole_number, warn
from adats_jax.inputs.ids import Ids
from adats_jax.inputs.names import as_text, listing
from adats_jax.inputs.periods import Period, check_periods
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.inputs.segments import check_segments
from adats_jax.limits import DEFAULT_EXPIRY, MAX_COUNT
from adats_jax.runtime.chunks import row_slices
from adats_jax.tracking import observing
from adats_jax.tracking.history import period_records
from adats_jax.tracking.period_rows import stored_form
from adats_jax.tracking.replay import Replay
from adats_jax.tracking.reviewing import choose_rows
from adats_jax.tracking.store import Settings, Store

STORE_FILE, CURRENT_FILE = "tracker.sqlite", "current.adats"
_BATCH_VALUES = 2**22  # Of the scores in one stored batch, which is read whole.


class Observed(NamedTuple):
    rows: UncheckedRows
    ids: Ids
    period: Any  # One for all rows, one for each, or None for today.
    by: Any = None  # Each row's segment.


class Labels(NamedTuple):
    ids: Ids
    labels: np.ndarray  # Class indices, and -1 for a row that has none yet.
    propensity: np.ndarray  # NaN where none is given.


class Ledger:
    def __init__(self, store: Store, settings: Settings, folder: Path | None) -> None:
        self.folder, self.coverage, self._store = folder, settings.coverage, store
        self.frozen = Frozen(internal.from_bytes(settings.calibrator, f"the calibrator in {store.name}"))
        self._replay = Replay(store, self.frozen, settings.coverage)
        self._held: tuple[int, Calibrator] | None = None

    def _calibrator(self) -> tuple[int, Calibrator]:
        """The newest, with its number. Another process may have made it."""
        number = self._store.newest_serving()
        if self._held is not None and self._held[0] == number:
            return self._held
        account, arrays = self._store.serving(number)
        return number, self.frozen.extended(self._replay.tracked(arrays), account)

    def calibrator(self) -> Calibrator:
        with self._store.transaction(writes=False):
            self._held = self._calibrator()  # Only what was committed is held: a failed write's number is used again.
        return self._held[1]

    def finish(self, has_changed: bool) -> None:
        """The last step of a writing transaction. The file is written under its lock, so an older one never wins."""
        if has_changed:
            self._replay.publish()
        if self.folder is not None:
            self._calibrator()[1].save(self.folder / CURRENT_FILE)

    def _add(self, period: int, serving: int, ids: Ids, rows: UncheckedRows, chosen: np.ndarray, arrays: Any) -> None:
        for part in row_slices(len(chosen), max(1, _BATCH_VALUES // rows.num_classes)):
            own = {name: values[chosen[part]] for name, values in arrays.items()}
            self._store.add_rows(period, serving, ids.take(chosen[part]), own)
        size = observing.sample_size(rows.num_classes + (rows.feature_width or 0))
        keys = np.random.default_rng(self._store.rows_in(period)).random(len(chosen))
        lowest = np.argsort(keys)[:size]
        sample = {"keys": keys[lowest], "logits": rows.logits(chosen[lowest])}
        if (features := rows.checked_features(chosen[lowest])) is not None:
            sample["features"] = features
        observing.add_to_sample(self._store, period, sample, size)

    def _close_periods(self, before: list[int]) -> None:
        """Test the samples of all periods but the newest, and expire the oldest rows."""
        store = self._store
        kept = store.kept_periods()
        for period in set(store.periods_in("samples")) - {kept[-1]}:
            store.set_finding(period, "drift", observing.drift_of(store, self.frozen, period))
            store.remove("samples", period)
        # Periods that have only just come stay until the next call, so that their labels can follow.
        for period in itertools.takewhile(set(before).__contains__, kept[: -store.expire_after]):
            if store.finding(period, "summary") is None:
                store.set_finding(period, "summary", self._replay.summary(period))
            store.expire(period)

    def observe(self, chunks: Iterable[Observed]) -> int:
        """Gives the number of new rows."""
        store, added, too_old, today = self._store, 0, set[Period](), datetime.date.today()
        with store.transaction():
            (serving, calibrator), before, expired = self._calibrator(), store.kept_periods(), store.last_expired()
            for rows, ids, period, by in chunks:
                periods = check_periods(today if period is None else period, len(rows))
                served = serve(calibrator, rows.flattened(), self.coverage)
                arrays = stored_form(served, rows.predicted_classes())
                if by is not None:
                    codes, names = check_segments(by, rows.leading)
                    arrays["segments"] = store.segment_codes(list(map(as_text, names)))[codes]
                is_new = observing.unseen_rows(store, ids, arrays["frozen_logs"])
                for one, members in periods.items():
                    number, members = store.number(one), members[is_new[members]]
                    if len(members) and expired is not None and number <= expired:
                        too_old.add(one)
                    elif len(members):
                        self._add(number, serving, ids, rows, members, arrays)
                        added += len(members)
            if too_old:
                warn(f"these periods have expired, so their rows were left out: {listing(sorted(map(str, too_old)))}")
            if store.kept_periods() != before:
                self._close_periods(before)
                self.finish(True)
            elif (
                not added
            ):  # More rows of a period leave the calibrator as it is. A job that is run again mends the file.
                self.finish(False)
        return added

    def _report_unknown(self, unknown: list[str], total: int) -> None:
        message = (
            f"{len(unknown):,} of {total:,} ids are unknown: {listing(unknown[:5])}{', ...' * (len(unknown) > 5)}. "
            f"Rows must be observed before their labels, and they expire after {self._store.expire_after} periods"
        )
        if len(unknown) == total:
            raise InputError(message)
        warn(f"{message}. The other labels were recorded")

    def label(self, chunks: Iterable[Labels]) -> int:
        """Gives the number of labels that are new or corrected. Of two for one id, the later counts."""
        store, latest = self._store, dict[str, tuple[int, float]]()
        for ids, labels, propensity in chunks:
            pairs = zip(labels.tolist(), propensity.tolist(), strict=True)
            latest.update((text, pair) for text, pair in zip(ids.texts, pairs, strict=True) if pair[0] >= 0)
        texts, values = list(latest), np.array(list(latest.values())).reshape(-1, 2)
        with store.transaction():
            found, changed, count = store.find(texts), set[int](), 0
            if len(found) < len(texts):
                self._report_unknown(
                    [texts[row] for row in np.setdiff1d(np.arange(len(texts)), found[:, 0])], len(texts)
                )
            for batch in np.unique(found[:, 1]).tolist():
                rows, _, positions = found[found[:, 1] == batch].T
                if own := store.set_labels(batch, positions, values[rows, 0].astype(int), values[rows, 1]):
                    count += own
                    changed.add(store.period_of(batch))
            if changed:
                self._replay.learn(changed)
            self.finish(bool(changed))
        return count

    def unrecorded(self, chunks: Iterable[Labels]) -> int:
        """How many of these labels are for rows that have none."""
        count = 0
        with self._store.transaction(writes=False):
            for ids, labels, _ in chunks:
                found = self._store.find(ids.take(np.flatnonzero(labels >= 0)).texts)
                for batch in np.unique(found[:, 1]).tolist():
                    count += int((self._store.batch(batch).labels[found[found[:, 1] == batch, 2]] < 0).sum())
        return count

    def to_label(self, count: int) -> np.ndarray:
        with self._store.transaction():
            return choose_rows(self._store, count)

    def history(self) -> list[dict[str, Any]]:
        store = self._store
        with store.transaction(writes=False):
            periods, summaries, drifts, sampled = [], [], [], store.periods_in("samples")
            for period, summary, drift in store.findings():
                periods.append(store.period(period))
                summaries.append(self._replay.summary(period) if summary is None else summary)
                drifts.append(observing.drift_of(store, self.frozen, period) if period in sampled else drift)
        return period_records(periods, summaries, drifts, self.frozen.schema)


def _check_expiry(expire_after: int | None) -> int | None:
    return None if expire_after is None else check_whole_number(expire_after, "expire_after", 1, MAX_COUNT)


def start(calibrator: Calibrator, coverage: float, expire_after: int | None, folder: Path | None) -> Ledger:
    """Starting again with the same calibrator and coverage opens what is there."""
    if not isinstance(coverage, numbers.Real) or not 0 < coverage < 1:
        raise InputError(f"coverage is {coverage!r}, but must be a fraction such as 0.9")
    coverage, expire_after = float(coverage), _check_expiry(expire_after)
    content = internal.to_bytes(Frozen(calibrator).calibrator)
    if folder is not None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, but a tracker needs a folder")
        folder.mkdir(parents=True, exist_ok=True)
    store = Store(None if folder is None else folder / STORE_FILE)
    with store.transaction():
        if is_new := (settings := store.settings()) is None:
            settings = Settings(content, coverage, DEFAULT_EXPIRY)
            store.create(settings)
        ledger = Ledger(store, settings, folder)
        if settings.coverage != coverage or internal.to_bytes(ledger.frozen.calibrator) != content:
            what = "another calibrator" if settings.coverage == coverage else f"a coverage of {settings.coverage}"
            raise InputError(f"{folder} already holds a tracker with {what}; open that one, or start in a new folder")
        store.expire_after = expire_after or settings.expire_after
        ledger.finish(is_new)
    return ledger


def reopen(folder: Path, expire_after: int | None) -> Ledger:
    settings, expire_after = None, _check_expiry(expire_after)
    if (folder / STORE_FILE).is_file():
        store = Store(folder / STORE_FILE)
        with store.transaction(writes=expire_after is not None):
            if (settings := store.settings()) is not None and expire_after is not None:
                store.expire_after = expire_after
    if settings is None:
        raise InputError(f"there is no tracker in {folder}; start one with Tracker(path=), or adats track --start")
    return Ledger(store, settings, folder)
