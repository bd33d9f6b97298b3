"""Labels that may be no fair sample are held back, and fair ones are not."""

import functools
import re

import numpy as np
import pytest
from scipy.special import expit

import adats_jax
from tests.drift.tracking.streams import frozen, frozen_on_rare_positives, held, period, rare_positives, serve


def class_zero_later(rng, labels):
    return 1 + 3 * (labels == 0)


@pytest.mark.slow
def test_a_class_that_is_labelled_later_does_no_harm():
    run = serve(lambda step: {}, 12, delay=class_zero_later)
    *settled, _, _, newest, _ = run.tracker.history()
    assert run.nll_ratio < 1.01
    assert held(run.tracker) == [8, 9, 10]
    assert "class 0" in newest["waiting"]
    assert newest["labelled"]
    assert newest["nll_after"] is None
    assert all(one["drift"] == "none" and one["represented"] == 1 for one in settled)


def test_labels_of_one_class_are_held_back_before_any_late_one_has_come():
    tracker, (logits, features, labels) = adats_jax.Tracker(frozen()), period(np.random.default_rng(1), 1000)
    before = tracker.calibrator.predict_proba(logits, features)
    tracker.observe(logits, features, ids=range(1000), period=0)
    tracker.label(np.flatnonzero(labels == 1), labels[labels == 1])
    assert held(tracker) == [0]
    np.testing.assert_array_equal(tracker.calibrator.predict_proba(logits, features), before)
    tracker.label(range(1000), labels)
    assert held(tracker) == []
    assert tracker.history()[0]["represented"] == 1


@pytest.mark.slow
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
    assert record["waiting"]
    assert record["accuracy"] == pytest.approx(np.mean(logits.argmax(axis=1) == labels), abs=0.06)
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
    assert held(tracker) == [5, 6]
    assert low < np.mean(logits.argmax(axis=1) == labels) < high


def test_rows_that_are_all_called_good_for_now_teach_nothing():
    tracker, rng = adats_jax.Tracker(frozen_on_rare_positives()), np.random.default_rng(1)
    for step in range(4):
        logits, features, _ = rare_positives(rng, 500)
        tracker.observe(logits, features, ids=500 * step + np.arange(500), period=step)
        tracker.label(500 * step + np.arange(500), np.zeros(500, int))
    assert held(tracker) == [0, 1, 2, 3]
    assert {one["drift"] for one in tracker.history()} == {"none"}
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
    assert sum(len(held(run.tracker)) for run in runs) <= 3
    assert max(run.nll_ratio for run in runs) < 0.7


def common_positives(rng, rows=400):
    """42% are positive."""
    logit = rng.normal(-0.5, 1.8, rows)
    return logit, (rng.random(rows) < expit(logit)).astype(int)


@functools.cache
def frozen_on_common_positives():
    return adats_jax.fit(*common_positives(np.random.default_rng(0), 4000))


PROVISIONAL = {
    "all good": lambda rng, logit, labels: 0 * labels,
    "the predictions": lambda rng, logit, labels: (logit > 0).astype(int),
    "flags at another threshold": lambda rng, logit, labels: (logit > -1.5).astype(int),
    "some positives at once": lambda rng, logit, labels: labels * (rng.random(len(labels)) < 0.3),
    "a third of the predictions checked": lambda rng, logit, labels: np.where(
        rng.random(len(labels)) < 0.3, labels, logit > 0
    ),
}


def with_corrections(kind, periods, delay, **options):
    """Every row gets a provisional label at once, and its true one later. Also gives the NLL against frozen."""
    parent = frozen_on_common_positives()
    tracker, rng, truths, losses = adats_jax.Tracker(parent, **options), np.random.default_rng(1), [], []
    for step in range(periods):
        logit, labels = common_positives(rng)
        losses.append(
            [-np.log(one.predict_proba(logit)[range(400), labels]).mean() for one in (tracker.calibrator, parent)]
        )
        truths.append((400 * step + np.arange(400), labels))
        tracker.observe(logit, ids=truths[-1][0], period=step)
        tracker.label(truths[-1][0], PROVISIONAL[kind](rng, logit, labels))
        if step >= delay:
            tracker.label(*truths[step - delay])
    return tracker, np.divide(*np.sum(losses, axis=0))


@pytest.mark.parametrize(
    ("kind", "words"),
    [("all good", "all class 0"), ("the predictions", "predictions"), ("flags at another threshold", "predictions")],
)
def test_labels_that_the_scores_cannot_explain_wait(kind, words):
    tracker, nll_ratio = with_corrections(kind, 3, delay=10)
    tracker.to_label(10)  # There is no row to ask for, and the others must not pass for a reviewer's.
    assert held(tracker) == [0, 1, 2]
    assert words in tracker.history()[-1]["waiting"]
    assert {one["represented"] for one in tracker.history()} == {0}
    assert nll_ratio == pytest.approx(1)


def test_given_when_labels_are_final_partial_corrections_do_no_harm():
    tracker, nll_ratio = with_corrections("some positives at once", 7, delay=4, settles_after=4)
    assert held(tracker) == [3, 4, 5, 6]
    assert nll_ratio < 1.01
    tracker.observe([0.0], ids=["next"], period=7)  # Time alone makes a period final.
    assert held(tracker) == [4, 5, 6]


def test_without_that_the_first_report_asks_and_the_answer_undoes_the_harm(tmp_path, adats):
    tracker, _ = with_corrections("some positives at once", 1, delay=30, path=tmp_path)
    said = " ".join(adats("track", tmp_path)[1].split())
    assert re.match(r"Are these labels final\? .* only [23]\d% of the rows of class 1 .*--settles-after", said)
    assert "Are these" not in adats("track", tmp_path, "--settles-after", 30)[1]
    np.testing.assert_allclose(
        tracker.calibrator.predict_proba([1.0]), frozen_on_common_positives().predict_proba([1.0])
    )


def test_labels_that_are_said_to_be_final_are_learnt_though_a_class_has_vanished():
    tracker, _ = with_corrections("all good", 2, delay=10, settles_after=0)
    assert held(tracker) == []
    assert tracker.calibrator.predict_proba([0.0])[0, 1] < 0.2


@pytest.mark.slow
def test_corrections_that_leave_the_mix_of_classes_alone_show_how_long_labels_take():
    tracker, _ = with_corrections("a third of the predictions checked", 5, delay=2)
    assert held(tracker) == [3, 4]


def test_rows_must_not_expire_before_their_labels_are_final(tmp_path):
    adats_jax.Tracker(frozen(), path=tmp_path, expire_after=10)
    with pytest.raises(adats_jax.InputError, match="larger than settles_after"):
        adats_jax.Tracker.open(tmp_path, settles_after=10)
    with pytest.raises(adats_jax.InputError, match="settles_after must be a whole number"):
        adats_jax.Tracker(frozen(), settles_after=-1)
