"""Labels that may be no fair sample are held back, and fair ones are not."""

import numpy as np
import pytest

import adats_jax
from tests.tracking.streams import frozen, frozen_on_rare_positives, period, rare_positives, serve


def held(tracker):
    return [one["period"] for one in tracker.history() if one["waiting"]]


def class_zero_later(rng, labels):
    return 1 + 3 * (labels == 0)


def test_a_class_that_is_labelled_later_does_no_harm():
    run = serve(lambda step: {}, 12, delay=class_zero_later)
    *settled, _, _, newest, _ = run.tracker.history()
    assert run.nll_ratio < 1.01 and held(run.tracker) == [8, 9, 10]
    assert "class 0" in newest["waiting"] and newest["labelled"] and newest["nll_after"] is None
    assert all(one["drift"] == "none" and one["represented"] == 1 for one in settled)


def test_labels_of_one_class_are_held_back_before_any_late_one_has_come():
    tracker, (logits, features, labels) = adats_jax.Tracker(frozen()), period(np.random.default_rng(1), 1000)
    before = tracker.calibrator.predict_proba(logits, features)
    tracker.observe(logits, features, ids=range(1000), period=0)
    tracker.label(np.flatnonzero(labels == 1), labels[labels == 1])
    assert held(tracker) == [0]
    np.testing.assert_array_equal(tracker.calibrator.predict_proba(logits, features), before)
    tracker.label(range(1000), labels)
    assert held(tracker) == [] and tracker.history()[0]["represented"] == 1


def test_a_class_with_no_label_at_all_is_waited_for_though_the_labels_are_few():
    waits = []
    for seed in range(20):
        tracker, (logits, features, labels) = adats_jax.Tracker(frozen()), period(np.random.default_rng(seed), 300)
        tracker.observe(logits, features, ids=range(300), period=0)
        early = np.flatnonzero(labels > 0)[:25]
        tracker.label(early, labels[early])
        waits.append(held(tracker) == [0])
    assert sum(waits) >= 19


def test_rows_that_were_asked_for_count_while_their_period_waits():
    tracker, (logits, features, labels) = adats_jax.Tracker(frozen()), period(np.random.default_rng(1), 2000, tilt=3)
    tracker.observe(logits, features, ids=range(2000), period=0)
    tracker.label(np.flatnonzero(labels == 1), labels[labels == 1])
    asked = tracker.to_label(200)[:150]  # The reviewer stops early.
    tracker.label(asked, labels[asked])
    (record,) = tracker.history()
    assert record["waiting"] and record["accuracy"] == pytest.approx(np.mean(logits.argmax(axis=1) == labels), abs=0.06)
    assert tracker.calibrator.predict_proba(logits, features)[:, 1].mean() == pytest.approx(
        np.mean(labels == 1), abs=0.05
    )


def test_labels_that_are_corrected_later_count_as_late():
    """Every payment is called good at first, and a chargeback corrects that."""
    rng, tracker, truth = np.random.default_rng(1), adats_jax.Tracker(frozen()), []
    for step in range(7):
        logits, features, labels = period(rng)
        truth.append(labels)
        tracker.observe(logits, features, ids=1000 * step + np.arange(300), period=step)
        tracker.label(1000 * step + np.arange(300), np.maximum(labels, 1))
        if step >= 2:
            tracker.label(1000 * (step - 2) + np.arange(300), truth[step - 2])
    low, high = tracker.history()[-1]["accuracy_interval"]
    assert held(tracker) == [5, 6] and low < np.mean(logits.argmax(axis=1) == labels) < high


def test_rows_that_are_all_called_good_for_now_teach_nothing():
    tracker, rng = adats_jax.Tracker(frozen_on_rare_positives()), np.random.default_rng(1)
    for step in range(4):
        logits, features, _ = rare_positives(rng, 500)
        tracker.observe(logits, features, ids=500 * step + np.arange(500), period=step)
        tracker.label(500 * step + np.arange(500), np.zeros(500, int))
    assert held(tracker) == [0, 1, 2, 3] and {one["drift"] for one in tracker.history()} == {"none"}
    assert "no labels yet" in tracker.calibrator.summary.adaptation


@pytest.mark.draws
def test_few_fair_labels_of_a_rare_class_are_seldom_held_back():
    nights = []
    for seed in range(8):
        tracker, rng = adats_jax.Tracker(frozen_on_rare_positives()), np.random.default_rng(seed)
        for step in range(15):
            logits, features, labels = rare_positives(rng, 500)
            tracker.observe(logits, features, ids=500 * step + np.arange(500), period=step)
            tracker.label(500 * step + np.arange(50), labels[:50])
            nights.append(bool(held(tracker)))
    assert np.mean(nights) < 0.05


@pytest.mark.draws
@pytest.mark.parametrize("share", [0.02, 0.1, 1.0])
def test_no_harm_whichever_way_one_class_is_late(share):
    def trickling(rng, labels):
        return rng.geometric(np.where(labels == 0, 0.2, 0.8))

    for delay in (class_zero_later, trickling):
        ratios = [serve(lambda step: {}, 30, share, delay, seed).nll_ratio for seed in range(3)]
        assert max(ratios) < 1.03


@pytest.mark.draws
def test_drift_with_slow_but_fair_labels_is_seldom_held_back():
    runs = [
        serve(lambda step: {"bias": 3}, 15, 0.2, lambda rng, labels: rng.geometric(0.4, len(labels)), seed)
        for seed in range(10)
    ]
    assert sum(len(held(run.tracker)) for run in runs) <= 3 and max(run.nll_ratio for run in runs) < 0.7
