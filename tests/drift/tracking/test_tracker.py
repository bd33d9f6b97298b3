"""What docs/tracking.md promises, over many seeded streams."""

import warnings

import numpy as np
import pytest

import adats_jax
from tests.drift.tracking.streams import frozen, period, serve

pytestmark = pytest.mark.draws


def random_walk(seed, **fixed):
    walk = np.cumsum(np.random.default_rng(seed).normal(0, 0.5, 100))
    return lambda step: {"bias": walk[step] - walk.mean(), "sharpness": 0.7, **fixed}


def intervals(runs, figure):
    """How often they hold, and their mean width."""
    ends, truths = [], []
    for run in runs:
        true = run.accuracies if figure == "accuracy" else run.coverages
        for record, truth in zip(run.tracker.history(), true, strict=True):
            if record[f"{figure}_interval"]:
                ends.append(record[f"{figure}_interval"])
                truths.append(truth)
    low, high = np.transpose(ends)
    return np.mean((low <= truths) & (truths <= high)), np.mean(high - low)


def mistakes_more_often(logits, labels):
    return np.where(logits.argmax(axis=1) == labels, 0.1, 0.4)


@pytest.mark.parametrize("delay", [1, 4])
def test_it_does_no_harm_when_nothing_drifts(delay):
    ratios = [serve(lambda step: {}, 25, 0.1, delay, seed).nll_ratio for seed in range(8)]
    assert np.mean(ratios) < 1.005
    assert max(ratios) < 1.02


def test_stale_labels_of_a_drift_that_swings_do_little_harm():
    """Labels are half a swing late, so whatever they teach is wrong by the time that it is served."""
    runs = [serve(lambda step: {"bias": np.sin(np.pi * step / 4)}, 32, 1.0, 4, seed) for seed in range(3)]
    assert max(run.nll_ratio for run in runs) < 1.02


@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, {}), ({"method": "temperature"}, {"decimals": 0}), ({"choose": mistakes_more_often}, {}), ({"delay": 3}, {})],
    ids=["random", "ties", "weights", "stale"],
)
def test_sets_and_intervals_hold_over_time(options, rows):
    runs = [serve(random_walk(seed, **rows), 30, 0.2, seed=seed, **options) for seed in range(8)]
    assert np.mean([run.coverage for run in runs]) == pytest.approx(0.9, abs=0.015)
    assert np.mean([run.recall for run in runs]) == pytest.approx(0.9, abs=0.025)
    held, width = intervals(runs, "accuracy")
    assert held > 0.91
    assert width < 0.2
    assert intervals(runs, "coverage")[0] > 0.91


@pytest.mark.parametrize("share", [0.01, 0.07])
def test_intervals_hold_with_few_labels_while_accuracy_slides(share):
    runs = [serve(lambda step: {"sharpness": 1 - step / 60}, 25, share, seed=seed) for seed in range(6)]
    assert intervals(runs, "accuracy")[0] >= 0.9
    assert intervals(runs, "coverage")[0] >= 0.9


def test_with_groups_users_who_come_back_raise_no_alarm_and_intervals_hold():
    runs = [serve(lambda step: {"rows": 100}, 20, 0.2, seed=seed, copies=10) for seed in range(5)]
    assert intervals(runs, "accuracy")[0] >= 0.9
    assert intervals(runs, "coverage")[0] >= 0.9
    assert np.mean([one["drift"] != "none" for run in runs for one in run.tracker.history()]) <= 0.02
    assert np.mean([run.nll_ratio for run in runs]) < 1.01


def test_intervals_hold_when_the_same_users_are_labelled_every_period():
    held = []
    for seed in range(20):
        rng, tracker = np.random.default_rng(seed), adats_jax.Tracker(frozen("temperature"))
        logits, _, labels = period(rng, 400)
        for step in range(12):
            tracker.observe(logits, ids=400 * step + np.arange(400), period=step, groups=np.arange(400))
            tracker.label(400 * step + np.arange(15), labels[:15])
        low, high = tracker.history()[6]["accuracy_interval"]
        held.append(low <= np.mean(logits.argmax(axis=1) == labels) <= high)
    assert np.mean(held) >= 0.9


@pytest.mark.parametrize("recall", [0.7, 0.9])
def test_flags_hold_the_recall_that_the_tracker_was_given(recall):
    runs = [serve(lambda step: {"sharpness": 0.3, "bias": -1}, 30, seed=seed, recall=recall) for seed in range(3)]
    assert np.mean([run.recall for run in runs]) == pytest.approx(recall, abs=0.025)
    logits, features, labels = period(np.random.default_rng(9), 5000, sharpness=0.3, bias=-1)
    assert frozen().flag(logits, features, recall=recall, positive=1)[labels == 1].mean() < recall - 0.1


def test_late_labels_do_not_make_the_sets_swing():
    """Feedback that adds every late shortfall in full gives a deviation of 0.7 classes here."""
    history = serve(lambda step: {"sharpness": 0.6}, 80, 1.0, delay=10).tracker.history()
    assert np.std([one["set_size"] for one in history[30:]]) < 0.2


def test_feedback_holds_the_coverage_where_the_probabilities_cannot():
    """One class gains, which a calibrator that keeps the class cannot express."""
    runs = [serve(lambda step: {"bias": -6}, 40, seed=seed, method="temperature") for seed in range(3)]
    assert np.mean([run.coverage for run in runs]) == pytest.approx(0.9, abs=0.012)


def test_accept_keeps_its_promise_on_rows_like_the_labelled_ones():
    logits, features, labels = period(np.random.default_rng(9), 20_000, sharpness=0.6)
    kept = []
    for seed in range(30):
        calibrator = serve(lambda step: {"sharpness": 0.6}, 12, 0.5, seed=seed).tracker.calibrator
        correct = calibrator.predict_proba(logits, features).argmax(axis=1) == labels
        with warnings.catch_warnings(action="ignore"):  # Accepting nothing counts as a failure here.
            kept.append(correct[calibrator.accept(logits, features, accuracy=0.7)].mean() >= 0.7)
    assert np.mean(kept) >= 0.85
    assert (logits.argmax(axis=1) == labels)[frozen().accept(logits, features, accuracy=0.7)].mean() < 0.7
