"""Nothing that is recorded gets lost, merged or rounded, and a mistake can be taken back."""

import datetime
import time

import numpy as np
import pytest

from adats_jax import CalibrationWarning, InputError, Tracker
from tests.drift.tracking.streams import frozen, period

LOGITS, FEATURES, LABELS = period(np.random.default_rng(3), 600, bias=2)
IDS = np.arange(600)
TODAY = datetime.date.today()


def observe(tracker, step, rows=60, **options):
    tracker.observe(LOGITS[:rows], FEATURES[:rows], ids=1000 * step + IDS[:rows], **{"period": step} | options)


@pytest.mark.parametrize("days", [36 * 365, -3650])
def test_mistyped_dates_are_refused_by_their_row(days):
    tracker, dates = Tracker(frozen()), np.full(600, TODAY)
    dates[417] += datetime.timedelta(days)
    dates[500] = dates[417] + datetime.timedelta(1)
    with pytest.raises(InputError, match=f"row 417 is dated {dates[417]}"):
        observe(tracker, 0, 600, period=dates)
    assert tracker.history() == []


def test_a_whole_day_far_in_the_future_is_refused_and_the_end_of_a_quarter_is_not():
    tracker = Tracker(frozen())
    observe(tracker, 0, period=TODAY + datetime.timedelta(91))
    with pytest.raises(InputError, match="far in the future"):
        observe(tracker, 1, period=TODAY + datetime.timedelta(365))


def test_a_period_that_is_removed_leaves_no_trace():
    clean, mistaken = Tracker(frozen()), Tracker(frozen())
    for tracker in (clean, mistaken):
        observe(tracker, 0, 600)
        tracker.label(IDS[:300], LABELS[:300])
    observe(mistaken, 1, 600, period=500, by=IDS % 2)
    mistaken.label(1000 + IDS, (LABELS + 1) % 3, trust_labels=True)
    mistaken.remove(500)
    for tracker in (clean, mistaken):
        observe(tracker, 1, 600)
        tracker.label(1000 + IDS[:300], LABELS[:300])
    assert mistaken.history() == clean.history()
    for call in ("predict_proba", "predict_set", "flag"):
        options = {"positive": 0} if call == "flag" else {}
        answers = (getattr(one.calibrator, call)(LOGITS, FEATURES, **options) for one in (clean, mistaken))
        np.testing.assert_array_equal(*answers)
    with pytest.warns(CalibrationWarning, match="no period 500"):
        mistaken.remove(500)


def test_a_tracker_with_no_period_left_is_as_new():
    tracker = Tracker(frozen())
    observe(tracker, 0)
    tracker.label(IDS[:60], LABELS[:60])
    tracker.remove(0)
    np.testing.assert_allclose(*(one.predict_proba(LOGITS, FEATURES) for one in (tracker.calibrator, frozen())), 1e-5)
    observe(tracker, 0, period=TODAY)
    assert [one["period"] for one in tracker.history()] == [TODAY]


def test_an_id_that_comes_back_is_refused_unless_the_job_is_only_run_again():
    tracker = Tracker(frozen())
    observe(tracker, 0, period=TODAY - datetime.timedelta(1))
    observe(tracker, 0, period=None)
    with pytest.raises(InputError, match="'0' already belongs to a row of another period"):
        observe(tracker, 0, period=TODAY)
    assert [one["rows"] for one in tracker.history()] == [60]


def test_small_scores_are_not_all_alike():
    tracker = Tracker(frozen("temperature"))
    tracker.observe(probabilities=[[0.996, 0.002, 0.002]], ids=[1], period=0)
    with pytest.raises(InputError, match="with other scores"):
        tracker.observe(probabilities=[[0.988, 0.01, 0.002]], ids=[1], period=0)


def test_by_default_rows_last_for_half_a_year_however_many_periods_follow(monkeypatch):
    tracker, start = Tracker(frozen("temperature")), time.time()
    for step in range(52):
        monkeypatch.setattr(time, "time", lambda days=179 * (step > 1): start + 86_400 * days)
        observe(tracker, step, 2)
    tracker.label([0, 1000], [0, 0])
    monkeypatch.setattr(time, "time", lambda: start + 86_400 * 181)
    observe(tracker, 52, 2)
    with pytest.warns(CalibrationWarning, match="2 of 3 ids are unknown.*180 days"):
        tracker.label([1, 1001, 2001], [0, 0, 0])
    with pytest.raises(InputError, match="has expired"):
        tracker.remove(0)
    with pytest.raises(InputError, match="row 0 is of period -1, which is before"):
        observe(tracker, -1, 2)


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "ids",
    [
        RNG.integers(2**64, size=20, dtype=np.uint64),
        [1, 2**63 + 1, 2**63 + 2],
        [-1, 2**63 + 1, 2**100],
        [RNG.bytes(16) for _ in range(20)],
        [b"\xfe", b"\xff", b"a", b"a\0", b"a ", b"\\x61", "é".encode()],
        ["=1+1", "'=1+1", "12", "012"],
    ],
    ids=["uint64", "large and small", "huge", "digests", "like bytes", "like texts"],
)
def test_ids_stay_apart_and_come_back_exactly(ids):
    tracker = Tracker(frozen())
    tracker.observe(LOGITS[: len(ids)], FEATURES[: len(ids)], ids=ids, period=0)
    asked = tracker.to_label(100)
    assert sorted(asked.tolist()) == sorted(np.array(ids, object).tolist())
    tracker.label(asked, LABELS[: len(ids)])
    assert tracker.history()[0]["labelled"] == len(ids)


def test_a_segment_is_one_however_it_is_spelt():
    tracker = Tracker(frozen())
    for step, (when, name) in enumerate([(0, "North"), (0, "north "), (1, "NORTH")]):
        observe(tracker, step, period=when, by=[name, "South"] * 30)
    rows = [{name: own["rows"] for name, own in one["segments"].items()} for one in tracker.history()]
    assert rows == [{"North": 60, "South": 60}, {"North": 30, "South": 30}]


def test_the_limit_on_segments_is_for_each_period(monkeypatch):
    monkeypatch.setattr("adats_jax.inputs.per_row.MAX_SEGMENTS", 10)
    tracker = Tracker(frozen())
    for step in range(3):
        observe(tracker, step, by=10 * step + IDS[:60] % 10)
    with pytest.raises(InputError, match="past the limit of 10 segments"):
        observe(tracker, 3, period=2, by=IDS[:60] % 2)


def test_the_rows_of_a_sequence_are_a_group_of_their_own_in_every_call():
    def accuracy_interval(shape, groups):
        tracker = Tracker(frozen())
        for half in np.split(IDS, 2):
            copies = half // 10 * 10  # Each sequence is ten times one row.
            rows = LOGITS[copies].reshape(*shape, -1), FEATURES[copies].reshape(*shape, -1)
            tracker.observe(*rows, ids=half.reshape(shape), period=0, groups=copies if groups else None)
        tracker.label(IDS[::2], LABELS[IDS[::2] // 10 * 10])
        return tracker.history()[0]["accuracy_interval"]

    as_sequences = accuracy_interval((30, 10), groups=False)
    assert as_sequences == pytest.approx(accuracy_interval((300,), groups=True))
    assert np.ptp(as_sequences) > 1.5 * np.ptp(accuracy_interval((300,), groups=False))
