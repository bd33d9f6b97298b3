"""The tracker's work on rows that are already read. Each call is one transaction of the store."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.formats.adats import to_bytes
from adats_jax.drift.tracking import closing, observing, publishing
from adats_jax.drift.tracking.frozen import Frozen
from adats_jax.drift.tracking.history.records import StoredPeriod, period_records
from adats_jax.drift.tracking.labelling import Labels, LatestLabels, record_labels
from adats_jax.drift.tracking.learning.replay import Replay
from adats_jax.drift.tracking.models import Model, Models, check_successor
from adats_jax.drift.tracking.publishing import Current
from adats_jax.drift.tracking.removing import remove_period
from adats_jax.drift.tracking.reviewing import choose_rows
from adats_jax.drift.tracking.storage import migration
from adats_jax.drift.tracking.storage.store import VERSION, Store, Targets, Timing, check_timing
from adats_jax.errors import InputError, RunError, warn
from adats_jax.inputs.ids import Ids
from adats_jax.inputs.periods import check_periods

STORE_FILE = "tracker.sqlite"


class NewStore(NamedTuple):
    calibrator: bytes
    targets: Targets


def stored_bytes(calibrator: Calibrator) -> bytes:
    """A calibrator in today's format, without what any tracker added to it. Equal fits give equal bytes."""
    if not isinstance(calibrator, Calibrator):
        raise InputError(f"a tracker needs a Calibrator, from fit or load, not {type(calibrator).__name__}")
    return to_bytes(Frozen(calibrator).calibrator.state)


def no_tracker(folder: Path | None) -> InputError:
    return InputError(f"there is no tracker in {folder}; start one with Tracker(path=), or adats track --start")


class Ledger:
    """A tracker's store and learner, for `Tracker` and for `adats track`.

    Given what is `new`, it starts a store if there is none. Without a folder, the store is in memory.
    """

    def __init__(self, folder: Path | None, new: NewStore | None = None) -> None:
        self._folder = folder
        self._store = Store(None if folder is None else folder / STORE_FILE)
        self._held: Current | None = None  # The newest committed calibrator.
        self._staged: int | None = None  # The number of the last one whose file this object wrote.
        with self._store.reading():
            version = self._store.version()
            if version == VERSION:
                self._load()
                assert folder is not None
                publishing.promote(folder, self._store.newest_serving())  # A job may have died after its commit.
        if version is None and new is None:
            raise no_tracker(folder)
        if version != VERSION:
            with self._writing():
                self._create_or_migrate(new)
        # Serving has a connection of its own, so that it does not wait for another thread's write.
        self._reader = None if folder is None else Store(folder / STORE_FILE)

    def _load(self) -> None:
        self.targets = self._store.targets()
        self._models = Models(self.targets)
        self._replay = Replay(self._store, self._models)

    def _create_or_migrate(self, new: NewStore | None) -> None:
        store = self._store
        version = store.version()  # Another job may have got there first.
        if version is None and new is not None:
            store.create(*new)
            self._load()
            self._publish()
        elif version is not None and version < VERSION:
            store.rewrite_after_commit()  # Earlier releases left deleted rows in the file.
            migration.migrate(store, version)
            self._load()
            migration.add_binary_figures(store, self._replay)
            publishing.publish(store, self._replay, kept=store.serving(store.newest_serving()))
        else:
            self._load()

    def _publish(self) -> None:
        publishing.publish(self._store, self._replay)

    def _newest(self, store: Store) -> Current:
        """The store's newest serving, which another process may have written."""
        number = store.newest_serving()
        held = self._held
        if held is not None and held.serving == number:
            return held
        model = self._models.get(store)
        return Current(number, publishing.published(store, model, self.targets), model)

    def _lacks_current_file(self) -> bool:
        return self._folder is not None and not (self._folder / publishing.CURRENT_FILE).exists()

    def _current(self) -> Current:
        held = self._held
        if self._reader is not None:
            with self._reader.reading():
                held = self._newest(self._reader)
                self._held = held
        assert held is not None
        return held

    def calibrator(self) -> Calibrator:
        return self._current().calibrator

    def model(self) -> Model:
        """The newest."""
        return self._current().model

    @property
    def frozen(self) -> Frozen:
        return self.model().frozen

    def is_current(self, calibrator: Calibrator) -> bool:
        return stored_bytes(self.frozen.calibrator) == stored_bytes(calibrator)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """A transaction, after which the current file matches the store, even if an earlier job was killed."""
        folder = self._folder
        with self._store.writing():
            yield
            current = self._newest(self._store)
            if folder is not None and (current.serving != self._staged or self._lacks_current_file()):
                current.calibrator.save(publishing.staged_file(folder, current.serving))
        # These are set only after the commit, since a failed write's number is used again.
        self._held = current
        self._staged = current.serving
        if folder is not None:
            publishing.promote(folder, current.serving)

    def _timing_with(self, given: Timing) -> Timing:
        stored = self._store.timing()
        return check_timing(Timing(*(old if new is None else new for old, new in zip(stored, given, strict=True))))

    def resume(self, given: Timing) -> None:
        """Take any new timing, and write the current file if it is missing. Only these need the writers' lock."""
        with self._store.reading():
            is_set = self._timing_with(given) == self._store.timing()
        if not is_set or self._lacks_current_file():
            with self._writing():
                self._store.set_timing(self._timing_with(given))
                if changed := self._replay.settle():
                    self._replay.learn_again(changed)
                    self._publish()

    def observe(self, chunks: Iterable[observing.Observed], model: int) -> int:
        """Record rows that have been served, and were read as this `model`'s. Gives the number of new ones."""
        store = self._store
        with self._writing():
            if store.newest_model() != model:
                raise RunError("another job switched this tracker to a new model meanwhile, so no row was recorded")
            before = store.kept_periods()
            count = observing.record(store, self._newest(store), self.targets, chunks)
            if store.kept_periods() != before:  # More rows of a period leave the calibrator as it is.
                if store.timing().settles_after is not None:  # An earlier period's labels may now be final.
                    self._replay.learn_again(self._replay.settle())
                closing.close_periods(store, self._replay, before)
                self._publish()
        return count

    def switch(self, calibrator: Calibrator) -> int:
        """Start a new model, unless this is the current one. Gives its number."""
        store = self._store
        content = stored_bytes(calibrator)
        with self._writing():
            old = self._replay.model.frozen
            if content != stored_bytes(old.calibrator):
                check_successor(old.schema, calibrator.state.schema)
                closing.close_samples(store, self._replay, store.periods_in("samples"))
                store.forget_learning()
                store.add_model(content, first_serving=store.newest_serving() + 1)
                self._publish()
            return store.newest_model()

    def label(self, chunks: Iterable[Labels], trust_labels: bool) -> int:
        """Record labels and learn from them. Gives the number that are new or corrected."""
        given = LatestLabels.of(chunks)
        with self._writing():
            count = record_labels(self._store, self._replay, given, trust_labels)
            if count:
                self._publish()
        return count

    def remove(self, period: Any) -> int:
        """Forget a period, and learn again without it. Gives the number of rows that it had."""
        store = self._store
        (period,) = check_periods(period, 1)
        with self._writing():
            store.rewrite_after_commit()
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
            remove_period(store, self._replay, number)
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
            model = self._replay.model
            sampled = set(store.periods_in("samples"))
            waiting = store.waiting()
            for period, summary, drift in store.findings():
                if summary is None:
                    summary = self._replay.summary(period)
                if period in sampled:
                    drift = closing.drift_of(store, model, period)
                reason = waiting[period].reason if period in waiting else None
                records.append(StoredPeriod(store.period(period), store.model_of(period), summary, drift, reason))
            are_final = store.timing().settles_after is not None
        return period_records(records, model.frozen.schema, are_final)

    def timing(self) -> Timing:
        with self._store.reading():
            return self._store.timing()

    def last_begun(self) -> Any:
        """The period that was recorded last. After a mistyped one, it is not the latest in time."""
        with self._store.reading():
            beginnings = self._store.beginnings()
            return self._store.period(max(beginnings, key=beginnings.__getitem__)) if beginnings else None
