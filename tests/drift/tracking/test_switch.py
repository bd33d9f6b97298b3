"""A new model in the same folder."""

import functools
import json

import numpy as np
import pytest

import adats_jax
from adats_jax import InputError, Tracker
from adats_jax.errors import RunError
from adats_jax.inputs.ids import check_ids
from tests.drift.tracking.streams import frozen, period

ROWS = 300


def retrained(logits, features):
    """Sharper logits, and fewer features."""
    return 2 * logits, features[:, 1:]


@functools.cache
def successor():
    logits, features, labels = period(np.random.default_rng(5), 2000)
    new_logits, new_features = retrained(logits, features)
    return adats_jax.fit(new_logits, labels, new_features)


def serve(tracker, step, is_new=False, day=None, **drift):
    """Observe one period's rows. Gives their ids and labels."""
    logits, features, labels = period(np.random.default_rng(step), ROWS, **drift)
    ids = ROWS * step + np.arange(ROWS)
    rows = retrained(logits, features) if is_new else (logits, features)
    tracker.observe(*rows, ids=ids, period=step if day is None else day)
    return ids, labels


PROBE = retrained(*period(np.random.default_rng(99))[:2])


def answers(calibrator):
    sets = calibrator.predict_set(*PROBE, coverage=0.8)
    return np.c_[calibrator.predict_proba(*PROBE), sets, calibrator.flag(*PROBE, recall=0.7, positive=1)]


def test_the_history_goes_on_and_the_old_models_labels_teach_the_new_one_nothing(tmp_path):
    tracker = Tracker(frozen(), 0.8, tmp_path, recall=0.7)
    tracker.label(*serve(tracker, 0, bias=3))
    late = serve(tracker, 1, bias=3)
    before = tracker.history()
    Tracker.open(tmp_path).switch(successor())
    assert tracker.history() == before
    tracker.label(*late)
    for calibrator in (tracker.calibrator, adats_jax.load(tmp_path / "current.adats")):
        np.testing.assert_allclose(answers(calibrator), answers(successor()), atol=1e-6)

    fresh = Tracker(successor(), 0.8, recall=0.7)
    for one in (tracker, fresh):
        one.label(*serve(one, 2, is_new=True, bias=-2))
    np.testing.assert_array_equal(answers(tracker.calibrator), answers(fresh.calibrator))
    history = tracker.history()
    assert [(one["model"], one["labelled"]) for one in history] == [(0, ROWS), (0, ROWS), (1, ROWS)]
    assert history[-1] == fresh.history()[0] | {"model": 1}


def test_late_labels_complete_the_old_models_history_as_if_it_had_stayed():
    switched, stayed = Tracker(frozen()), Tracker(frozen())
    late = serve(switched, 0, bias=3)
    serve(stayed, 0, bias=3)
    switched.switch(successor())
    for tracker in (switched, stayed):
        tracker.label(*late)
    assert switched.history() == stayed.history()


@pytest.mark.slow
def test_of_a_period_with_a_switch_in_its_course_only_the_new_rows_teach():
    tracker, fresh = Tracker(frozen(), 0.8, recall=0.7), Tracker(successor(), 0.8, recall=0.7)
    old = serve(tracker, 0, bias=3)
    tracker.switch(successor())
    for one in (tracker, fresh):
        one.label(*serve(one, 1, is_new=True, day=0))
    tracker.label(*old)
    np.testing.assert_array_equal(answers(tracker.calibrator), answers(fresh.calibrator))
    (record,) = tracker.history()
    assert (record["model"], record["rows"], record["labelled"]) == (1, 2 * ROWS, 2 * ROWS)


@pytest.mark.slow
def test_switching_again_changes_nothing_and_going_back_is_a_new_model(tmp_path):
    tracker = Tracker(frozen(), 0.8, tmp_path, recall=0.7)
    serve(tracker, 0)
    tracker.switch(successor())
    tracker.label(*serve(tracker, 1, is_new=True, bias=2))
    learnt = answers(tracker.calibrator)
    tracker.switch(successor())
    serve(tracker, 0, is_new=True)  # The same rows, scored by the new model.
    np.testing.assert_array_equal(answers(Tracker(successor(), 0.8, tmp_path, recall=0.7).calibrator), learnt)
    with pytest.raises(InputError, match="another calibrator.*--switch"):
        Tracker(frozen(), 0.8, tmp_path, recall=0.7)
    tracker.switch(frozen())
    serve(tracker, 2)
    assert [(one["model"], one["rows"]) for one in tracker.history()] == [(0, ROWS), (1, ROWS), (2, ROWS)]


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (3, {}, "has 3 classes"),
        (2, {"class_names": ["fraud", "ok"], "positive": "fraud"}, "in that order"),
        (2, {"class_names": ["ok", "fraud"], "positive": "ok"}, "positive class is fraud"),
    ],
)
def test_a_model_for_which_the_labels_would_mean_something_else_is_refused(classes, options, message):
    logits, _, labels = period(np.random.default_rng(0))

    def fitted(count, **named):
        return adats_jax.fit(logits[labels < count, :count], labels[labels < count], method="temperature", **named)

    tracker = Tracker(fitted(2, class_names=["ok", "fraud"], positive="fraud"))
    with pytest.raises(InputError, match=message):
        tracker.switch(fitted(classes, **options))
    tracker.observe(logits[:, :2], ids=range(ROWS), period=0)
    assert tracker.history()[0]["model"] == 0


def test_rows_that_were_read_before_another_job_switched_are_not_taken_for_the_new_models(tmp_path, monkeypatch):
    tracker = Tracker(frozen(), path=tmp_path)

    def switching_meanwhile(*arguments):
        Tracker.open(tmp_path).switch(frozen("adats"))
        return check_ids(*arguments)

    monkeypatch.setattr("adats_jax.drift.tracking.tracker.check_ids", switching_meanwhile)
    with pytest.raises(RunError, match="another job switched"):
        serve(tracker, 0)
    assert tracker.history() == []


@pytest.mark.slow
def test_a_period_of_either_model_can_be_removed():
    tracker, fresh = Tracker(frozen(), 0.8, recall=0.7), Tracker(successor(), 0.8, recall=0.7)
    tracker.label(*serve(tracker, 0, bias=3))
    old = serve(tracker, 1, day=2)
    tracker.switch(successor())
    tracker.label(*serve(tracker, 2, is_new=True, day=1, bias=-3))
    tracker.label(*old)
    for one in (tracker, fresh):
        one.label(*serve(one, 3, is_new=True, day=2, bias=1))
    for day in (1, 0):
        tracker.remove(day)
    np.testing.assert_allclose(answers(tracker.calibrator)[:, :3], answers(fresh.calibrator)[:, :3], atol=1e-4)


def test_a_switch_that_fails_changes_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    tracker = Tracker(frozen(), path=tmp_path)
    tracker.label(*serve(tracker, 0, bias=2))
    before = (tmp_path / "current.adats").read_bytes(), tracker.history()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", full)
        tracker.switch(successor())
    assert ((tmp_path / "current.adats").read_bytes(), tracker.history()) == before
    tracker.switch(frozen("temperature"))
    assert tracker.calibrator.method == "temperature"


@pytest.mark.slow
def test_the_command_goes_from_an_alarm_to_a_quiet_new_model(adats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frozen().save("old.adats")
    successor().save("new.adats")
    logits, features, _ = period(np.random.default_rng(1), 600)
    np.savez("0.npz", logits=logits + np.float32([2, 0, 0]), features=features, id=np.arange(600))
    np.savez("1.npz", logits=2 * logits, features=features[:, 1:], id=600 + np.arange(600))
    status, output, _ = adats("track", "t", "--start", "old.adats", "--rows", "0.npz", "--period", 0, "--fail-on-drift")
    assert status == 3
    assert "Fit a new calibrator" in output
    for _ in range(2):
        assert adats("track", "t", "--rows", "0.npz", "--period", 0, "--switch", "new.adats", "--fail-on-drift")[0] == 0
    assert adats("track", "t", "--rows", "1.npz", "--period", 1, "--report", "t.html", "--fail-on-drift")[0] == 0
    assert "model 1, which has served since period 1" in (tmp_path / "t.html").read_text()
    history = json.loads(adats("track", "t", "--json")[1])
    assert [(one["model"], one["drift"]) for one in history] == [(0, "scores"), (1, "none")]
