"""The gains that a summary states, and what it costs to calibrate a classifier that needs none."""

import io

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import adats_jax
from tests.classifiers import fitted, nll, outputs

pytestmark = pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")


def test_a_large_bias_does_not_flatter():
    rng = np.random.default_rng(0)
    truth = rng.normal(-2, 1.5, 3000)
    summary = adats_jax.fit(truth + 4, rng.random(3000) < expit(truth)).summary
    assert summary.gain > 0.3
    assert summary.gain_over_uncalibrated > 0.6
    assert abs(summary.gain_over_vector) < 0.01
    assert f"{summary.gain_over_vector:.2%} of Platt or vector scaling's" in str(summary)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.slow
def test_the_quick_vector_scaling_agrees_with_the_method(classes):
    rng = np.random.default_rng(0)
    truth = 2 * rng.normal(size=(12_000, classes))
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
    logits = truth * np.linspace(1, 3, classes) + np.arange(classes)
    summary = adats_jax.fit(logits, labels).summary
    vector, temperature = (
        log_loss(labels, adats_jax.fit(logits, labels, method=one).predict_proba(logits))
        for one in ("vector", "temperature")
    )
    assert (1 - summary.gain) / (1 - summary.gain_over_vector) == pytest.approx(vector / temperature, abs=0.003)


def test_the_uncalibrated_classifier_is_scored_with_its_zeros():
    rng = np.random.default_rng(0)
    truth = rng.beta(0.5, 0.5, 6000)
    rounded, labels = truth.round(1), rng.random(6000) < truth
    calibrator = adats_jax.fit(probabilities=rounded, labels=labels)
    before, after = (
        adats_jax.evaluate(one, labels)["nll"] for one in (rounded, calibrator.predict_proba(probabilities=rounded))
    )
    assert calibrator.summary.gain_over_uncalibrated == pytest.approx(1 - after / before, abs=0.01)
    assert after < 0.7 * before


def test_all_gains_are_saved():
    fitted("auto").save(file := io.BytesIO())
    summary = adats_jax.load(io.BytesIO(file.getvalue())).summary
    assert summary == fitted("auto").summary
    assert summary.gain_over_vector_interval[0] > 0


@pytest.mark.draws
def test_each_interval_holds_with_200_rows():
    new = outputs(999, rows=20_000)
    of_classifier = log_loss(new.labels, softmax(new.logits.astype(float), axis=1))
    holds = []
    for seed in range(60):
        seen = outputs(seed, rows=200)
        auto, temperature, vector = (adats_jax.fit(*seen, method=one) for one in ("auto", "temperature", "vector"))
        gains = 1 - nll(auto, new) / np.array([nll(temperature, new), of_classifier, nll(vector, new)])
        summary = auto.summary
        low, high = np.transpose(
            [summary.gain_interval, summary.gain_over_uncalibrated_interval, summary.gain_over_vector_interval]
        )
        holds.append((low <= gains) & (gains <= high))
    assert np.mean(holds, axis=0).min() >= 0.9


@pytest.mark.draws
def test_a_calibrated_classifier_is_told_so_and_loses_little():
    new = outputs(999, rows=20_000)
    new = new._replace(logits=new.logits / 2.5, features=new.features[:, :6])
    of_classifier = log_loss(new.labels, softmax(new.logits.astype(float), axis=1))
    costs = []
    is_told = []
    for seed in range(40):
        seen = outputs(seed, rows=200)
        calibrator = adats_jax.fit(seen.logits / 2.5, seen.labels, seen.features[:, :6])
        costs.append(nll(calibrator, new) / of_classifier - 1)
        is_told.append(str(calibrator.summary).startswith(("Calibrating gains nothing", "These rows are too few")))
    assert np.mean(costs) < 0.015
    assert np.mean(is_told) >= 0.95
