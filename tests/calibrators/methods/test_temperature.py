import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import adats_jax
from tests.classifiers import ROWS, SHARED, fit, needs_shared, outputs

CLEAN, TEST = outputs(), outputs(1, rows=3000)


@pytest.mark.parametrize("factor", [1, 100, 0.01, 1e-6])
def test_temperature_finds_the_minimum_at_any_scale(factor):
    def loss(temperature):
        return -log_softmax(CLEAN.logits.astype(np.float64) / temperature, axis=1)[np.arange(ROWS), CLEAN.labels].mean()

    expected = minimize_scalar(loss, bounds=(0.5, 10), options={"xatol": 1e-8}).x
    calibrator = fit(CLEAN.logits * factor, CLEAN.labels, method="temperature")
    assert calibrator.summary.temperature == pytest.approx(expected * factor, rel=1e-5)


@pytest.mark.slow
@needs_shared
def test_a_real_classifier_at_three_scales():
    data = dict(np.load(SHARED / "outputs" / "cifar10-resnet56" / "calibration.npz"))
    results = []
    for factor in (1, 100, 0.01):
        calibrator = fit(data["logits"] * factor, data["labels"], data["features"])
        assert calibrator.summary.temperature == pytest.approx(2.4199 * factor, rel=1e-4)
        results.append(calibrator.predict_proba(data["logits"] * factor, data["features"]))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "bins"), [(1, 15), (0.2, 15), (3, 200), (30, 15)])
def test_temperature_ece_is_the_best_of_its_grid(factor, bins):
    grid, logits = np.arange(1, 101) / 10, CLEAN.logits * factor
    each = (softmax(logits / np.float32(value), axis=1) for value in grid)
    errors = [adats_jax.evaluate(one, CLEAN.labels, bins)["ece"] for one in each]
    assert fit(logits, CLEAN.labels, None, "temperature-ece", bins=bins).summary.temperature == grid[np.argmin(errors)]
