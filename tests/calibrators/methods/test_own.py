import json

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import adats_jax
from adats_jax.calibrators.scaling import Scaler, Scaling, weights_record
from tests.classifiers import CLASSES, outputs

CLEAN, TEST = outputs(), outputs(1, rows=4000)


def probe(logits, labels, features):
    model = LogisticRegression().fit(features, labels)
    return lambda logits, features: model.predict_proba(features)


def memoriser(logits, labels, features):
    """Certain and right on the rows that it was fitted on, so only folds give it honest thresholds."""
    model = KNeighborsClassifier(30, weights="distance").fit(features, labels)
    return lambda logits, features: model.predict_proba(features)


def fitted_with(function, **options):
    adats_jax.register_method("mine", function)
    return adats_jax.fit(*CLEAN, method="mine", **options)


def test_the_probabilities_are_the_functions_own_and_the_summary_counts_its_changes():
    calibrator, expected = fitted_with(probe), probe(*CLEAN)(None, TEST.features)
    np.testing.assert_allclose(calibrator.predict_proba(TEST.logits, TEST.features), expected, atol=1e-5)
    changed = (probe(*CLEAN)(None, CLEAN.features).argmax(axis=1) != CLEAN.logits.argmax(axis=1)).sum()
    assert not calibrator.keeps_class
    assert calibrator.summary.changed == pytest.approx(changed, rel=0.15)


def test_one_reused_estimator_ends_fitted_on_all_rows():
    model = LogisticRegression()

    def reusing(logits, labels, features):
        model.fit(features, labels)
        return lambda logits, features: model.predict_proba(features)

    served = fitted_with(reusing).predict_proba(TEST.logits, TEST.features)
    np.testing.assert_allclose(served, probe(*CLEAN)(None, TEST.features), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda logits, _: Scaling(np.full(len(logits), np.nan)), "not finite and above 0"),
        (lambda logits, _: Scaling(np.full(len(logits), -2.0)), "not finite and above 0"),
        (lambda logits, _: Scaling(np.ones((len(logits), 1))), r"the shape \(rows,\)"),
        (lambda logits, _: Scaling(np.ones(len(logits)), logits), "keeps_class must be False"),
        (lambda _, features: Scaling(features[:, 0]), "got no features.*uses_features"),
    ],
)
def test_a_broken_scaler_is_named(call, message, monkeypatch):
    monkeypatch.setattr(Scaler, "kinds", {})

    @weights_record
    class Broken(Scaler, kind="broken"):
        def __call__(self, logits, features, key=None):
            return call(logits, features)

    with pytest.raises(adats_jax.InputError, match=message):
        fitted_with(lambda *_: Broken())


def test_sets_and_thresholds_come_from_folds():
    calibrator = fitted_with(memoriser)
    sets = calibrator.predict_set(TEST.logits, TEST.features, coverage=0.95)
    assert sets[np.arange(4000), TEST.labels].mean() == pytest.approx(0.95, abs=0.02)
    accepted = calibrator.accept(TEST.logits, TEST.features, accuracy=0.85)
    is_right = calibrator.predict_proba(TEST.logits, TEST.features).argmax(axis=1) == TEST.labels
    assert accepted.mean() > 0.4
    assert is_right[accepted].mean() > 0.85


def test_weights_are_passed_on_or_missed_aloud():
    def prior(logits, labels, features, sample_weight=None):
        shares = np.bincount(labels, sample_weight)
        return lambda logits, features: np.tile(shares / shares.sum(), (len(logits), 1))

    weights = np.where(CLEAN.labels == 0, 9, 1)
    assert fitted_with(prior, sample_weight=weights).predict_proba(TEST.logits, TEST.features)[0, 0] > 0.7
    with pytest.warns(adats_jax.CalibrationWarning, match="takes no sample_weight"):
        fitted_with(probe, sample_weight=weights)


def test_only_a_function_in_jax_runs_under_jit_and_none_is_saved(tmp_path):
    halved = fitted_with(lambda *_: lambda logits, _: jax.nn.softmax(logits / 2))
    served = jax.jit(halved.predict_proba)(TEST.logits, TEST.features)
    np.testing.assert_allclose(served, softmax(TEST.logits / 2, axis=1), atol=1e-6)
    with pytest.raises(adats_jax.InputError, match="must be written in jax.numpy"):
        jax.jit(fitted_with(probe).predict_proba)(TEST.logits, TEST.features)
    with pytest.raises(adats_jax.InputError, match="Scaler"):
        halved.save(tmp_path / "model.adats")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logits, labels: None, r"must be a function of \(logits, labels, features\)"),
        (lambda *_: 1 / 0, r"mine could not be fitted \(ZeroDivisionError at .*test_own.py"),
        (lambda *_: lambda *_: 1 / 0, r"mine could not predict \(ZeroDivisionError"),
        (lambda *_: None, r"must return a function of \(logits, features\)"),
        (lambda *_: lambda logits: logits, r"must return a function of \(logits, features\)"),
        (lambda *_: lambda logits, _: logits, "must give probabilities"),
        (lambda *_: lambda logits, _: np.full(logits.shape, np.nan), "NaN"),
        (lambda *_: lambda logits, _: np.full((len(logits), CLASSES + 1), 0.2), r"but gave \(\d+, 5\)"),
    ],
)
def test_a_broken_contract_is_named(function, message):
    with pytest.raises(adats_jax.InputError, match=message):
        fitted_with(function)


@pytest.mark.parametrize("name", ["adats", "none", "two words", "a:b"])
def test_a_name_must_be_free_and_plain(name):
    with pytest.raises(adats_jax.InputError, match="name"):
        adats_jax.register_method(name, probe)


def test_the_command_takes_an_import_path_and_reports_the_methods_own_decisions(adats, tmp_path):
    for name, rows in {"calibration": CLEAN, "test": TEST}.items():
        np.savez(tmp_path / name, **rows._asdict())
    path = f"{__name__}:probe"
    status, output, _ = adats("compare", *sorted(tmp_path.glob("*.npz")), "--methods", path, "--json")
    rows = {row["method"]: row for row in json.loads(output)["rows"]}
    assert status == 0
    assert rows[path]["coverage"] == pytest.approx(0.95, abs=0.02)
    assert rows[path]["set_size"] < 0.9 * rows["temperature"]["set_size"]
    assert rows[path]["share_kept"] > rows["temperature"]["share_kept"]


def test_export_translates_a_power_and_names_the_line_that_it_cannot(tmp_path):
    def cubed(logits, _):
        return jax.nn.softmax(logits**3)

    def sorting(logits, _):
        return jax.nn.softmax(logits / (1 + jnp.abs(jnp.sort(logits)[:, :1])))

    calibrator = fitted_with(lambda *_: cubed)
    calibrator.export_onnx(tmp_path / "a.onnx")
    rows = {"logits": TEST.logits, "features": TEST.features}
    (served,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["probabilities"], rows)
    np.testing.assert_allclose(served, calibrator.predict_proba(**rows), atol=1e-4)
    with pytest.raises(adats_jax.InputError, match=r"comes from .*test_own.py:\d+.*sorting"):
        fitted_with(lambda *_: sorting).export_onnx(tmp_path / "b.onnx")
