import jax
import numpy as np
import pytest
from scipy.special import softmax

import adats_jax
from adats_jax.runtime import chunks
from tests.classifiers import METHODS, ROWS, Outputs, fit, fitted, nll, outputs, shifted

CLEAN, TEST = outputs(), outputs(1, rows=3000)


def test_features_beat_one_temperature_by_about_the_promised_gain():
    baseline = nll(fitted("temperature"), TEST)
    gains = {method: 1 - nll(fitted(method), TEST) / baseline for method in ("adats", "auto")}
    assert gains["adats"] > 0.11
    assert gains["auto"] > 0.3
    for method, gain in gains.items():
        assert gain == pytest.approx(fitted(method).summary.gain, abs=0.05)
        assert "95% interval" in str(fitted(method).summary)


def test_fused_counts_the_predictions_it_changes():
    calibrator = fitted("auto")
    changed = np.mean(calibrator.predict_proba(TEST.logits, TEST.features).argmax(axis=1) != TEST.logits.argmax(axis=1))
    assert calibrator.summary.changed / ROWS == pytest.approx(changed, abs=0.05)
    assert changed > 0.1
    assert f"changed {calibrator.summary.changed} of 1,000" in str(calibrator.summary)
    assert not calibrator.keeps_class


@pytest.mark.parametrize("method", ["adats", "auto"])
def test_noise_features_cannot_leak_labels(method):
    seen, new = (np.random.default_rng(seed).normal(size=(rows, 300)) for seed, rows in ((0, ROWS), (1, 3000)))
    calibrator = fit(CLEAN.logits, CLEAN.labels, seen, method)
    assert calibrator.summary.gain < 0.005
    assert nll(calibrator, TEST._replace(features=new)) < 1.005 * nll(fitted("temperature"), TEST)


def test_without_features_it_learns_from_the_logits_and_says_so():
    calibrator, bent = fitted("adats+logits"), np.sign(TEST.logits) * TEST.logits**2
    assert "from the logits alone" in str(calibrator.summary)
    baseline = adats_jax.evaluate(softmax(bent / calibrator.summary.temperature, axis=1), TEST.labels)["nll"]
    assert nll(calibrator, Outputs(bent, TEST.labels, None)) < 0.99 * baseline


def test_augmented_rows_help_under_shift_and_cost_little_without_it():
    plain, robust, hard = fitted("adats"), fitted("adats+augmented"), shifted(TEST, 5)
    assert nll(robust, hard) < 0.95 * nll(plain, hard)
    assert nll(robust, TEST) < nll(fitted("temperature"), TEST)


def test_augmented_copies_may_be_stacked_and_must_match():
    copy = shifted(CLEAN)
    stacked = fit(*CLEAN, augmented_logits=copy.logits[None], augmented_features=copy.features[None])
    assert stacked.summary == fitted("adats+augmented").summary
    with pytest.raises(ValueError, match=r"augmented_logits have shape \(999, 4\)"):
        fit(*CLEAN, augmented_logits=copy.logits[1:], augmented_features=copy.features)
    with pytest.raises(ValueError, match="augmented_features"):
        fit(*CLEAN, augmented_logits=copy.logits)
    with pytest.warns(UserWarning, match="ignores augmented rows"):
        fit(*CLEAN, "temperature", augmented_logits=copy.logits, augmented_features=copy.features)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["adats", "adats-paper"])
def test_the_seed_alone_decides_the_result(method):
    first, again, other = (
        one.predict_proba(TEST.logits, TEST.features)
        for one in (fitted(method), fit(*CLEAN, method), fit(*CLEAN, method, seed=1))
    )
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 1e-4


@pytest.mark.parametrize("method", METHODS)
def test_without_mistakes_confidence_is_left_alone(method):
    with pytest.warns(adats_jax.CalibrationWarning, match="no mistakes"):
        calibrator = fit(CLEAN.logits, CLEAN.logits.argmax(axis=1), CLEAN.features, method, trust_labels=True)
    np.testing.assert_allclose(
        calibrator.predict_proba(TEST.logits, TEST.features), softmax(TEST.logits, axis=1), atol=1e-6
    )


@pytest.mark.parametrize("method", METHODS)
def test_shuffled_labels_get_a_warning_and_a_finite_temperature(method):
    with pytest.warns(adats_jax.CalibrationWarning, match="line up"):
        calibrator = fit(CLEAN.logits, np.random.default_rng(0).permutation(CLEAN.labels), CLEAN.features, method)
    temperature = calibrator.temperature(TEST.logits, TEST.features)
    assert np.isfinite(temperature).all()
    assert temperature.min() > 0


def test_minus_infinity_is_no_mask_if_labels_land_on_it():
    logits = np.where(CLEAN.logits < np.quantile(CLEAN.logits, 0.2, axis=1, keepdims=True), -np.inf, CLEAN.logits)
    with pytest.warns(UserWarning, match="given a floor"):
        calibrator = fit(logits, CLEAN.labels, method="temperature")
    floored = calibrator.predict_proba(logits)[np.isinf(logits)]
    assert calibrator.summary.rows == ROWS
    assert floored.mean() == pytest.approx(np.isinf(logits[range(ROWS), CLEAN.labels]).mean(), abs=0.015)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 1e4,
        lambda x: x * 1e-6,
        lambda x: np.c_[x, np.full((len(x), 30), 7.3)],
        lambda x: x * ([1e4] + [1] * 11),
    ],
    ids=["huge", "tiny", "dead", "one huge column"],
)
def test_dead_or_huge_features_keep_the_quality(change):
    calibrator = fit(CLEAN.logits, CLEAN.labels, change(CLEAN.features))
    assert nll(calibrator, TEST._replace(features=change(TEST.features))) == pytest.approx(
        nll(fitted("adats"), TEST), rel=0.01
    )


def test_a_users_float64_setting_changes_nothing():
    with jax.enable_x64(True):
        probabilities = fit(*CLEAN).predict_proba(TEST.logits, TEST.features)
    np.testing.assert_allclose(probabilities, fitted("adats").predict_proba(TEST.logits, TEST.features), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["temperature", "temperature-ece", "adats", "auto"])
def test_a_fit_in_many_chunks_is_the_same_fit(method, monkeypatch):
    small = fitted(method)
    monkeypatch.setattr(chunks, "_HOST_CHUNK_VALUES", 1024)
    large = fit(*CLEAN, method)
    assert large.threshold(0.85) == pytest.approx(small.threshold(0.85), abs=1e-4)
    np.testing.assert_allclose(*(one.predict_proba(TEST.logits, TEST.features) for one in (large, small)), atol=1e-4)


def test_fit_seeds_takes_what_fit_takes():
    assert adats_jax.fit_seeds(*CLEAN, seeds=[0])[0].summary == fitted("auto").summary
    with pytest.raises(adats_jax.InputError, match="no option 'epoch'"):
        adats_jax.fit_seeds(*CLEAN, seeds=[0], epoch=3)
