"""What a fit must survive: groups, weights, huge values and several labels a row."""

import numpy as np
import onnxruntime
import pytest
from scipy.special import expit

import adats_jax
from tests.classifiers import fit, multilabel, nll, outputs

CLEAN, TEST = outputs(), outputs(1, rows=3000)


@pytest.mark.draws
def test_the_interval_of_the_gain_covers_the_true_gain():
    new, covered = outputs(1, rows=20_000), []
    for seed in range(10, 70):
        rows = outputs(seed, rows=400)
        copies = [np.repeat(array, 1 + np.arange(400) % 3, axis=0) for array in rows]
        calibrator, baseline = fit(*copies), fit(*copies, "temperature")
        low, high = calibrator.summary.gain_interval
        covered.append(low <= 1 - nll(calibrator, new) / nll(baseline, new) <= high)
    assert np.mean(covered) >= 0.95 - 2 * np.sqrt(0.95 * 0.05 / 60)


def test_the_interval_of_the_gain_counts_groups():
    once, often = fit(*CLEAN).summary, fit(*(np.repeat(array, 4, axis=0) for array in CLEAN)).summary
    assert np.diff(often.gain_interval) == pytest.approx(np.diff(once.gain_interval), rel=0.25)


def test_a_few_large_groups_stay_near_one_temperature():
    calibrator = fit(*CLEAN, groups=np.arange(1000) // 250)
    assert nll(calibrator, TEST) == pytest.approx(nll(fit(*CLEAN, "temperature"), TEST), rel=0.01)


@pytest.mark.parametrize("method", ["temperature", "temperature-ece", "auto"])
def test_weights_act_as_repeats_and_zero_leaves_a_row_out(method):
    weights = np.array([0, 1, 1, 4])[CLEAN.labels]
    weighted, repeated = (
        fit(*CLEAN, method, sample_weight=weights),
        fit(*(np.repeat(one, weights, 0) for one in CLEAN), method),
    )
    assert weighted.summary.temperature == pytest.approx(repeated.summary.temperature, rel=1e-4)
    means = [one.predict_proba(TEST.logits, TEST.features).mean(axis=0) for one in (weighted, repeated)]
    np.testing.assert_allclose(*means, atol=0.02)


@pytest.mark.slow
def test_weights_reach_the_papers_method():
    wrong = CLEAN.logits.argmax(axis=1) != CLEAN.labels
    plain, doubting = (fit(*CLEAN, "adats-paper", sample_weight=1 + extra * wrong) for extra in (0, 9))
    assert (
        doubting.temperature(TEST.logits, TEST.features).mean()
        > 1.2 * plain.temperature(TEST.logits, TEST.features).mean()
    )


@pytest.mark.parametrize("factor", [1e8, 1e9, 1e20])
def test_huge_scores_are_refused(factor):
    with pytest.raises(adats_jax.InputError, match="divide them by a constant"):
        fit((CLEAN.logits[:, 1] - CLEAN.logits[:, 0]) * factor, CLEAN.labels == 1)


def test_huge_features_are_refused_or_harmless():
    with pytest.raises(adats_jax.InputError, match="scale them down"):
        fit(CLEAN.logits, CLEAN.labels, CLEAN.features * 1e20, "adats-paper")
    assert fit(CLEAN.logits, CLEAN.labels, CLEAN.features * 1e20).summary.gain == pytest.approx(
        fit(*CLEAN).summary.gain, abs=1e-3
    )


def test_a_class_weighted_model_is_sent_to_the_method_that_mends_it():
    rng = np.random.default_rng(0)
    margin = rng.normal(-1, 1.5, 4000)
    labels = rng.random(4000) < expit(margin - 3.4)
    assert "the default method, auto, can" in str(fit(margin, labels).summary)
    assert fit(margin, labels, method="auto").predict_proba(margin)[:, 1].mean() == pytest.approx(
        labels.mean(), rel=0.05
    )


@pytest.mark.parametrize(("method", "ratio"), [("adats", 0.97), ("auto", 0.8)])
def test_one_calibrator_serves_every_label(method, ratio, tmp_path):
    rows, new = multilabel(), multilabel(1)
    fit(*rows, method, multilabel=True).save(tmp_path / "model.adats")
    calibrator = adats_jax.load(tmp_path / "model.adats")
    calibrated = calibrator.predict_proba(new.logits, new.features)
    alone = [
        fit(rows.logits[:, k], rows.labels[:, k], method="temperature").predict_proba(new.logits[:, k])[:, 1]
        for k in range(4)
    ]
    np.testing.assert_allclose(
        fit(*rows, "temperature", multilabel=True).predict_proba(new.logits), np.transpose(alone), atol=1e-4
    )
    ours, theirs = (
        adats_jax.evaluate(one, new.labels, multilabel=True)["nll"] for one in (calibrated, np.transpose(alone))
    )
    assert ours < ratio * theirs
    assert ((calibrated > 0.5) == (new.logits > 0)).all() == calibrator.keeps_class
    calibrator.export_onnx(tmp_path / "model.onnx")
    served, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"logits": new.logits, "features": new.features}
    )
    np.testing.assert_allclose(served, calibrated, atol=2e-5)
    with pytest.raises(adats_jax.InputError, match="multi-label"):
        calibrator.adapt(new.logits)
