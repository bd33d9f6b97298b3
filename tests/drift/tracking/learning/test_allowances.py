"""Each test needs one of the tracker's allowances for noise, delay or selection."""

import numpy as np
import pytest
from scipy.special import expit, softmax

import adats_jax
from benchmarks.measuring import take
from tests.classifiers import SHARED, calibrated_margins, log_loss_of, needs_shared
from tests.drift.tracking.streams import frozen, frozen_on_rare_positives, held, period, rare_positives, serve
from tests.populations import inputs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")]


def ratio_as_served(calibrator, rows, periods, choose, delay):
    """The tracker's NLL over the frozen calibrator's. `choose` picks the rows to label, from their probabilities."""
    tracker, served, due = adats_jax.Tracker(calibrator), [], {}
    for step, ids in enumerate(periods):
        if step in due:
            tracker.label(due[step], rows["labels"][due[step]], trust_labels=True)
        served.append(tracker.calibrator.predict_proba(**inputs(take(rows, ids))))
        tracker.observe(**inputs(take(rows, ids)), ids=ids, period=step)
        due[step + delay] = ids[choose(served[-1])]
    seen = take(rows, np.concatenate(periods))
    before = log_loss_of(calibrator.predict_proba(**inputs(seen)), seen["labels"])
    return log_loss_of(np.concatenate(served), seen["labels"]) / before


@needs_shared
def test_it_follows_ageing_sensors_with_labels_that_are_four_periods_late():
    calibration, stream = (
        dict(np.load(SHARED / "streams/gas-mlp" / name)) for name in ("calibration.npz", "stream.npz")
    )
    periods = [np.flatnonzero(stream["period"] == one) for one in np.unique(stream["period"])]
    assert ratio_as_served(adats_jax.fit(**calibration), stream, periods, lambda _: slice(None), delay=4) < 0.64


@needs_shared
def test_labels_of_the_very_highest_scores_do_not_sway_the_other_rows():
    stream = dict(np.load(SHARED / "streams/weather-mlp/stream.npz"))
    del stream["period"]
    rows = take(stream, np.random.default_rng(0).permutation(len(stream["labels"])))  # So that nothing drifts.
    periods = np.array_split(np.arange(2000, 10_000), 12)
    calibrator = adats_jax.fit(**take(rows, slice(2000)))
    assert ratio_as_served(calibrator, rows, periods, lambda served: np.argsort(-served[:, 1])[:13], delay=1) < 1.015


def test_labels_of_the_highest_scores_leave_the_recall_at_its_target():
    rng, tracker, recalls = np.random.default_rng(1), adats_jax.Tracker(frozen_on_rare_positives()), []
    for step in range(10):
        logits, features, labels = rare_positives(rng, 4000)
        recalls.append(tracker.calibrator.flag(logits, features)[labels == 1].mean())
        tracker.observe(logits, features, ids=4000 * step + np.arange(4000), period=step)
        top = np.argsort(-logits)[:80]
        tracker.label(4000 * step + top, labels[top])
    assert np.mean(recalls) >= 0.9


def test_a_few_confident_mistakes_do_not_sway_the_experts():
    rng, tracker = np.random.default_rng(0), adats_jax.Tracker(frozen("temperature"))
    for step in range(5):
        logits, features, labels = period(rng, sharpness=2)
        logits[:2], labels[:2] = [0, -60, -60], 1
        tracker.observe(logits, features, ids=300 * step + np.arange(300), period=step)
        tracker.label(300 * step + np.arange(300), labels)
    logits, features, labels = period(rng, 20_000, sharpness=2)
    truth = log_loss_of(softmax(2 * logits, axis=1), labels)
    assert log_loss_of(tracker.calibrator.predict_proba(logits, features), labels) < 1.15 * truth


def test_a_long_easy_spell_does_not_run_up_a_credit_of_coverage():
    def rows(rng, signal, count=300):
        labels = rng.integers(3, size=count)
        return np.float32(signal * np.eye(3)[labels] + rng.normal(size=(count, 3))), labels

    rng, coverages = np.random.default_rng(0), []
    tracker = adats_jax.Tracker(adats_jax.fit(*rows(rng, 4, 2400)))
    for step in range(40):
        logits, labels = rows(rng, 4 if step < 30 else 1.2)
        coverages.append(tracker.calibrator.predict_set(logits)[np.arange(300), labels].mean())
        tracker.observe(logits, ids=300 * step + np.arange(300), period=step)
        tracker.label(300 * step + np.arange(300), labels)
    assert np.mean(coverages[32:]) > 0.85


def test_many_labels_do_not_take_the_error_of_the_fit_for_drift():
    for seed in range(8):
        tracker = adats_jax.Tracker(adats_jax.fit(*calibrated_margins(seed, 1000), method="temperature"))
        margins, labels = calibrated_margins(50 + seed, 20_000)
        tracker.observe(margins, ids=range(20_000), period=0)
        tracker.label(range(20_000), labels)
        assert tracker.history()[0]["drift"] != "labels"


def test_a_few_labels_a_period_add_up_to_an_alarm():
    history = serve(lambda step: {"sharpness": 0.3}, 14, share=0.05).tracker.history()
    assert [one["drift"] for one in history].count("labels") >= 5


def test_a_class_that_comes_only_a_little_later_holds_nothing_back():
    def delay(rng, labels):
        return 1 + 3 * (rng.random(len(labels)) < 0.3 + 0.03 * (labels == 0))

    assert not held(serve(lambda step: {"rows": 3000, "bias": 1.0}, 8, share=1, delay=delay).tracker)


def test_a_short_series_needs_less_evidence_to_tell_late_labels_from_drift():
    run = serve(lambda step: {"bias": 2.0 * (step > 5)}, 16, share=0.1, delay=lambda rng, labels: 1 + (labels == 0))
    assert run.nll_ratio < 0.88


def test_labels_that_follow_the_predicted_class_are_not_held_back_under_drift():
    rng, tracker = np.random.default_rng(0), adats_jax.Tracker(frozen())
    logits, features, labels = period(rng, 3000, bias=1.5)
    tracker.observe(logits, features, ids=range(3000), period=0)
    reviewed = np.flatnonzero(rng.random(3000) < np.where(logits.argmax(axis=1) == 0, 0.8, 0.1))
    tracker.label(reviewed, labels[reviewed])
    assert not held(tracker)


def test_a_common_class_that_has_become_rare_is_not_waited_for():
    tracker = adats_jax.Tracker(adats_jax.fit(*calibrated_margins(0, 2000)))
    margins, _ = calibrated_margins(1, 600)
    tracker.observe(margins, ids=range(600), period=0)
    tracker.label(range(600), np.random.default_rng(2).random(600) < expit(margins - 5))
    assert not held(tracker)


def test_an_id_that_comes_again_with_a_slightly_other_score_is_another_row():
    tracker = adats_jax.Tracker(adats_jax.fit(*calibrated_margins(0, 2000), method="temperature"))
    tracker.observe([0.0], ids=[7], period=0)
    with pytest.raises(adats_jax.InputError, match="with other scores"):
        tracker.observe([0.3], ids=[7], period=0)


def test_the_experts_do_not_follow_a_feature_far_beyond_what_they_have_seen():
    mixture = serve(lambda step: {"tilt": 1.0}, 3, share=1).tracker.calibrator.state.tracked.mixture
    assert np.abs(mixture.covariates(np.zeros((1, 3)), np.float32([[0, 0, 0, -9999]]), None)).max() == 5


def test_while_corrections_still_come_for_the_oldest_period_it_is_not_taken_for_final():
    """All rows are called 0 at first. Some of the positives are corrected at once, and the rest within ten periods."""
    rng, tracker = np.random.default_rng(0), adats_jax.Tracker(adats_jax.fit(*calibrated_margins(0, 2000)))
    margins, labels = calibrated_margins(1, 6 * 700)
    periods = np.arange(len(labels)) // 700
    corrected_in = periods + np.where(rng.random(len(labels)) < 0.3, 0, rng.integers(1, 11, len(labels)))
    for step in range(6):
        tracker.observe(margins[periods == step], ids=np.flatnonzero(periods == step), period=step)
        seen = np.flatnonzero(periods <= step)
        tracker.label(seen, labels[seen] * (corrected_in[seen] <= step), trust_labels=True)
    assert held(tracker) == [0, 1, 2, 3, 4, 5]
