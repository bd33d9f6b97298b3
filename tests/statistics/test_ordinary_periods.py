"""Alarms are quiet on days like those of the calibration rows."""

import numpy as np
import pytest

import adats_jax
from tests.classifiers import fit, outputs
from tests.drift.days import day, fitted_on_a_month, logit_of, month


def later_days(count, seed=100):
    return [day(np.random.default_rng([seed, number])) for number in range(count)]


def alarms(calibrator, days):
    return np.mean([calibrator.monitor(logit_of(table), table, labels=labels).kind != "none" for table, labels in days])


def test_ordinary_days_are_quiet_only_because_their_variation_was_learnt():
    table, labels = month(0)
    mixed = np.random.default_rng(0).permutation(len(labels))
    shuffled = adats_jax.fit(logit_of(table)[mixed], labels[mixed], table.iloc[mixed], method="temperature")
    assert alarms(fitted_on_a_month(), later_days(20)) <= 0.1
    assert alarms(shuffled, later_days(20)) >= 0.8


@pytest.mark.draws
def test_over_many_months_few_days_raise_an_alarm_and_the_interval_of_accuracy_holds():
    rates, held = [], []
    for seed in range(10):
        calibrator = fitted_on_a_month(seed)
        days = later_days(30, 100 + seed)
        rates.append(alarms(calibrator, days))
        for table, labels in days:
            low, high = calibrator.monitor(logit_of(table), table).accuracy_interval
            held.append(low <= np.mean((logit_of(table) > 0) == labels) <= high)
    assert np.mean(rates) <= 0.05
    assert np.mean(held) >= 0.9


def test_a_tracker_has_the_same_rule():
    calibrator = fitted_on_a_month()
    tracker = adats_jax.Tracker(calibrator)
    days = later_days(4)
    days[2] = days[2][0].assign(distance=100 * days[2][0].distance), days[2][1]
    for number, (table, labels) in enumerate(days):
        ids = 1000 * number + np.arange(len(labels))
        tracker.observe(logit_of(table), table, ids=ids, period=number)
        tracker.label(ids, labels)
    history = tracker.history()
    assert [one["drift"] for one in history] == ["none", "none", "inputs", "none"]
    assert history[2]["moved_columns"][0] == "distance"
    for record, (table, _) in zip(history, days, strict=True):
        drift = calibrator.monitor(logit_of(table), table)
        assert record["input_drift"] == pytest.approx(drift.input_drift, rel=1e-3)
        assert record["moved_columns"] == drift.moved_columns


def test_labels_far_beyond_an_ordinary_day_are_still_an_alarm():
    table, labels = day(np.random.default_rng(1))
    mostly_late = labels | (np.arange(len(labels)) % 4 > 0)
    assert fitted_on_a_month().monitor(logit_of(table), table, labels=mostly_late).kind == "labels"


def test_a_file_sorted_by_label_does_not_make_any_class_shares_ordinary():
    clean, new = outputs(rows=3000), outputs(1)
    calibrator = fit(*(array[np.argsort(clean.labels, kind="stable")] for array in clean), "temperature")
    assert calibrator.monitor(new.logits[new.labels < 3], new.features[new.labels < 3]).kind == "classes"


def test_the_next_month_is_no_alarm_in_a_column_of_the_month():
    table, labels = month(0)
    calibrator = adats_jax.fit(logit_of(table), labels, table.assign(month=7), method="temperature")
    later, _ = day(np.random.default_rng(1))
    assert calibrator.monitor(logit_of(later), later.assign(month=8)).kind == "none"
