"""`monitor`, `adapt` and `evaluate` with few labels, and what they may claim with none."""

import json

import numpy as np
import pandas as pd
import pytest

import adats_jax
from tests.classifiers import SHARED, fit, fitted, needs_shared, outputs
from tests.drift.tracking.streams import frozen, frozen_on_rare_positives, period, rare_positives
from tests.populations import KINDS, draws, inputs

TEST = outputs(1, rows=2000)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("test.npz", **TEST._asdict())


def test_monitor_estimates_accuracy_from_the_labels_that_there_are(adats):
    logits, _, labels = period(np.random.default_rng(1), 1000, sharpness=0.2)
    given = pd.array(np.where(np.arange(1000) % 3, None, labels), "Int64")
    pd.DataFrame(logits).add_prefix("logit_").assign(label=given).to_csv("rows.csv", index=False)
    frozen("temperature").save("model.adats")
    status, output, _ = adats("monitor", "model.adats", "rows.csv", "--labels", "label", "--json", "--fail-on-drift")
    (found,), accuracy = json.loads(output), np.mean(logits.argmax(axis=1) == labels)
    assert (status, found["kind"], found["labelled"]) == (3, "labels", 334)
    assert accuracy - 0.1 < found["accuracy_interval"][0] < accuracy < found["accuracy_interval"][1] < accuracy + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_interval_from_labels_holds(kind):
    calibration, held = next(draws(KINDS[kind], 1000, 1)), []
    calibrator, rng = adats_jax.fit(**calibration, method="temperature"), np.random.default_rng(0)
    for rows in draws(KINDS[kind], 600, 60):
        predicted = calibrator.predict_proba(**inputs(rows)).argmax(axis=1)
        labels = np.where(rng.random(len(predicted)) < np.where(predicted == 0, 0.15, 0.4), rows["labels"], -100)
        low, high = calibrator.monitor(**rows | {"labels": labels}).accuracy_interval
        held.append(
            low <= np.average(predicted == rows["labels"], weights=rows.get("sample_weight")) <= high < low + 0.5
        )
    assert np.mean(held) >= 0.9


@pytest.mark.slow
def test_adapting_to_labels_of_the_highest_scores_keeps_the_mean_probability():
    logits, features, labels = rare_positives(np.random.default_rng(1), 10_000)
    is_top = logits > np.quantile(logits, 0.95)
    labels = np.where(is_top, np.where(np.arange(10_000) % 3, 0, labels), -100)  # Fewer are positive than it expects.
    adapted = frozen_on_rare_positives().adapt(logits, features, labels=labels)
    assert adapted.summary.adaptation
    assert 0.006 < adapted.predict_proba(logits, features)[:, 1].mean() < 0.02


def test_a_table_that_drifts_unseen_by_the_logits_is_not_broken_and_gets_no_estimate():
    logits, features, _ = period(np.random.default_rng(1), 5000)
    drifted, rescaled = (frozen().monitor(logits, features + np.float32([0, 0, 0, shift])) for shift in (0.5, 8))
    assert (drifted.kind, drifted.features_broken, rescaled.features_broken) == ("inputs", False, True)
    assert drifted.input_drift > 10
    assert (drifted.has_estimate, drifted.accuracy_interval) == (False, (0, 1))
    assert "cannot be estimated" in str(drifted)
    assert frozen().monitor(logits, features).has_estimate


def test_a_table_whose_rows_moved_is_left_alone_and_adapt_is_advised_only_where_it_acts():
    logits, features, labels = period(np.random.default_rng(1), 3000, sharpness=0.5)
    rows = [array[np.abs(features[:, 0]) < 0.5] for array in (logits, features)]
    drift = frozen().monitor(*rows)
    assert drift.kind == "inputs"
    assert "adapt" not in drift.advice
    np.testing.assert_allclose(frozen().adapt(*rows).predict_proba(*rows), frozen().predict_proba(*rows), atol=1e-6)
    assert "Use adapt" in frozen().monitor(*rows, labels=labels[np.abs(features[:, 0]) < 0.5]).advice


def test_labels_that_show_the_calibrator_to_be_behind_the_classifier_are_drift():
    """What the calibrator learnt of a feature has ceased to hold. Accuracy and the class counts hardly show that."""
    logits, features, labels = period(np.random.default_rng(0), 3000, tilt=0.5)
    calibrator = adats_jax.fit(logits, labels, features)
    for tilt, kind in ((0.5, "none"), (0, "labels")):
        logits, features, labels = period(np.random.default_rng(1), 3000, tilt=tilt)
        assert calibrator.monitor(logits, features, labels=labels).kind == kind


def test_a_class_bias_that_was_always_there_is_no_drift():
    logits, _, labels = period(np.random.default_rng(0), 8000, bias=1.5)
    calibrator = adats_jax.fit(logits[:4000], labels[:4000], method="temperature")
    assert calibrator.monitor(logits[4000:], labels=labels[4000:]).kind == "none"


def test_monitor_judges_the_calibrator_that_it_is_given(adats):
    of_one_class = [array[TEST.labels == 0] for array in TEST[::2]]
    adapted = fitted("auto").adapt(*of_one_class)
    adapted.save("stale.adats")
    status, output, _ = adats("monitor", "stale.adats", "test.npz", "--fail-on-drift")
    assert status == 3
    assert "unlike those that the calibrator was adapted to" in output
    assert adapted.monitor(TEST.logits).is_stale
    assert "already adapted" in adapted.monitor(*of_one_class).advice


@pytest.mark.parametrize("noise", [0, 4])
def test_a_class_with_a_share_of_zero_is_never_predicted(noise):
    logits, labels, features = (array[TEST.labels < 2] for array in TEST)
    logits = logits + np.float32(noise * np.random.default_rng(0).normal(size=logits.shape))
    told = {"logits": logits, "features": features, "class_shares": [0.5, 0.5, 0, 0]}
    assert not fitted("auto").adapt(**told).predict_proba(logits, features)[:, 2:].any()
    assert fitted("auto").monitor(**told).accuracy <= np.mean(logits.argmax(axis=1) < 2)


@needs_shared
@pytest.mark.slow
def test_the_estimate_of_accuracy_allows_for_classes_with_a_share_of_zero():
    calibration, shifted = (
        dict(np.load(SHARED / f"outputs/cifar10-resnet56/{part}.npz")) for part in ("calibration", "shifted")
    )
    logits, features, labels = (shifted[role][shifted["labels"] < 5] for role in ("logits", "features", "labels"))
    drift = fit(**calibration, method="auto").monitor(logits, features, class_shares=[0.2] * 5 + [0] * 5)
    low, high = drift.accuracy_interval
    assert low < np.mean(logits.argmax(axis=1) == labels) < high
    assert drift.accuracy < 0.75


def test_a_short_file_gets_a_line_of_its_own(adats):
    fitted("temperature").save("model.adats")
    np.savez("short.npz", logits=TEST.logits[:30])
    status, output, _ = adats("monitor", "model.adats", "test.npz", "short.npz")
    assert status == 0
    assert "too few rows" in output
    assert "test.npz: Keep using the calibrator as it is.\nNothing has moved" in output
    found = json.loads(adats("monitor", "model.adats", "short.npz", "test.npz", "--json")[1])
    assert [(one["kind"], one["rows"]) for one in found] == [(None, 30), ("none", 2000)]
    assert adats("monitor", "model.adats", "short.npz")[0] == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_evaluate_scores_the_rows_that_have_a_label_and_counts_them(adats, suffix):
    table = (
        pd.DataFrame(TEST.logits)
        .add_prefix("logit_")
        .assign(label=np.where(np.arange(2000) < 500, TEST.labels, np.nan))
    )
    getattr(table, f"to_{suffix}")(f"some.{suffix}")
    np.savez("all.npz", logits=TEST.logits[:500], labels=TEST.labels[:500])
    some, whole = (json.loads(adats("evaluate", name, "--json")[1]) for name in (f"some.{suffix}", "all.npz"))
    assert some == pytest.approx(whole | {"rows": 500, "unlabelled": 1500}, abs=1e-6)
    assert "of the 500 rows with a label" in adats("evaluate", f"some.{suffix}")[1]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("name", ["streams/bank-lgbm", "streams/weather-mlp", "later/housing-forest"])
def test_real_drift_is_not_called_breakage_and_adapting_costs_little(name):
    calibration, stream = (dict(np.load(SHARED / name / f"{part}.npz")) for part in ("calibration", "stream"))
    calibrator, totals = adats_jax.fit(**{"logits": None} | calibration), np.zeros(2)
    for step in np.unique(stream["period"]):
        rows = {role: values[stream["period"] == step] for role, values in stream.items() if role != "period"}
        labels = rows.pop("labels")
        assert not calibrator.monitor(**rows).features_broken
        both = calibrator.adapt(**rows), calibrator
        totals += [adats_jax.evaluate(one.predict_proba(**rows), labels)["nll"] for one in both]
    assert totals[0] < 1.02 * totals[1]
