"""The predictors of `adats`, against the plain formulas."""

import numpy as np
import pytest
from scipy import optimize, spatial, special, stats

import adats_jax
from adats_jax.calibrators.methods.adaptive.base import fit_base
from adats_jax.calibrators.methods.adaptive.predictors import neighbourhood, steps
from adats_jax.calibrators.methods.adaptive.predictors.gaussians import fit_gaussians
from adats_jax.calibrators.privacy.owners import stated_owners
from adats_jax.numerics.nearest_softmax import matching_factor
from adats_jax.numerics.newton_step import newton_step
from adats_jax.numerics.projection import fit_projection
from tests.classifiers import fit, nll, outputs

LOGITS, LABELS, POINTS = outputs(rows=120)
HOT = np.eye(4, dtype="f4")[LABELS]
FOLDS = np.arange(120) // 24
WEIGHTS = np.float32(1 + np.arange(120) % 3)


def test_the_likelihood_is_that_of_class_gaussians_which_left_the_fold_out():
    folds = np.arange(120) % 2
    _, (gaussians, _) = fit_gaussians(POINTS, LABELS[:, None], np.ones(120, "f4"), folds, 4)
    points, labels = POINTS[1::2].astype(float), LABELS[1::2]
    means = np.stack([points[labels == k].sum(axis=0) / (np.sum(labels == k) + 0.5) for k in range(4)])
    scatter = (points - means[labels]).T @ (points - means[labels]) / 60 + 0.5 * means.T @ means / 60
    covariance = (60 * scatter + np.trace(scatter) * np.eye(12)) / 72
    expected = np.stack([stats.multivariate_normal(mean, covariance).logpdf(POINTS) for mean in means], axis=1)
    predictors = gaussians.predictors(POINTS)
    np.testing.assert_allclose(np.diff(predictors["likelihood"]), np.diff(expected), atol=1e-4)
    cosines = 1 - spatial.distance.cdist(
        *(one @ np.linalg.cholesky(np.linalg.inv(covariance)) for one in (POINTS, means)), "cosine"
    )
    np.testing.assert_allclose(predictors["alignment"], cosines, atol=1e-3)


def test_each_rows_votes_are_those_of_the_other_folds():
    copy = POINTS + np.float32(0.1)
    model, predictors = neighbourhood.fit_neighbourhood(
        [POINTS, copy], HOT[:, None], WEIGHTS, FOLDS, stated_owners(np.arange(120), 1)
    )

    def expected(query, others):
        distances = spatial.distance.cdist(query[None], POINTS[others], "sqeuclidean")[0]
        votes = special.softmax(-distances * model.inverse_vote_width + np.log(WEIGHTS[others])) @ HOT[others]
        return np.log(votes + neighbourhood._VOTE_FLOOR)

    for row in (0, 59, 60, 119):
        for points, found in zip((POINTS, copy), predictors, strict=True):
            np.testing.assert_allclose(found["votes"][row], expected(points[row], FOLDS[row] != FOLDS), atol=0.01)
    np.testing.assert_allclose(model.predictors(copy, 4)["votes"][0], expected(copy[0], FOLDS >= 0), atol=0.01)


def test_means_that_vote_on_a_fold_know_none_of_its_labels():
    owners = stated_owners(np.arange(120), 5)

    def votes(hot):
        return neighbourhood.fit_neighbourhood([POINTS], hot[:, None], WEIGHTS, FOLDS, owners)[1][0]["votes"]

    relabelled = np.where((FOLDS == 0)[:, None], np.roll(HOT, 1, axis=1), HOT)
    np.testing.assert_array_equal(votes(HOT)[FOLDS == 0], votes(relabelled)[FOLDS == 0])
    assert np.abs(votes(HOT) - votes(relabelled))[FOLDS == 1].max() > 0.1


def test_a_newton_step_solves_the_weighted_ridge_regression_of_the_other_folds():
    def expected(rows):
        hessian = POINTS[rows].T @ (WEIGHTS[rows, None] * POINTS[rows]) + 3 * np.eye(12)
        return np.linalg.solve(hessian, POINTS[rows].T @ HOT[rows])

    step = newton_step(POINTS, HOT, WEIGHTS[:, None], 3 * np.eye(12), FOLDS)
    np.testing.assert_allclose(step.whole, expected(FOLDS >= 0), atol=1e-5)
    np.testing.assert_allclose(step.out_of_fold(POINTS, FOLDS)[96:], POINTS[96:] @ expected(FOLDS != 4), atol=1e-4)


@pytest.mark.parametrize(("bias", "tolerance"), [(0, 0.05), (6, 0.3)])
def test_the_base_model_shrinks_a_bias_that_is_noise_and_keeps_a_large_one(bias, tolerance):
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 2, 2000)
    targets = np.eye(2, dtype="f4")[(rng.random(2000) < special.expit(truth)) * 1]
    logs = np.float32(special.log_softmax(np.c_[0 * truth, truth + bias], axis=1))
    temperature, prior = fit_base(logs[:, None], np.float32(1), targets[:, None], np.ones(2000, "f4"))
    assert temperature == pytest.approx(1, abs=0.1)
    assert np.diff(prior.bias[0]) == pytest.approx(-bias / temperature, abs=tolerance)


def test_the_matching_temperature_is_the_nearest_in_kl():
    target = special.softmax(0.5 * LOGITS + np.float32(POINTS[:, :4]), axis=1)
    for logits, wanted, factor in zip(LOGITS[:40], target, matching_factor(LOGITS, target), strict=False):
        best = optimize.minimize_scalar(lambda b: -wanted @ special.log_softmax(b * logits), bounds=(0.02, 20))  # noqa: B023
        assert factor == pytest.approx(best.x, rel=2e-3, abs=1e-3)


@pytest.mark.slow
def test_neighbours_find_what_class_gaussians_cannot():
    def chessboard(seed):
        rng = np.random.default_rng(seed)
        features = rng.uniform(-1, 1, (1500, 2))
        labels = (features[:, 0] * features[:, 1] > 0).astype(int)
        return outputs()._replace(logits=2 * labels - 1 + 2 * rng.normal(size=1500), labels=labels, features=features)

    baseline = nll(fit(*chessboard(0), "temperature"), chessboard(1))
    assert nll(fit(*chessboard(0), "auto"), chessboard(1)) < 0.25 * baseline


@pytest.mark.parametrize("store_features", [False, True])
def test_a_calibrator_stops_growing_with_the_rows(store_features, monkeypatch):
    monkeypatch.setattr(neighbourhood, "_MAX_MEANS", 100)
    monkeypatch.setattr(neighbourhood, "_MAX_ROWS", 256)
    monkeypatch.setattr(steps, "MAX_CENTRES", 100)
    for rows in (600, 2400):
        scaler = adats_jax.fit(*outputs(rows=rows), store_features=store_features).state.scaler
        assert scaler.neighbourhood.labels.shape == scaler.kernel_steps.coefficients["wide_step"].shape == (256, 4)


def test_the_rows_decide_the_components_and_padding_does_not():
    features = np.random.default_rng(0).normal(size=(270, 200)).astype(np.float32)
    assert fit_projection(features, np.random.default_rng(0)).basis.shape == (200, 270 // 8)
