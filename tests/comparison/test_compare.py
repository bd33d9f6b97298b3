import json
import warnings

import numpy as np
import pytest
from scipy.special import softmax

import adats_jax
from adats_jax.evaluation.bootstrap import threshold_for
from tests.classifiers import fitted, nll, outputs, shifted

CLEAN, TEST = outputs(), outputs(1)
QUICK = ["adats", "adats-fused"]


def row(comparison, method):
    return next(row for row in comparison.rows if row["method"] == method)


def test_a_real_gain_is_recommended_with_its_interval():
    with warnings.catch_warnings():
        warnings.simplefilter("error", adats_jax.CalibrationWarning)
        comparison = adats_jax.compare(CLEAN._asdict(), TEST._asdict(), methods=QUICK, target_accuracy=0.9)
    assert comparison.recommended == "adats" and "adats-fused" in comparison.verdict
    assert str(comparison).split("\n\n")[-1].startswith("Verdict: Use adats")
    adats, baseline = row(comparison, "adats"), nll(fitted("temperature"), TEST)
    assert adats["nll_change"] == pytest.approx(nll(fitted("adats"), TEST) / baseline - 1, abs=1e-5)

    chosen = [
        fitted(name).predict_proba(TEST.logits, TEST.features)[range(1000), TEST.labels]
        for name in ("adats", "temperature")
    ]
    error = np.std(np.log(chosen[0] / chosen[1])) / np.sqrt(1000) / baseline
    assert np.diff(adats["nll_change_interval"])[0] == pytest.approx(2 * 1.96 * error, rel=0.2)
    assert 0.01 < adats["ece_if_calibrated"] < 0.05
    assert adats["accuracy_kept"] == pytest.approx(0.9, abs=0.04) and row(comparison, "none")["accuracy_kept"] < 0.8


def test_no_gain_is_called_no_better():
    comparison = adats_jax.compare(*({"logits": one.logits, "y": one.labels} for one in (CLEAN, TEST)), methods="adats")
    assert comparison.recommended == "temperature" and "no better than one temperature" in comparison.verdict


def test_a_classifier_that_calibration_would_harm_is_left_alone():
    already_calibrated = TEST._replace(logits=TEST.logits / 2.5)
    assert adats_jax.compare(CLEAN._asdict(), already_calibrated._asdict(), methods=[]).recommended == "none"


def test_one_file_is_cross_validated_in_its_own_order():
    comparison = adats_jax.compare(CLEAN._asdict(), methods=["adats"])
    expected = adats_jax.evaluate(softmax(CLEAN.logits, axis=1), CLEAN.labels)
    assert row(comparison, "none")["nll"] == pytest.approx(expected["nll"])
    assert comparison.recommended == "adats" and "under cross-validation" in comparison.verdict


def test_test_rows_that_are_calibration_rows_get_a_warning():
    mixed = {name: np.r_[TEST._asdict()[name][:900], part[:100]] for name, part in CLEAN._asdict().items()}
    with pytest.warns(adats_jax.CalibrationWarning, match="100 of the 1,000 rows"):
        adats_jax.compare(CLEAN._asdict(), mixed, methods=[])


def test_a_threshold_never_splits_a_tie():
    confidence = np.array([1.0, 0.9, 0.8, 0.8, 0.5])
    assert [threshold_for(confidence, target) for target in (0.89, 0.87, 0.5)] == [0.9, 0.8, 0.5]
    assert threshold_for(confidence[1:], 0.95) is None


def test_the_command_writes_a_report_in_which_names_stay_text(adats, tmp_path):
    names = np.array(["<script>alert(1)</script>", r"$\bad{", "_under", "猫"])
    sets = {"calibration": CLEAN, "<img src=x>": TEST, "shifted": shifted(TEST), "copies": shifted(CLEAN)}
    for name, data in sets.items():
        np.savez(tmp_path / name, **data._asdict(), class_names=names)
    calibration, test, hard, copies = (tmp_path / f"{name}.npz" for name in sets)
    flags = "--methods", "adats", "--json", "--augmented", copies, "--report", tmp_path / "report.html"
    status, output, _ = adats("compare", calibration, test, *flags, hard)
    assert status == 0 and "On shifted.npz" in json.loads(output)["verdict"]
    assert {row["method"] for row in json.loads(output)["rows"]} == {"none", "temperature", "adats", "adats+augmented"}
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page and "<img src=x" not in page and "<script" not in page
    assert page.index("Verdict") < page.index("<table") < page.index("<figure") < page.index("Versions and devices")
    assert 'id="latents"' in page
