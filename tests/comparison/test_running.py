import json
import shutil
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import softmax

import adats_jax
from tests.classifiers import fitted, multilabel, nll, noise_only, outputs, shifted

CLEAN, TEST = outputs(), outputs(1)
QUICK = ["adats", "auto"]


def row(comparison, method):
    return next(row for row in comparison.rows if row["method"] == method)


def test_a_real_gain_is_recommended_with_its_interval():
    with warnings.catch_warnings():
        warnings.simplefilter("error", adats_jax.CalibrationWarning)
        comparison = adats_jax.compare(CLEAN._asdict(), TEST._asdict(), methods=QUICK, target_accuracy=0.9)
    assert comparison.recommended == "auto"
    assert "adats, which never does, saves" in comparison.verdict
    assert str(comparison).split("\n\n")[0].startswith("Verdict: Use auto")
    adats, baseline = row(comparison, "adats"), nll(fitted("temperature"), TEST)
    assert adats["nll_change"] == pytest.approx(nll(fitted("adats"), TEST) / baseline - 1, abs=1e-5)

    chosen = [
        fitted(name).predict_proba(TEST.logits, TEST.features)[range(1000), TEST.labels]
        for name in ("adats", "temperature")
    ]
    error = np.std(np.log(chosen[0] / chosen[1])) / np.sqrt(1000) / baseline
    assert np.diff(adats["nll_change_interval"])[0] == pytest.approx(2 * 1.96 * error, rel=0.2)
    assert 0.01 < adats["ece_if_calibrated"] < 0.05
    assert adats["coverage"] == pytest.approx(0.95, abs=0.02)
    assert row(comparison, "none")["coverage"] < 0.9
    assert 0.9 <= adats["accuracy_kept"] < 0.96
    assert row(comparison, "none")["accuracy_kept"] < 0.8


def test_no_gain_is_called_no_better():
    comparison = adats_jax.compare(*({"logits": one.logits, "y": one.labels} for one in (CLEAN, TEST)), methods="adats")
    assert comparison.recommended == "temperature"
    assert "no other method is better" in comparison.verdict


def test_a_classifier_that_calibration_would_harm_is_left_alone():
    already_calibrated = TEST._replace(logits=TEST.logits / 2.5)
    assert adats_jax.compare(CLEAN._asdict(), already_calibrated._asdict(), methods=[]).recommended == "none"


def test_one_file_is_cross_validated_in_its_own_order():
    comparison = adats_jax.compare(CLEAN._asdict(), methods=["adats"])
    expected = adats_jax.evaluate(softmax(CLEAN.logits, axis=1), CLEAN.labels)
    assert row(comparison, "none")["nll"] == pytest.approx(expected["nll"])
    assert comparison.recommended == "adats"
    assert "under cross-validation" in comparison.verdict


@pytest.mark.slow
def test_copies_of_test_rows_do_not_narrow_the_intervals():
    copied = {name: np.repeat(array, 5, axis=0) for name, array in TEST._asdict().items()}
    once, often = (row(adats_jax.compare(CLEAN._asdict(), one, methods=[]), "none") for one in (TEST._asdict(), copied))
    assert often["nll_change_interval"] == pytest.approx(once["nll_change_interval"], rel=0.02)


@pytest.mark.slow
def test_the_command_writes_a_report_in_which_names_stay_text(adats, tmp_path):
    names = np.array(["<script>alert(1)</script>", r"$\bad{", "_under", "猫"])
    sets = {"calibration": CLEAN, "<img src=x>": TEST, "shifted": shifted(TEST), "copies": shifted(CLEAN)}
    for name, data in sets.items():
        np.savez(tmp_path / name, **data._asdict(), class_names=names)
    calibration, test, hard, copies = (tmp_path / f"{name}.npz" for name in sets)
    flags = "--methods", "adats", "--latents", "--json", "--augmented", copies, "--report", tmp_path / "report.html"
    status, output, _ = adats("compare", calibration, test, *flags, hard)
    assert status == 0
    assert "On shifted.npz" in json.loads(output)["verdict"]
    assert {row["method"] for row in json.loads(output)["rows"]} == {"none", "temperature", "adats", "adats+augmented"}
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x" not in page
    assert "<script" not in page
    assert (
        page.index("Verdict")
        < page.index('id="before_and_after"')
        < page.index("When it says 90%")
        < page.index("<table")
        < page.index('id="reliability"')
        < page.index("Versions and devices")
    )
    assert 'id="latents"' in page


@pytest.mark.slow
def test_repeated_rows_do_not_earn_a_recommendation():
    rows = {name: np.repeat(array, 8, axis=0) for name, array in noise_only(250)._asdict().items()}
    assert adats_jax.compare(rows, methods=QUICK).recommended == "temperature"


@pytest.mark.slow
def test_bins_reach_the_grid_search_and_the_slow_method_is_left_out(tmp_path):
    comparison = adats_jax.compare(CLEAN._asdict(), TEST._asdict(), bins=200, save=tmp_path / "best.adats")
    fine = adats_jax.fit(*CLEAN, method="temperature-ece", bins=200)
    assert row(comparison, "temperature-ece")["nll"] == pytest.approx(nll(fine, TEST))
    assert nll(fine, TEST) != nll(fitted("temperature-ece"), TEST)
    assert "adats-paper" not in str(comparison)
    assert adats_jax.load(tmp_path / "best.adats").summary == fitted("auto").summary


def test_leaving_things_be_is_saved_as_a_temperature_of_one(tmp_path):
    test = TEST._replace(logits=TEST.logits / 2.5)
    adats_jax.compare(CLEAN._asdict(), test._asdict(), methods=[], save=tmp_path / "best.adats")
    assert (adats_jax.load(tmp_path / "best.adats").temperature(test.logits) == 1).all()


def test_unlabelled_sets_are_monitored():
    hard = shifted(TEST)
    comparison = adats_jax.compare(CLEAN._asdict(), TEST._asdict(), {"logits": hard.logits}, methods=[])
    assert comparison.drift["test 2"].kind == "inputs"
    assert "test 2 has no labels" in comparison.verdict


def test_frames_serve_as_files_with_their_own_columns_groups_and_weights():
    def frame(rows):
        table = (
            pd.DataFrame(rows.logits)
            .add_prefix("logit_")
            .join(pd.DataFrame(rows.features, columns=list("abcdefghijkl")))
        )
        return table.assign(label=rows.labels, ward=np.arange(1000) // 4, cost=1 + rows.labels)

    options = {"features": list("abcdefghijkl"), "groups": "ward", "sample_weight": "cost", "methods": "adats"}
    comparison = adats_jax.compare(frame(CLEAN), pl.from_pandas(frame(TEST).iloc[:, ::-1]), **options)
    fit = adats_jax.fit(*CLEAN, method="adats", groups=np.arange(1000) // 4, sample_weight=1 + CLEAN.labels)
    expected = adats_jax.evaluate(
        fit.predict_proba(TEST.logits, TEST.features), TEST.labels, sample_weight=1 + TEST.labels
    )
    assert row(comparison, "adats")["nll"] == pytest.approx(expected["nll"], rel=1e-4)


@pytest.mark.slow
def test_a_multilabel_task_is_compared_and_drawn(tmp_path):
    sets = (multilabel(seed)._asdict() for seed in (0, 1))
    comparison = adats_jax.compare(*sets, multilabel=True, report=tmp_path / "report.html")
    assert row(comparison, "auto")["nll_change"] < -0.1
    assert "Probability against observed rate" in (tmp_path / "report.html").read_text()


@pytest.mark.external
def test_no_table_of_segments_is_cut_off_at_1200_pixels(tmp_path):
    from playwright.sync_api import sync_playwright

    def rows(seed):
        logits, labels, _ = outputs(seed)
        return {"logits": logits[:, 1] - logits[:, 0], "labels": labels == 1}

    segments = [f"the customers of the branch in district {row % 3}, with their dependants" for row in range(1000)]
    adats_jax.compare(rows(0), rows(1), methods=["auto"], by=segments, report=tmp_path / "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True, viewport={"width": 1200, "height": 800}).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator("th", has_text="Segment").count() == 4
        overflows = page.evaluate(
            "[...document.querySelectorAll('.scroll')].map(box => box.scrollWidth - box.clientWidth)"
        )
        assert set(overflows) == {0}
