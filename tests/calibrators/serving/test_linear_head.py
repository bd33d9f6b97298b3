"""A calibrator that is kept after its network was trained again does no harm."""

import functools

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit, softmax

import adats_jax
from adats_jax import CalibrationWarning
from tests.classifiers import multilabel, outputs

STALE = "features do not belong with the logits"
CLEAN, NEW = outputs(rows=2000), outputs(1)


def network(inputs, seed):
    """A hidden layer of random units, and a last layer that is fitted to the true logits."""
    weights = np.random.default_rng(seed).normal(size=(12, 48))
    training = outputs(9)
    head = np.linalg.lstsq(np.maximum(training.features @ weights, 0), training.logits)[0]
    features = np.float32(np.maximum(inputs @ weights, 0))
    return {"logits": np.float32(features @ head), "features": features}


@functools.cache
def calibrator_of_first(method="auto"):
    return adats_jax.fit(**network(CLEAN.features, 0), labels=CLEAN.labels, method=method)


OWN, RETRAINED = network(NEW.features, 0), network(NEW.features, 1)
MIXED = {name: np.r_[OWN[name][:500], RETRAINED[name][500:]] for name in OWN}


@pytest.mark.parametrize("method", ["auto", "adats"])
def test_only_the_rows_of_another_network_fall_back_to_one_temperature(method):
    calibrator = calibrator_of_first(method)
    with pytest.warns(CalibrationWarning, match=STALE):
        said = calibrator.predict_proba(**MIXED)
    of_one_temperature = calibrator_of_first("temperature").predict_proba(MIXED["logits"])
    np.testing.assert_allclose(said[500:], of_one_temperature[500:], atol=1e-6)
    np.testing.assert_allclose(said[:500], calibrator.predict_proba(**OWN)[:500], atol=1e-6)
    assert np.abs(said[:500] - of_one_temperature[:500]).max() > 0.05


@pytest.mark.filterwarnings("always:in some rows the features")
@pytest.mark.slow
def test_jit_onnx_and_the_command_fall_back_alike(adats, tmp_path):
    calibrator = calibrator_of_first()
    with pytest.warns(CalibrationWarning, match=STALE):
        expected = calibrator.predict_proba(**MIXED)
    np.testing.assert_allclose(jax.jit(lambda one: one.predict_proba(**MIXED))(calibrator), expected, atol=1e-5)
    calibrator.export_onnx(tmp_path / "model.onnx")
    served, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, MIXED)
    np.testing.assert_allclose(served, expected, atol=1e-5)
    calibrator.save(tmp_path / "model.adats")
    np.savez(tmp_path / "rows.npz", **MIXED)
    status, _, errors = adats("apply", tmp_path / "model.adats", tmp_path / "rows.npz", "-o", tmp_path / "out.npy")
    assert status == 0
    assert STALE in errors
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-6)


def test_monitor_advises_a_refit():
    drift = calibrator_of_first().monitor(**RETRAINED)
    assert drift.features_broken
    assert drift.advice.startswith("If the classifier was trained again, fit a new calibrator")


@pytest.mark.slow
def test_a_tracker_does_not_read_features_that_do_not_belong():
    tracker = adats_jax.Tracker(calibrator_of_first())
    tracker.observe(**OWN, ids=range(1000), period=0)
    tracker.label(range(1000), NEW.labels)
    with pytest.warns(CalibrationWarning, match=STALE):
        said = [tracker.calibrator.predict_proba(OWN["logits"], RETRAINED["features"][::way]) for way in (1, -1)]
    np.testing.assert_array_equal(*said)


@pytest.mark.filterwarnings("error:in some rows the features")
def test_the_same_network_passes_however_its_inputs_and_outputs_come():
    calibrator = calibrator_of_first()
    noise = np.random.default_rng(0).normal(size=NEW.features.shape)
    masked = np.where([True, False, False, False], -np.inf, OWN["logits"])
    for rows in (
        network(NEW.features + 3 * noise, 0),
        network(20 * NEW.features + 5, 0),
        {name: np.asarray(jax.numpy.bfloat16(values)) for name, values in OWN.items()},
        OWN | {"logits": OWN["logits"] + 100},
        OWN | {"logits": masked},
        {"probabilities": softmax(OWN["logits"], axis=1), "features": OWN["features"]},
        {"probabilities": softmax(OWN["logits"], axis=1).round(4), "features": OWN["features"]},
    ):
        assert np.ptp(calibrator.predict_proba(**rows)) > 0.5  # A warning is an error here.
        assert calibrator.monitor(**rows).kind != "scores"


@pytest.mark.filterwarnings("error:in some rows the features")
@pytest.mark.slow
def test_noise_that_wakes_a_silent_unit_does_not_trip_it():
    def with_silent_unit(inputs):
        rows = network(inputs, 0)
        unit = 4 * np.maximum(inputs[:, :1] - 6, 0)
        return rows["logits"] + unit * [0.1, -0.1, 0, 0], np.c_[rows["features"], unit]

    logits, features = with_silent_unit(CLEAN.features)
    calibrator = adats_jax.fit(logits, CLEAN.labels, features)
    noisy = with_silent_unit(NEW.features + np.random.default_rng(0).normal(0, 3, NEW.features.shape))
    assert noisy[1][:, -1].max() > 10
    of_one_temperature = softmax(noisy[0] / calibrator.summary.temperature, axis=1)
    assert not np.isclose(calibrator.predict_proba(*noisy), of_one_temperature, rtol=1e-3, atol=0).all(axis=1).any()


@pytest.mark.slow
def test_several_labels_a_row_fall_back_too():
    clean, new = multilabel(), multilabel(1)
    calibrator, plain = (adats_jax.fit(*clean, multilabel=True, method=one) for one in ("auto", "temperature"))
    with pytest.warns(CalibrationWarning, match=STALE):
        said = calibrator.predict_proba(new.logits, new.features[::-1])
    np.testing.assert_allclose(said, plain.predict_proba(new.logits), atol=1e-6)


@pytest.mark.filterwarnings("error:in some rows the features")
@pytest.mark.parametrize(("as_frame", "before"), [(False, 7), (True, 7), (False, 0)])
def test_a_linear_model_of_a_table_may_have_a_weight_for_a_value_not_yet_seen(as_frame, before):
    rng = np.random.default_rng(0)
    table = np.c_[rng.normal(size=(3000, 3)), np.repeat([before, before + 1], [2000, 1000])]
    logit = table @ [1, 1, 0, 0.5] + 3
    labels = rng.random(3000) < expit(logit - 3 - before / 2 + table[:, 2])
    features = pd.DataFrame(table, columns=["a", "b", "c", "month"]) if as_frame else table
    calibrator = adats_jax.fit(logit[:2000], labels[:2000], features[:2000])
    assert calibrator.predict_proba(logit[2000:], features[2000:])[:, 1].mean() < 0.7


@pytest.mark.filterwarnings("ignore:in some rows the features")
@pytest.mark.parametrize("classes", [2, 4])
def test_another_network_is_not_excused_by_the_units_that_were_dead_in_the_first(classes):
    def with_dead_units(inputs, seed, dead):
        weights = np.random.default_rng(seed).normal(size=(12, 48)) * (np.arange(48) >= dead)
        training = outputs(9)
        head = np.linalg.lstsq(np.maximum(training.features @ weights, 0), training.logits[:, :classes])[0]
        features = np.float32(np.maximum(inputs @ weights, 0))
        return np.float32(features @ head), features

    kept = CLEAN.labels < classes
    logits, features = with_dead_units(CLEAN.features[kept], seed=0, dead=12)
    calibrator = adats_jax.fit(logits, CLEAN.labels[kept], features)
    logits, features = with_dead_units(NEW.features, seed=1, dead=0)
    of_one_temperature = softmax(logits / calibrator.summary.temperature, axis=1)
    assert (
        np.isclose(calibrator.predict_proba(logits, features), of_one_temperature, atol=1e-5).all(axis=1).mean() > 0.9
    )


@pytest.mark.filterwarnings("error:in some rows the features")
def test_a_model_of_a_table_may_be_linear_only_where_the_calibration_rows_lay():
    def margin(table):
        return 8 * np.tanh((table[:, 0] + table[:, 1]) / 8)

    rng = np.random.default_rng(0)
    table = rng.normal(size=(2000, 4))
    calibrator = adats_jax.fit(margin(table), rng.random(2000) < expit(margin(table) + table[:, 2]), table)
    moved = table + [12, 12, 0, 0]
    assert calibrator.predict_proba(margin(moved), moved)[:, 1].min() > 0.5  # A warning is an error here.


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
def test_logits_that_are_all_alike_may_differ_by_rounding():
    features = np.float32(np.random.default_rng(0).normal(size=(600, 40)))
    labels = np.arange(600) % 3
    calibrator = adats_jax.fit(np.full((600, 3), -1.0986123), labels, features)
    rounded_otherwise = np.tile([-1.0986, -1.0985, -1.0987], (600, 1))
    assert not calibrator.monitor(rounded_otherwise, features).features_broken
