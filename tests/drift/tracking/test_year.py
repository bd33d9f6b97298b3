"""A year of nightly jobs with default settings, and with every trouble at once."""

import datetime
import time

import numpy as np
import pytest

import adats_jax
from tests.drift.tracking.streams import CLASSES, frozen, period

ROWS, NIGHTS, DRIFT_BEGINS, SWITCH = 200, 365, 150, 300
FIRST_DAY = datetime.date(2025, 1, 1)


def traffic(rng, night):
    """Users send four like rows each. From a night in spring, class 0 gains and the logits lose some of their worth."""
    moved = np.clip((night - DRIFT_BEGINS) / 60, 0, 1)
    of_users = period(rng, ROWS // 4, bias=2 * moved, sharpness=1 - 0.4 * moved)
    _, features, labels = (np.repeat(array, 4, axis=0) for array in of_users)
    features = features + np.float32(rng.normal(0, 0.015, features.shape))
    logits = 1.5 * features[:, :CLASSES]
    users = np.repeat(rng.integers(10**9, size=ROWS // 4), 4)
    return (retrained(logits) if night >= SWITCH else logits), features, labels, users


def retrained(logits):
    """In autumn a new classifier has learnt the drift, and is overconfident."""
    return 2 * (0.6 * logits + np.float32([2, 0, 0]))


def refit():
    logits, features, labels = period(np.random.default_rng(1), 3000, bias=2, sharpness=0.6)
    return adats_jax.fit(retrained(logits), labels, features)


def live_a_year(folder, monkeypatch):
    """Gives, for each night, what was served and what was true."""
    rng, start, due, nights = np.random.default_rng(0), time.time(), {}, []
    fit = frozen()
    adats_jax.Tracker(fit, path=folder)
    for night in range(NIGHTS):
        monkeypatch.setattr(time, "time", lambda night=night: start + 86_400 * night)
        day, (logits, features, labels, users) = FIRST_DAY + datetime.timedelta(night), traffic(rng, night)
        ids, rows = rng.integers(2**64, size=ROWS, dtype=np.uint64), np.arange(ROWS)
        if night == SWITCH:
            fit = refit()
            adats_jax.Tracker.open(folder).switch(fit)
        calibrator = adats_jax.load(folder / "current.adats")
        nights.append(
            {
                "nll": -np.log(calibrator.predict_proba(logits, features)[rows, labels]).mean(),
                "frozen_nll": -np.log(fit.predict_proba(logits, features)[rows, labels]).mean(),
                "coverage": calibrator.predict_set(logits, features)[rows, labels].mean(),
                "recall": calibrator.flag(logits, features, positive=0)[labels == 0].mean(),
                "accuracy": np.mean(logits.argmax(axis=1) == labels),
            }
        )
        # A fifth of the users get labels: for class 0 after ten nights, and for the others after one.
        for row in np.flatnonzero(np.repeat(rng.random(ROWS // 4) < 0.2, 4)):
            due.setdefault(night + (10 if labels[row] == 0 else 1), {})[int(ids[row])] = labels[row]

        tracker = adats_jax.Tracker.open(folder)
        regions = np.where(users % 2, "North" if night % 2 else "north ", "South")
        observed = {"logits": logits, "features": features, "ids": ids, "by": regions, "groups": users}
        if night == 40:
            with pytest.raises(adats_jax.InputError, match="row 7 is dated 2062"):
                tracker.observe(**observed, period=np.where(rows == 7, "2062-02-10", str(day)))
        if night == 80:  # The day and the month are swapped, which is noticed in time.
            tracker.observe(**observed, period="2025-12-03")
            tracker.remove("2025-12-03")
        for _ in range(2 if night % 50 == 0 else 1):  # Now and then the job runs twice.
            tracker.observe(**observed, period=day)
        if 250 <= night < 257:  # The feed of labels is down for a week.
            due[night + 1] = due.pop(night, {}) | due.get(night + 1, {})
        if arrived := due.get(night):
            tracker.label(list(arrived), list(arrived.values()))
    return {name: np.array([one[name] for one in nights]) for name in nights[0]}


@pytest.mark.draws
def test_a_year_of_nightly_jobs_needs_nobody(tmp_path, monkeypatch, adats):
    served = live_a_year(tmp_path / "tracked", monkeypatch)
    calm, drifted, switched = slice(DRIFT_BEGINS), slice(DRIFT_BEGINS + 60, SWITCH), slice(SWITCH, None)
    for quiet in (calm, switched):
        assert served["nll"][quiet].mean() < 1.01 * served["frozen_nll"][quiet].mean()
    assert served["nll"][drifted].mean() < 0.7 * served["frozen_nll"][drifted].mean()
    assert served["coverage"].mean() == pytest.approx(0.9, abs=0.015)
    assert served["recall"].mean() == pytest.approx(0.9, abs=0.02)

    history = adats_jax.Tracker.open(tmp_path / "tracked").history()
    assert [one["rows"] for one in history] == [ROWS] * NIGHTS
    assert {name for one in history for name in one["segments"]} == {"north ", "South"}
    for figure in ("accuracy", "coverage"):
        ends = [(one[f"{figure}_interval"], truth) for one, truth in zip(history, served[figure], strict=True)]
        assert np.mean([interval[0] <= truth <= interval[1] for interval, truth in ends if interval]) >= 0.9
    assert [one["model"] for one in history] == [0] * SWITCH + [1] * (NIGHTS - SWITCH)
    assert history[SWITCH - 1]["represented"] == 1  # Its last labels came ten nights after the switch.
    assert np.mean([one["drift"] not in (None, "none") for one in history[calm] + history[switched]]) <= 0.02
    assert not any(one["waiting"] for one in history[:-12])
    assert "class 0" in history[-3]["waiting"]
    assert np.mean([one["drift"] == "labels" for one in history[drifted] if one["represented"]]) > 0.7
    status, output, _ = adats("track", tmp_path / "tracked", "--report", tmp_path / "year.html", "--fail-on-drift")
    assert status == 0
    assert "held back" in output
    assert "model 1, which has served since period 2025-10-28" in (tmp_path / "year.html").read_text()
