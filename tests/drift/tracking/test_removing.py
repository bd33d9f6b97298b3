"""A period that is removed leaves no trace, in what the tracker does or on disk."""

import collections
import sqlite3

import numpy as np
import pytest

from adats_jax import Tracker
from tests.drift.tracking.streams import frozen, period

ROWS = 300
PROBE = period(np.random.default_rng(99), 2000)[:2]


def live(days, bad_day=None, late_from=ROWS, **options):
    """Labels come a period late, or from row `late_from` on three. The bad day's are all shifted to another class."""
    tracker, due = Tracker(frozen(), **options), collections.defaultdict(list)
    for step in range(9):
        for ids, labels in due[step]:
            tracker.label(ids, labels, trust_labels=True)
        if step in days:
            logits, features, labels = period(np.random.default_rng(step), ROWS, bias=1)
            ids = ROWS * step + np.arange(ROWS)
            tracker.observe(logits, features, ids=ids, period=days[step])
            labels = (labels + 1) % 3 if step == bad_day else labels
            due[step + 1].append((ids[:late_from], labels[:late_from]))
            due[step + 3].append((ids[late_from:], labels[late_from:]))
    return tracker


@pytest.mark.parametrize(
    ("number", "options"),
    [(2, {}), (50, {}), (2, {"late_from": 30}), (2, {"settles_after": 2})],
    ids=["in its place", "with a mistaken later date", "labels in instalments", "labels that take time to settle"],
)
@pytest.mark.slow
def test_a_period_with_wrong_labels_is_as_if_it_had_never_come(number, options):
    days = {step: step for step in (0, 1, 3, 4, 5, 6)}
    never, removed = live(days, **options), live(days | {2: number}, bad_day=2, **options)
    expected = never.calibrator
    assert np.abs(removed.calibrator.predict_proba(*PROBE) - expected.predict_proba(*PROBE)).max() > 0.03
    removed.remove(number)
    np.testing.assert_allclose(removed.calibrator.predict_proba(*PROBE), expected.predict_proba(*PROBE), atol=1e-4)
    assert np.mean(removed.calibrator.predict_set(*PROBE) != expected.predict_set(*PROBE)) < 0.002
    for own, other in zip(removed.history(), never.history(), strict=True):
        for field in ("period", "accuracy", "nll_after", "coverage", "set_size"):
            assert own[field] == pytest.approx(other[field], abs=0.005)


def test_rows_that_were_asked_for_keep_their_chances():
    tracker = live({0: 0, 1: 1}, bad_day=0)
    logits, features, labels = period(np.random.default_rng(7), 1000)
    tracker.observe(logits, features, ids=10_000 + np.arange(1000), period=2)
    asked = tracker.to_label(100)
    tracker.remove(0)
    np.testing.assert_array_equal(tracker.to_label(100), asked)


@pytest.fixture
def plain_sqlite(monkeypatch):
    """As a build of SQLite that leaves deleted rows in place by default."""
    connect = sqlite3.connect

    def without_secure_delete(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA secure_delete = OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", without_secure_delete)


@pytest.mark.parametrize("how", ["removed", "expired"])
@pytest.mark.slow
def test_no_deleted_id_can_be_read_in_the_folder(how, tmp_path, plain_sqlite):
    tracker = Tracker(frozen(), path=tmp_path, expire_after=3 if how == "expired" else None)
    rng = np.random.default_rng(0)
    for step in range(6):
        logits, features, labels = period(rng, 2000)
        ids = [f"{key}-of-day-{step}" for key in rng.integers(10**12, size=2000)]  # Days share the pages of the index.
        tracker.observe(logits, features, ids=ids, period=step)
        tracker.label(ids[:50], labels[:50])
    if how == "removed":
        tracker.remove(1)
    content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert content.count(b"-of-day-1") == 0
    assert content.count(b"-of-day-5") >= 2000
