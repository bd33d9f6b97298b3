import jax
import numpy as np
import onnxruntime
import pytest
from scipy.special import softmax
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import adats_jax
from tests.classifiers import CLASSES, ROOT, fitted, nll, outputs, shifted

BASELINES = ("vector", "dirichlet", "isotonic", "ets", "pts")
TEST = outputs(1, rows=300)
every_baseline = pytest.mark.parametrize("method", BASELINES)


@every_baseline
@pytest.mark.slow
def test_a_baseline_is_a_calibrator_like_any_other(method, tmp_path):
    calibrator, logits = fitted(method), TEST.logits.copy()
    logits[::3, 1] = -np.inf
    expected = calibrator.predict_proba(logits)
    assert (expected[::3, 1] == 0).all()
    assert calibrator.keeps_class == (method in ("ets", "pts"))
    assert not calibrator.keeps_class or (expected.argmax(axis=1) == logits.argmax(axis=1)).all()
    np.testing.assert_allclose(expected.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(calibrator.predict_proba(logits - 7), expected, atol=1e-4)
    np.testing.assert_allclose(jax.jit(lambda one: one.predict_proba(logits))(calibrator), expected, atol=1e-4)
    calibrator.save(tmp_path / "model.adats")
    np.testing.assert_array_equal(adats_jax.load(tmp_path / "model.adats").predict_proba(logits), expected)
    calibrator.export_onnx(tmp_path / "model.onnx", coverage=0.9)
    served, _, sets = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"logits": logits})
    np.testing.assert_allclose(served, expected, atol=1e-4)
    assert (sets != calibrator.predict_set(logits, coverage=0.9)).sum() <= 2  # Isotonic steps tie with the threshold.


@every_baseline
def test_its_sets_cover_and_it_adapts(method):
    calibrator, many = fitted(method), outputs(2, rows=4000)
    covered = calibrator.predict_set(many.logits, coverage=0.9)[np.arange(4000), many.labels]
    assert covered.mean() == pytest.approx(0.9, abs=0.025)
    moved = shifted(many)
    assert nll(calibrator.adapt(moved.logits, labels=moved.labels), moved) < 0.9 * nll(calibrator, moved)


# Each spoils the logits in a way that only the method can undo.
DISTORTIONS = {
    "vector": lambda logits, _: logits + np.float32([4, 0, -4, 0]),
    "dirichlet": lambda logits, _: logits + 0.8 * np.roll(logits, 1, axis=1),
    "isotonic": lambda logits, _: logits + np.float32([4, 0, -4, 0]),
    "ets": lambda logits, rng: np.where(rng.random((len(logits), 1)) < 0.3, np.roll(logits, 1, axis=0), logits),
    "pts": lambda logits, _: logits * np.ptp(logits, axis=1, keepdims=True) ** 2,
}


@every_baseline
def test_it_beats_one_temperature_where_it_should(method):
    rng = np.random.default_rng(0)
    calibration, test = (
        one._replace(logits=DISTORTIONS[method](one.logits, rng), features=None)
        for one in (outputs(3), outputs(4, 4000))
    )
    ours, plain = (nll(adats_jax.fit(*calibration, method=name), test) for name in (method, "temperature"))
    assert ours < 0.99 * plain


def test_two_classes_give_scikit_learns_platt_and_isotonic():
    rows = outputs(rows=3000)
    score, labels = rows.logits[:, 0] - rows.logits[:, 1:].max(axis=1) + 3, rows.labels == 0
    score = np.round(score * 64) / 64  # Our isotonic regression ties scores that are closer than half this.
    platt = LogisticRegression(C=1e6).fit(score[:, None], labels).predict_proba(score[:, None])[:, 1]
    isotonic = IsotonicRegression().fit_transform(score, labels)
    for method, expected in {"vector": platt, "isotonic": isotonic}.items():
        assert np.abs(adats_jax.fit(score, labels, method=method).predict_proba(score)[:, 1] - expected).mean() < 2e-3


@pytest.mark.parametrize("method", ["vector", "isotonic"])
def test_weights_move_the_fit(method):
    logits, labels, _ = outputs()
    weighted = adats_jax.fit(logits, labels, method=method, sample_weight=np.where(labels == 0, 5, 1))
    shares = [one.predict_proba(TEST.logits)[:, 0].mean() for one in (fitted(method), weighted)]
    assert shares[1] > shares[0] + 0.1


@pytest.mark.slow
@every_baseline
def test_a_class_without_rows_and_zeros_give_finite_losses(method):
    logits, labels, _ = outputs(rows=200)
    rounded = np.round(softmax(logits, axis=1), 1)
    rounded, kept = rounded / rounded.sum(axis=1, keepdims=True), labels < CLASSES - 1
    calibrator = adats_jax.fit(probabilities=rounded[kept], labels=labels[kept], method=method)
    assert calibrator.predict_proba(probabilities=rounded).min() > 0


@pytest.mark.filterwarnings("ignore:.*no better than chance")
def test_most_baselines_run_only_when_named_and_all_have_a_limit():
    methods = {row["method"] for row in adats_jax.compare(outputs(rows=200)._asdict(), TEST._asdict()).rows}
    assert {"adats", "auto"} <= methods
    assert methods & set(BASELINES) == {"vector"}
    with pytest.raises(adats_jax.InputError, match="up to 1,024 classes"):
        adats_jax.fit(np.random.default_rng(0).normal(size=(60, 1025)), np.arange(60), method="dirichlet")


@every_baseline
def test_stored_baselines_still_open(method):
    """These files stand for what users have stored. They must never be written again."""
    folder = ROOT / "tests/fixtures/baselines-3"
    with np.load(folder / "expected.npz") as expected:
        probabilities = adats_jax.load(folder / f"{method}.adats").predict_proba(expected["logits"])
        np.testing.assert_allclose(probabilities, expected[method], atol=1e-4)


@pytest.mark.parametrize("method", ["vector", "dirichlet", "isotonic"])
def test_a_class_without_calibration_rows_is_named(method):
    logits, labels, _ = outputs()
    with pytest.warns(adats_jax.CalibrationWarning, match="no calibration rows of class d"):
        calibrator = adats_jax.fit(logits[labels < 3], labels[labels < 3], method=method, class_names=list("abcd"))
    assert "hardly ever predict" in str(calibrator.summary)
