"""The folders of tests/fixtures stand for what users have stored. They must never be written again."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import adats_jax
from adats_jax import Tracker
from tests.classifiers import ROOT


def opened(version, tmp_path):
    folder = shutil.copytree(ROOT / f"tests/fixtures/tracker-{version}", tmp_path / "tracker")
    return Tracker.open(folder), folder, json.loads((folder / "expected.json").read_text())


def assert_as_stored(record, stored):
    """Accuracy is not stored, but estimated afresh from what is. It stays well within its own error of the old one."""
    assert record["accuracy"] == pytest.approx(stored.pop("accuracy"), abs=0.06)
    assert {name: record[name] for name in stored} == pytest.approx(stored, abs=1e-4)


def test_a_store_of_version_one_still_opens(tmp_path):
    tracker, folder, expected = opened(1, tmp_path)
    rows = np.float32(expected["logits"]), np.float32(expected["features"])
    for calibrator in (tracker.calibrator, adats_jax.load(folder / "current.adats")):
        np.testing.assert_allclose(calibrator.predict_proba(*rows), expected["probabilities"], atol=1e-5)
    for record, stored in zip(tracker.history(), expected["history"], strict=True):
        assert str(record["period"]) == stored.pop("period")
        assert_as_stored(record, stored)
    assert tracker.to_label(5).tolist() == expected["asked"]
    tracker.label(expected["asked"], [0] * 5)
    assert tracker.history()[-1]["labelled"] == 5
    before, ids = tracker.history(), [f"new {row}" for row in range(len(rows[0]))]
    tracker.observe(*rows, ids=ids, period=before[-1]["period"], by=np.arange(len(ids)) % 2, groups=ids)
    *earlier, last = Tracker.open(folder).history()
    assert [one["rows"] for one in earlier] == [one["rows"] for one in before[:-1]]
    assert last["labelled"] == 5
    assert last["rows"] - before[-1]["rows"] == sum(last["segments"][name]["rows"] for name in "01") == len(ids)


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_with_segments_still_opens(version, tmp_path):
    tracker, _, expected = opened(version, tmp_path)
    said = tracker.calibrator.predict_proba(expected["logits"])
    np.testing.assert_allclose(said, expected["probabilities"], atol=1e-5)
    for record, stored in zip(tracker.history(), expected["segments"], strict=True):
        for name, own in stored.items():
            assert_as_stored(record["segments"][name], own)
    tracker.label([238], [0])
    assert tracker.history()[-1]["segments"]["north"]["labelled"] == 41


@pytest.mark.parametrize("version", [1, 2])
def test_a_tracked_calibrator_of_an_earlier_release_keeps_its_thresholds(version):
    path = ROOT / f"tests/fixtures/tracker-{version}/current.adats"
    calibrator, arrays, rng = adats_jax.load(path), safetensors.numpy.load_file(path), np.random.default_rng(0)
    features = rng.normal(size=(500, calibrator.feature_width)) if calibrator.uses_features else None
    rows = 2 * rng.normal(size=(500, calibrator.num_classes)), features
    targets, said = arrays["+tracked/targets"], calibrator.predict_proba(*rows)
    least = arrays["+tracked/set_thresholds"][targets >= arrays["+tracked/coverage"]].max()
    np.testing.assert_array_equal(calibrator.predict_set(*rows), (said >= least) | (said == said.max(axis=1)[:, None]))
    assert calibrator.threshold(0.7) == pytest.approx(
        arrays["+tracked/accept_thresholds"][targets >= np.float32(0.7)].min()
    )


def test_a_store_of_two_classes_keeps_its_history_and_gains_their_figures(tmp_path):
    """Its first period has expired, and its last waits for corrections."""
    tracker, _, expected = opened("3-binary", tmp_path)
    np.testing.assert_allclose(
        tracker.calibrator.predict_proba(expected["logits"]), expected["probabilities"], atol=1e-6
    )
    for record, stored in zip(tracker.history(), expected["history"], strict=True):
        assert record["model"] == 0
        for name, value in stored.items():
            assert record[name] == pytest.approx(value, abs=1e-4), name
    tracker.switch(adats_jax.fit([-1.0, -2.0, 1.0, 2.0, 0.5], [0, 0, 1, 1, 0], method="temperature"))
    tracker.label(range(600, 800), expected["last_labels"])
    expired, *kept = tracker.history()
    for name in ("recall", "precision"):
        assert expired[name] is None
        assert [record[name] for record in kept] == pytest.approx(expected[name][1:])


def test_a_store_of_two_models_still_opens(tmp_path):
    tracker, _, expected = opened(4, tmp_path)
    said = tracker.calibrator.predict_proba(expected["logits"])
    np.testing.assert_allclose(said, expected["probabilities"], atol=1e-6)
    for record, stored in zip(tracker.history(), expected["history"], strict=True):
        for name, value in stored.items():
            assert record[name] == pytest.approx(value, abs=1e-4), name
    tracker.label([100], [0])
    assert tracker.history()[0]["labelled"] == 81
