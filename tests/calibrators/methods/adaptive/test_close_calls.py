"""The class changes only on evidence, and networks that were trained for long reach the ECE floor."""

import numpy as np
import pytest
from scipy.special import softmax

import adats_jax
from adats_jax.calibrators.methods.adaptive.close_calls import Calls, fit_margin, with_close_calls_undone
from tests.classifiers import SHARED, needs_shared


def test_only_a_close_call_is_undone():
    logs = np.log(np.float32([[0.5, 0.4, 0.1], [0.5, 0.4, 0.1], [0.5, 0.4, 0.1], [0.45, 0.45, 0.1]]))
    posterior = np.float32([[0.4, 0.5, 0.1], [0.2, 0.7, 0.1], [0.6, 0.1, 0.3], [0.4, 0.5, 0.1]])
    correction = with_close_calls_undone(np.float32(0.5), logs, np.log(posterior) - logs)
    expected = [[0.5, 0.4, 0.1], *posterior[1:]]  # In the last row the classifier had a tie, and so no call.
    np.testing.assert_allclose(softmax(logs + correction, axis=1), expected, atol=1e-6)


@pytest.mark.parametrize(("wins_from", "margin"), [(0.0, 0.0), (0.7, 0.5), (9.0, 1.0)])
def test_the_margin_is_the_least_past_which_changes_win(wins_from, margin):
    lead = np.linspace(0.01, 1, 400)
    calls = Calls(original=np.zeros(400, int), proposed=np.ones(400, int), lead=lead)
    assert fit_margin(calls, labels=(lead > wins_from).astype(int), weights=np.ones(400)) == margin


def test_without_features_the_logits_show_where_the_class_should_change():
    def rows(seed):
        """The classifier mistakes class 2 for class 0 in one pocket of its logits."""
        rng = np.random.default_rng(seed)
        logits = 2 * rng.normal(size=(3000, 4))
        is_in_pocket = (logits.argmax(axis=1) == 0) & (np.abs(logits[:, 1] - logits[:, 3]) < 1)
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        return logits, np.where(is_in_pocket, 2, labels), is_in_pocket

    calibrator = adats_jax.fit(*rows(0)[:2])
    logits, _, is_in_pocket = rows(1)
    predicted = calibrator.predict_proba(logits).argmax(axis=1)
    assert not calibrator.uses_features
    assert np.mean(predicted[is_in_pocket] == 2) > 0.6
    assert np.mean(predicted[~is_in_pocket] == logits.argmax(axis=1)[~is_in_pocket]) > 0.9


@pytest.mark.parametrize("role", ["logits", "probabilities"])
def test_classes_that_are_ruled_out_later_do_not_swamp_the_others(role):
    def rows(seed):
        """A row's class also raises the next class's logit, so every logit says something."""
        rng = np.random.default_rng(seed)
        labels = rng.integers(40, size=3000)
        logits = 0.5 * rng.normal(size=(3000, 40)) + 1.5 * np.eye(40)[labels] + 0.7 * np.eye(40)[(labels + 1) % 40]
        return logits, labels

    def given(logits):
        return {role: logits if role == "logits" else softmax(logits, axis=1)}

    seen, labels = rows(0)
    calibrator = adats_jax.fit(**given(seen), labels=labels)
    logits, labels = rows(1)
    is_ruled_out = (np.random.default_rng(2).random(logits.shape) < 0.1) & (np.arange(40) != labels[:, None])
    whole, narrowed = (
        adats_jax.evaluate(calibrator.predict_proba(**given(one)), labels)["nll"]
        for one in (logits, np.where(is_ruled_out, -np.inf, logits))
    )
    assert narrowed < 1.03 * whole


@needs_shared
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize(("name", "ece_of_adats"), [("cifar100-wrn26-10", 0.012), ("cifar100-resnet50", 0.017)])
def test_a_long_trained_network_comes_near_the_floor_and_keeps_its_accuracy(name, ece_of_adats):
    seen, new = (np.load(SHARED / "long-trained" / name / f"{part}.npz") for part in ("calibration", "test"))
    temperature, adats, auto = (
        adats_jax.evaluate(adats_jax.fit(**seen, method=method).predict_proba(new["logits"]), new["labels"])
        for method in ("temperature", "adats", "auto")
    )
    assert auto["ece"] < 0.013
    assert auto["nll"] < 0.89 * temperature["nll"]
    assert auto["accuracy"] > temperature["accuracy"] - 0.001
    assert adats["ece"] < ece_of_adats
    assert adats["nll"] < temperature["nll"]
