import contextlib
import datetime
import sqlite3
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import adats_jax
from adats_jax import CalibrationWarning, InputError, Tracker
from tests.classifiers import fit, multilabel
from tests.drift.tracking.streams import frozen, period

LOGITS, FEATURES, LABELS = period(np.random.default_rng(3), 600, bias=2)
IDS = np.arange(600)


def observed(path=None, **options):
    tracker = Tracker(frozen(), path=path, **options)
    tracker.observe(LOGITS, FEATURES, ids=IDS, period=IDS // 200)
    return tracker


def state(tracker):
    return tracker.history(), tracker.calibrator.predict_proba(LOGITS, FEATURES).tolist()


def test_labels_may_come_in_any_order_twice_or_corrected():
    tidy, messy = observed(), observed()
    tidy.label(IDS, LABELS)
    messy.label(IDS[400:], LABELS[400:])
    messy.label(IDS[:300], (LABELS[:300] + 1) % 3, trust_labels=True)
    assert state(messy) != state(tidy)
    messy.label([*map(str, IDS[::-1]), "0.0", "1"], [*LABELS[::-1], LABELS[0], -100])
    messy.label({2, 3}, [None, np.nan], propensity=0)
    messy.label(IDS[100:] * 1.0, LABELS[100:])
    messy.observe(LOGITS + 1e-4, FEATURES, ids=IDS, period=IDS // 200)
    assert state(messy) == state(tidy)
    record = tidy.history()[1]
    accuracy = np.mean((LOGITS.argmax(axis=1) == LABELS)[200:400])
    assert (record["labelled"], record["accuracy"], record["accuracy_interval"]) == (200, accuracy, (accuracy,) * 2)
    scores = adats_jax.evaluate(frozen().predict_proba(LOGITS, FEATURES)[200:400], LABELS[200:400])
    assert [record["nll_before"], record["ece_before"]] == pytest.approx([scores["nll"], scores["ece"]], abs=2e-3)
    np.testing.assert_allclose(record["class_shares"], np.bincount(LABELS[200:400]) / 200, atol=1e-3)


@pytest.mark.filterwarnings("ignore:in some rows the features")
def test_rows_may_come_one_at_a_time():
    tracker = Tracker(frozen())
    for row in range(60):
        tracker.observe(LOGITS[row] + np.float32([0, 9, 0]), FEATURES[row], ids=f"row {row}", period=0)
    tracker.label("row 59", LABELS[59])
    (record,) = tracker.history()
    assert (record["rows"], record["labelled"], record["drift"]) == (60, 1, "scores")
    assert set(tracker.to_label(100)) == {f"row {row}" for row in range(59)}


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("'5' already belongs", lambda one: one.observe(LOGITS[:2], FEATURES[:2], ids=[900, 5], period=3)),
        ("'900' already belongs", lambda one: one.observe(LOGITS[:2], FEATURES[:2], ids=[900, 900], period=3)),
        ("1 ids for 2 rows", lambda one: one.observe(LOGITS[:2], FEATURES[:2], ids=[900], period=3)),
        ("no id in row 1", lambda one: one.observe(LOGITS[:2], FEATURES[:2], ids=["a", None], period=3)),
        ("lost digits", lambda one: one.label([2.0**60], [0])),
        ("are whole numbers", lambda one: one.observe(LOGITS[:1], FEATURES[:1], ids=[900], period="2026-03-01")),
        ("neither a whole number", lambda one: one.observe(LOGITS[:1], FEATURES[:1], ids=[900], period="03/01/2026")),
        ("If these are times", lambda one: one.observe(LOGITS, FEATURES, ids=IDS + 900, period=IDS + 10**12)),
        ("needs features", lambda one: one.observe(LOGITS[:1], ids=[900], period=3)),
        ("ids are unknown: 900", lambda one: one.label([900], [0])),
        ("3 classes", lambda one: one.label([0], [3])),
        ("a propensity is a chance", lambda one: one.label([0], [0], 10)),
    ],
)
def test_bad_input_is_named_and_changes_nothing(message, call):
    tracker = observed()
    before = state(tracker)
    with pytest.raises(InputError, match=message):
        call(tracker)
    assert state(tracker) == before


def test_dates_come_in_many_forms():
    tracker = Tracker(frozen())
    forms = "2026-03-01", datetime.date(2026, 3, 1), np.datetime64("2026-03-01T23:59", "ns"), pd.Timestamp("2026-02-27")
    for row, form in enumerate([*forms, pd.Series(pd.to_datetime(["2026-02-27 22:00-05:00"]))]):
        tracker.observe(LOGITS[[row]], FEATURES[[row]], ids=[row], period=form)
    assert [(str(one["period"]), one["rows"]) for one in tracker.history()] == [("2026-02-27", 2), ("2026-03-01", 3)]


def test_old_rows_expire_and_what_they_taught_stays(tmp_path):
    trackers, sizes = (Tracker(frozen(), path=tmp_path, expire_after=2), Tracker(frozen())), []
    for step in range(8):
        for tracker in trackers:
            tracker.observe(LOGITS, FEATURES, ids=600 * step + IDS, period=step)
            tracker.label(600 * step + IDS[:20], LABELS[:20])
        sizes.append((tmp_path / "tracker.sqlite").stat().st_size)
    assert state(trackers[0]) == state(trackers[1])
    assert sizes[-1] < 1.1 * sizes[3]
    with pytest.warns(CalibrationWarning, match="1 of 2 ids are unknown: 30.*expire after 2 periods"):
        trackers[0].label([30, 4230], [0, 0])
    with pytest.warns(CalibrationWarning, match="have expired"):
        trackers[0].observe(LOGITS, FEATURES, ids=IDS, period=0)
    assert [(one["rows"], one["labelled"]) for one in trackers[0].history()] == [(600, 20)] * 7 + [(600, 21)]


def test_a_folder_is_shared_and_always_holds_the_calibrator_to_serve(tmp_path):
    first = observed(tmp_path)
    before, second = state(first), Tracker.open(tmp_path)
    second.label(IDS, LABELS)
    assert before != state(first) == state(second) == state(Tracker(frozen(), path=tmp_path))
    assert adats_jax.load(tmp_path / "current.adats").predict_proba(LOGITS, FEATURES).tolist() == state(first)[1]
    with pytest.raises(InputError, match="already holds a tracker with another calibrator"):
        Tracker(frozen("temperature"), path=tmp_path)


def test_what_cannot_be_tracked_or_opened_says_why(tmp_path):
    with pytest.raises(InputError, match="multi-label"):
        Tracker(fit(*multilabel()[:2], method="temperature", multilabel=True))
    with pytest.raises(InputError, match="there is no tracker"):
        Tracker.open(tmp_path)
    observed(tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "tracker.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="newer than this release"):
        Tracker.open(tmp_path)
    (tmp_path / "tracker.sqlite").write_bytes(b"some text" * 99)
    with pytest.raises(InputError, match="damaged"):
        Tracker.open(tmp_path)


@pytest.mark.processes
def test_a_job_that_is_killed_or_run_twice_at_once_counts_everything_once(tmp_path):
    frozen().save(tmp_path / "model.adats")
    np.savez(tmp_path / "rows.npz", logits=LOGITS, features=FEATURES, id=IDS, day=IDS // 200, label=LABELS)
    job = [
        "track",
        "tracked",
        "--start",
        "model.adats",
        "--rows",
        "rows.npz",
        "--period",
        "day",
        "--outcomes",
        "rows.npz",
    ]
    for call in (1, 2, 2):  # Just before the commit of each step. The last run finds the tracker started.
        dying = f"""
import itertools, os, sys
from adats_jax.cli import main
from adats_jax import Calibrator
calls, save = itertools.count(1), Calibrator.save
Calibrator.save = lambda *arguments: (save(*arguments), next(calls) == {call} and os.kill(os.getpid(), 9))
main(sys.argv[1:])"""
        assert subprocess.run([sys.executable, "-c", dying, *job], cwd=tmp_path).returncode == -9
    assert [one["labelled"] for one in Tracker.open(tmp_path / "tracked").history()] == [0] * 3
    command = [sys.executable, "-m", "adats_jax.cli", *job]
    jobs = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted("600 new or corrected" in one.communicate()[0] for one in jobs) == [False, True]
    assert [one.returncode for one in jobs] == [0, 0]
    tracker, clean = Tracker.open(tmp_path / "tracked"), observed()
    clean.label(IDS, LABELS)
    assert [(one["rows"], one["labelled"]) for one in tracker.history()] == [(200, 200)] * 3
    served = adats_jax.load(tmp_path / "tracked/current.adats").predict_proba(LOGITS, FEATURES)
    np.testing.assert_allclose(served, state(clean)[1], atol=1e-3)
