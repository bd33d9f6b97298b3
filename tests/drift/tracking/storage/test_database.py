"""A busy store, a full disk and a killed job."""

import contextlib
import errno
import shutil
import sqlite3
import threading

import numpy as np
import pytest

import adats_jax
from adats_jax import Tracker
from adats_jax.errors import RunError
from tests.drift.tracking.streams import frozen, period

LOGITS, FEATURES, LABELS = period(np.random.default_rng(3), 600, bias=2)


@pytest.fixture
def tracker(tmp_path):
    tracker = Tracker(frozen(), path=tmp_path)
    tracker.observe(LOGITS, FEATURES, ids=range(600), period=0)
    return tracker


def served(folder):
    """By the file, which must be what the store says."""
    of_store = Tracker.open(folder).calibrator.predict_proba(LOGITS, FEATURES)
    np.testing.assert_array_equal(adats_jax.load(folder / "current.adats").predict_proba(LOGITS, FEATURES), of_store)
    return of_store.tolist()


def test_readers_do_not_wait_and_a_writer_says_that_it_does(tracker, tmp_path, caplog, monkeypatch):
    is_waiting, before = threading.Event(), served(tmp_path)
    monkeypatch.setattr("adats_jax.drift.tracking.storage.database._logger.warning", lambda *_: is_waiting.set())
    writer = threading.Thread(target=tracker.label, args=(range(600), LABELS))
    with contextlib.closing(sqlite3.connect(tmp_path / "tracker.sqlite")) as other:
        other.execute("BEGIN EXCLUSIVE")
        writer.start()
        assert is_waiting.wait(60)
        assert tracker.calibrator.predict_proba(LOGITS, FEATURES).tolist() == served(tmp_path) == before
        assert Tracker(frozen(), path=tmp_path).history()[0]["labelled"] == 0
    writer.join()
    assert served(tmp_path) != before


def test_a_full_disk_changes_neither_the_store_nor_the_file(tracker, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = served(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", full)
        tracker.label(range(600), LABELS)
    assert served(tmp_path) == before
    assert tracker.history()[0]["labelled"] == 0
    tracker.label(range(600), LABELS)
    assert served(tmp_path) != before


def test_a_commit_that_fails_leaves_the_file(tracker, tmp_path):
    def refuse_commits(action, argument, *_):
        return (
            sqlite3.SQLITE_DENY if (action, argument) == (sqlite3.SQLITE_TRANSACTION, "COMMIT") else sqlite3.SQLITE_OK
        )

    before = served(tmp_path)
    tracker._ledger._store.connection.set_authorizer(refuse_commits)
    with pytest.raises(adats_jax.InputError, match="not authorized"):
        tracker.label(range(600), LABELS)
    assert served(tmp_path) == before
    Tracker.open(tmp_path).observe(LOGITS, FEATURES, ids=range(600, 1200), period=1)
    assert served(tmp_path) == before
    assert not list(tmp_path.glob(".staged*"))


def test_a_job_that_dies_after_its_commit_is_made_good_by_the_next_reader(tracker, tmp_path, monkeypatch):
    before = served(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("adats_jax.drift.tracking.publishing.promote", lambda *_: None)
        tracker.label(range(600), LABELS)
    assert served(tmp_path) != before


def test_an_old_sqlite_is_named(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(RunError, match=r"needs SQLite 3\.25"):
        Tracker(frozen())


def test_a_backup_that_replaces_the_store_of_a_killed_job_is_whole(tracker, tmp_path, tmp_path_factory):
    before = served(tmp_path), tracker.history()
    backup = tmp_path_factory.mktemp("backups") / "tracker.sqlite"
    with (
        contextlib.closing(sqlite3.connect(tmp_path / "tracker.sqlite")) as store,
        contextlib.closing(sqlite3.connect(backup)) as copy,
    ):
        store.backup(copy)
    tracker.label(range(600), LABELS)
    # While the tracker is open, its files are as a killed job leaves them.
    killed = shutil.copytree(tmp_path, tmp_path_factory.mktemp("killed") / "tracker")
    shutil.copy(backup, killed)
    (killed / "current.adats").unlink()
    assert (served(killed), Tracker.open(killed).history()) == before


def test_the_log_is_emptied_before_the_next_writer_may_begin(tracker, tmp_path):
    was_locked = []

    def try_to_write(query):
        if "wal_checkpoint" in query:
            with contextlib.closing(sqlite3.connect(tmp_path / ".writer.lock", timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                    was_locked.append(False)
                except sqlite3.OperationalError:
                    was_locked.append(True)

    tracker._ledger._store.connection.set_trace_callback(try_to_write)
    tracker.label(range(600), LABELS)
    assert was_locked == [True]
    assert (tmp_path / "tracker.sqlite-wal").stat().st_size == 0
