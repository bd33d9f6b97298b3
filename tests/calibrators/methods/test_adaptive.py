"""The predictors of `adats`, against the plain formulas."""

import numpy as np
import pytest
from scipy import optimize, spatial, special, stats

import adats_jax
from adats_jax.calibrators.methods.adaptive import neighbourhood
from adats_jax.calibrators.methods.adaptive.gaussians import fit_gaussians, one_hot
from adats_jax.numerics import kernel_ridge
from adats_jax.numerics.matching import matching_factor
from adats_jax.numerics.projection import fit_projection
from tests.classifiers import fit, nll, outputs

LOGITS, LABELS, POINTS = outputs(rows=120)
PROBABILITIES, HOT = special.softmax(LOGITS, axis=1), one_hot(LABELS[:, None], 4)
GROUPS, WEIGHTS = np.r_[np.arange(60), 60 + np.arange(60) // 3], np.float32(1 + np.arange(120) % 3)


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


def test_each_rows_neighbourhood_is_that_of_a_fit_without_its_group():
    copy = POINTS + np.float32(0.1)
    model, predictors = neighbourhood.fit_neighbourhood([POINTS, copy], HOT, PROBABILITIES, WEIGHTS, GROUPS, 256)
    targets = HOT - PROBABILITIES

    def expected(query, others):
        distances, among = (
            spatial.distance.cdist(one, POINTS[others], "sqeuclidean") for one in (query[None], POINTS[others])
        )
        votes = special.softmax(-distances * model.inverse_vote_width + np.log(WEIGHTS[others])) @ HOT[others]
        gram = np.exp(-among * model.inverse_kernel_width) + np.diag(kernel_ridge._RIDGE / WEIGHTS[others])
        return np.r_[
            np.log(votes[0] + neighbourhood._VOTE_FLOOR),
            np.exp(-distances[0] * model.inverse_kernel_width) @ np.linalg.solve(gram, targets[others]),
        ]

    for row in (0, 59, 60, 119):
        for points, found in zip((POINTS, copy), predictors, strict=True):
            np.testing.assert_allclose(
                np.hstack(list(found.values()))[row], expected(points[row], GROUPS[row] != GROUPS), atol=0.01
            )
    np.testing.assert_allclose(
        np.hstack(list(model.predictors(copy, 4).values()))[0], expected(copy[0], GROUPS >= 0), atol=0.01
    )


def test_a_group_larger_than_the_landmarks_is_left_out_exactly():
    kernel = np.float32(np.exp(-spatial.distance.cdist(POINTS, POINTS[:8], "sqeuclidean") / 20))
    groups, weights = np.arange(120) // 40, np.ones(120, "f4")
    _, (left_out,) = kernel_ridge.fit_ridge([kernel], HOT, weights, groups)
    coefficients, _ = kernel_ridge.fit_ridge([kernel[:80]], HOT[:80], weights[:80], groups[:80])
    np.testing.assert_allclose(left_out[80:], kernel[80:] @ coefficients, atol=1e-4)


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
    assert nll(fit(*chessboard(0), "adats-fused"), chessboard(1)) < 0.25 * baseline


def test_a_calibrator_stops_growing_with_the_rows(monkeypatch):
    monkeypatch.setattr(neighbourhood, "_MAX_LANDMARKS", 256)
    monkeypatch.setattr(kernel_ridge, "LANDMARKS", 256)
    scalers = [adats_jax.fit(*outputs(rows=rows))._state.scaler for rows in (600, 2400)]
    assert [scaler.neighbourhood.labels.shape for scaler in scalers] == [(256, 4)] * 2


def test_the_rows_decide_the_components_and_padding_does_not():
    features = np.random.default_rng(0).normal(size=(270, 200)).astype(np.float32)
    assert fit_projection(features, np.random.default_rng(0)).basis.shape == (200, 270 // 8)
