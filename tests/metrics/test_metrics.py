"""Every metric, against formulas and published figures."""

import functools

import jax
import numpy as np
import pytest
from sklearn.metrics import log_loss

import adats_jax
from adats_jax import metrics
from tests.classifiers import SHARED, needs_shared
from tests.metrics.formulas import EXPECTED, LABELS, LOGITS, PROBABILITIES, area


def test_evaluate_matches_float64_formulas():
    scores = adats_jax.evaluate(PROBABILITIES, LABELS)
    assert scores.keys() - EXPECTED.keys() == {"smooth_ece"}
    assert {name: scores[name] for name in EXPECTED} == pytest.approx(EXPECTED, abs=2e-6)


@pytest.mark.parametrize("name", [*EXPECTED, "aurra_dempster_shafer"])
def test_masked_rows_count_for_nothing_under_jit_and_vmap(name):
    values, expected = PROBABILITIES, EXPECTED.get(name)
    if expected is None:
        values, expected = LOGITS, area(-4 / (4 + np.exp(LOGITS.astype(np.float64)).sum(axis=1)))
    junk, junk_labels, real = np.full((40, 4), np.nan, np.float32), np.full(40, -100), np.arange(640) < 600
    batch = np.stack([np.r_[values, junk], np.r_[junk, values]])
    labels = np.stack([np.r_[LABELS, junk_labels], np.r_[junk_labels, LABELS]])
    result = jax.jit(jax.vmap(getattr(metrics, name)))(batch, labels, np.stack([real, real[::-1]]))
    np.testing.assert_allclose(result, [expected] * 2, atol=2e-6)


def test_evaluate_gives_what_the_metrics_give_with_weights():
    weights = np.random.default_rng(0).lognormal(size=600).astype(np.float32)
    for name, score in adats_jax.evaluate(PROBABILITIES, LABELS, sample_weight=weights).items():
        assert jax.jit(getattr(metrics, name))(PROBABILITIES, LABELS, weights=weights) == pytest.approx(score, abs=2e-6)
    assert metrics.nll(PROBABILITIES, LABELS, weights=weights) == pytest.approx(
        log_loss(LABELS, PROBABILITIES, sample_weight=weights)
    )


def test_probabilities_of_exactly_one_and_zero():
    scores = adats_jax.evaluate([[0.96, 0.04], [1, 0]], [0, 1])
    assert (scores["ece"], scores["brier"]) == pytest.approx((0.48, 1.0016), abs=1e-6)
    assert scores["nll"] == pytest.approx(-(np.log(0.96) + np.log(metrics.PROBABILITY_FLOOR)) / 2)
    assert np.isfinite(list(scores.values())).all()


def test_one_column_is_the_probability_of_class_one():
    scores = adats_jax.evaluate([0.02, 0.01, 0.03], [1, 1, 1])
    assert (scores["accuracy"], scores["ece"]) == pytest.approx((0, 0.98))
    assert scores == adats_jax.evaluate([[0.98, 0.02], [0.99, 0.01], [0.97, 0.03]], [1, 1, 1])


def test_classes_come_from_the_columns():
    assert adats_jax.evaluate([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], [2, 2])["ece"] == pytest.approx(0.55)


@pytest.mark.slow
def test_a_set_of_many_chunks_scores_as_its_parts_do(monkeypatch):
    monkeypatch.setattr("adats_jax.runtime.chunks._BULK_CHUNK_VALUES", 1000)
    many = functools.partial(np.repeat, repeats=15, axis=0)
    scores = adats_jax.evaluate(many(PROBABILITIES), many(LABELS))
    for name in ("accuracy", "nll", "brier", "ece", "ada_ece", "classwise_ece"):
        assert scores[name] == pytest.approx(EXPECTED[name], abs=2e-6)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(
    ("name", "ece"), [("densenet40-cifar10", 5.50), ("resnet110-cifar100", 18.48), ("resnet50-birds", 1.42)]
)
def test_published_figures(adats, name, ece):
    status, output, _ = adats("evaluate", SHARED / "predictions" / f"{name}.csv", "--bins", 10)
    assert status == 0
    assert ["ECE", f"{ece:.2f}%"] in [line.split() for line in output.splitlines()]
