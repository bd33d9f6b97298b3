"""The tracker's work on rows that are already read. Each call is one transaction of the store."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators import internal
from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.frozen import Frozen
from adats_jax.errors import InputError, check_whole_number, warn
from adats_jax.inputs.agreement import Reading
from adats_jax.inputs.ids import Ids
from adats_jax.inputs.labels import ReadLabels
from adats_jax.inputs.names import listing
from adats_jax.inputs.periods import check_periods
from adats_jax.limits import KEPT_DAYS, MAX_COUNT
from adats_jax.tracking import closing, observing, publishing
from adats_jax.tracking.history import StoredPeriod, period_records
from adats_jax.tracking.label_check import PeriodLabels, check_periods_labels
from adats_jax.tracking.migration import migrate
from adats_jax.tracking.replay import Replay
from adats_jax.tracking.reviewing import choose_rows
from adats_jax.tracking.store import VERSION, Store, TrackerSettings

STORE_FILE = "tracker.sqlite"
_POOLED_PERIODS = 30  # Bounds the time that the check of a few labels takes.


class Labels(NamedTuple):
    ids: Ids
    labels: ReadLabels
    propensity: np.ndarray  # NaN where none is given.


class Ledger:
    """A tracker's store and learner, for `Tracker` and for `adats track`.

    Given `new` settings, it starts a store if there is none. Without a folder, the store is in memory.
    """

    def __init__(self, folder: Path | None, new: TrackerSettings | None = None) -> None:
        self._folder = folder
        self._store = Store(None if folder is None else folder / STORE_FILE)
        self._held: tuple[int, Calibrator] | None = None  # The newest committed calibrator, with its number.
        self._staged: int | None = None  # The number of the last one whose file this object wrote.
        with self._store.reading():
            version = self._store.version()
            if version == VERSION:
                self._load()
                assert folder is not None
                publishing.promote(folder, self._store.newest_serving())  # A job may have died after its commit.
        if version is None and new is None:
            raise _no_tracker(folder)
        if version != VERSION:
            with self._writing():
                self._create_or_migrate(new)
        # Serving has a connection of its own, so that it does not wait for another thread's write.
        self._reader = None if folder is None else Store(folder / STORE_FILE)

    def _load(self) -> None:
        self.settings = self._store.settings()
        self.frozen = Frozen(internal.from_bytes(self.settings.calibrator, f"the calibrator in {self._store.name}"))
        self._replay = Replay(self._store, self.frozen, self.settings)

    def _create_or_migrate(self, new: TrackerSettings | None) -> None:
        version = self._store.version()  # Another job may have got there first.
        if version is None and new is not None:
            self._store.create(new)
        elif version is not None and version < VERSION:
            migrate(self._store, version)
        self._load()
        if version != VERSION:
            publishing.publish(self._store, self._replay, self.frozen, self.settings, keeps_probabilities=True)

    def _publish(self) -> None:
        publishing.publish(self._store, self._replay, self.frozen, self.settings)

    def _newest(self, store: Store) -> tuple[int, Calibrator]:
        """The number and the calibrator of the store's newest serving, which another process may have written."""
        number = store.newest_serving()
        held = self._held
        if held is not None and held[0] == number:
            return held
        return number, publishing.published(store, self._replay, self.frozen, self.settings)

    def _lacks_current_file(self) -> bool:
        return self._folder is not None and not (self._folder / publishing.CURRENT_FILE).exists()

    def calibrator(self) -> Calibrator:
        held = self._held
        if self._reader is not None:
            with self._reader.reading():
                held = self._newest(self._reader)
                self._held = held
        assert held is not None
        return held[1]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """A transaction, after which the current file matches the store, even if an earlier job was killed."""
        folder = self._folder
        with self._store.writing():
            yield
            number, calibrator = self._newest(self._store)
            if folder is not None and (number != self._staged or self._lacks_current_file()):
                calibrator.save(publishing.staged_file(folder, number))
        # These are set only after the commit, since a failed write's number is used again.
        self._held = number, calibrator
        self._staged = number
        if folder is not None:
            publishing.promote(folder, number)

    def resume(self, expire_after: int | None) -> None:
        """Take a new expiry, and write the current file if it is missing. Only these need the writers' lock."""
        with self._store.reading():
            is_set = expire_after in (None, self._store.expire_after)
        if not is_set or self._lacks_current_file():
            with self._writing():
                self._store.expire_after = expire_after or self._store.expire_after

    def observe(self, chunks: Iterable[observing.Observed]) -> int:
        """Record rows that have been served. Gives the number of new ones."""
        store = self._store
        with self._writing():
            before = store.kept_periods()
            serving, calibrator = self._newest(store)
            count = observing.record(store, serving, calibrator, self.settings.coverage, chunks)
            if store.kept_periods() != before:  # More rows of a period leave the calibrator as it is.
                closing.close_periods(store, self.frozen, self._replay.summary, before)
                self._publish()
        return count

    def _report_unknown(self, unknown: list[str], total: int) -> None:
        periods = self._store.expire_after
        expiry = f"{KEPT_DAYS} days or more"
        if periods:
            expiry = "1 period" if periods == 1 else f"{periods} periods"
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

    def _check_labels(self, changed: dict[int, PeriodLabels], reading: Reading) -> None:
        """Periods that wait are left out. Their labels are no fair sample, and teach nothing yet."""
        waiting = self._store.waiting()
        labelled = [period for period in self._store.suspicions() if period not in waiting]
        newest_others = [period for period in reversed(labelled) if period not in changed][:_POOLED_PERIODS]
        own = [changed[period] for period in labelled if period in changed]
        check_periods_labels(own, map(self._replay.labels, newest_others), reading)

    def label(self, chunks: Iterable[Labels], trust_labels: bool) -> int:
        """Record labels and learn from them. Gives the number that are new or corrected.

        Of two labels for one id, the later counts.
        """
        store = self._store
        latest = dict[str, tuple[int, float]]()
        reading = Reading(self.frozen.schema, "names")
        for chunk in chunks:
            reading = reading._replace(label_kind=chunk.labels.kind)
            for text, label, propensity in zip(
                chunk.ids.texts, chunk.labels.indices.tolist(), chunk.propensity.tolist(), strict=True
            ):
                if label >= 0:
                    latest[text] = label, propensity
        texts = list(latest)
        labels = np.array([label for label, _ in latest.values()], int)
        propensities = np.array([propensity for _, propensity in latest.values()], float)
        with self._writing():
            found = list(store.find(texts))
            is_unknown = np.ones(len(texts), bool)
            for _, rows, _ in found:
                is_unknown[rows] = False
            if is_unknown.any():
                self._report_unknown([texts[row] for row in np.flatnonzero(is_unknown)], len(texts))
            now = store.moment()
            changed = set[int]()
            count = 0
            for batch, rows, positions in found:
                changed_labels = store.set_labels(batch, now, positions, labels[rows], propensities[rows])
                if changed_labels:
                    count += changed_labels
                    changed.add(store.period_of(batch))
            samples = {period: self._replay.examine(period) for period in sorted(changed)}
            if changed:
                self._replay.learn(changed)
                if not trust_labels:
                    self._check_labels(samples, reading)
                self._publish()
        return count

    def remove(self, period: Any) -> int:
        """Forget a period, and learn again without it. Gives the number of rows that it had."""
        store = self._store
        (period,) = check_periods(period, 1)
        with self._writing():
            number = store.number(period)
            is_expired = store.is_expired(number)
            if is_expired is None:
                warn(f"there is no period {period} to remove")
                return 0
            if is_expired:
                raise InputError(
                    f"period {period} has expired, so it cannot be removed: what the tracker learnt from it is final"
                )
            count = store.rows_in(number)
            store.remove_rows(number)
            store.remove(number, "checkpoints", "periods")
            self._replay.learn({number})
            self._publish()
        return count

    def labels_of(self, ids: list[str]) -> dict[str, int]:
        """For each of these ids that is known: its label, or -1."""
        labels: dict[str, int] = {}
        with self._store.reading():
            for batch, rows, positions in self._store.find(ids):
                labels.update(zip([ids[row] for row in rows], self._store.batch(batch).labels[positions], strict=True))
        return labels

    def to_label(self, count: int) -> Ids:
        with self._writing():
            return choose_rows(self._store, count)

    def history(self) -> list[dict[str, Any]]:
        store = self._store
        records = []
        with store.reading():
            sampled = set(store.periods_in("samples"))
            waiting = store.waiting()
            for period, summary, drift in store.findings():
                if summary is None:
                    summary = self._replay.summary(period)
                if period in sampled:
                    drift = closing.drift_of(store, self.frozen, period)
                records.append(StoredPeriod(store.period(period), summary, drift, waiting.get(period)))
        return period_records(records, self.frozen.schema)

    def last_begun(self) -> Any:
        """The period that was recorded last. After a mistyped one, it is not the latest in time."""
        with self._store.reading():
            beginnings = self._store.beginnings()
            return self._store.period(max(beginnings, key=beginnings.__getitem__)) if beginnings else None


def _no_tracker(folder: Path | None) -> InputError:
    return InputError(f"there is no tracker in {folder}; start one with Tracker(path=), or adats track --start")


def _check_expiry(expire_after: int | None) -> int | None:
    return None if expire_after is None else check_whole_number(expire_after, "expire_after", 1, MAX_COUNT)


def start(
    calibrator: Calibrator, coverage: float, recall: float, expire_after: int | None, folder: Path | None
) -> Ledger:
    """Start a tracker. Starting again with the same calibrator and targets opens the one that is there."""
    for name, target in {"coverage": coverage, "recall": recall}.items():
        if not isinstance(target, numbers.Real) or not 0 < target < 1:
            raise InputError(f"{name} is {target!r}, but must be a fraction such as 0.9")
    expire_after = _check_expiry(expire_after)
    wanted = TrackerSettings(internal.to_bytes(Frozen(calibrator).calibrator), float(coverage), float(recall))
    if folder is not None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, but a tracker needs a folder")
        folder.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(folder, wanted)
    # An earlier release wrote the same calibrator as other bytes.
    held = ledger.settings._replace(calibrator=internal.to_bytes(ledger.frozen.calibrator))
    if held != wanted:
        what = "another calibrator"
        if held.calibrator == wanted.calibrator:
            what = f"a coverage of {held.coverage} and a recall of {held.recall}"
        raise InputError(f"{folder} already holds a tracker with {what}; open that one, or start in a new folder")
    ledger.resume(expire_after)
    return ledger


def reopen(folder: Path, expire_after: int | None) -> Ledger:
    expire_after = _check_expiry(expire_after)
    if not (folder / STORE_FILE).is_file():
        raise _no_tracker(folder)
    ledger = Ledger(folder)
    ledger.resume(expire_after)
    return ledger
