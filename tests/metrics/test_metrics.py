import functools

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import brier_score_loss, log_loss

import adats_jax
from adats_jax import metrics
from adats_jax.evaluation.score_table import score_confidences
from tests.classifiers import SHARED, needs_shared, outputs

LOGITS, LABELS, _ = outputs(rows=600)
PROBABILITIES = softmax(LOGITS / 2, axis=1)
CONFIDENCE, CORRECT = PROBABILITIES.max(axis=1).astype(np.float64), PROBABILITIES.argmax(axis=1) == LABELS


def width_bins(values):
    index = np.clip(np.ceil(values * 15) - 1, 0, 14)
    return [np.flatnonzero(index == bin) for bin in np.unique(index)]


def gaps(values, hits, groups):
    return [(len(rows) / len(values), abs(values[rows].mean() - hits[rows].mean())) for rows in groups]


def binned_error(values, hits, groups):
    return sum(share * gap for share, gap in gaps(values, hits, groups))


def area(certainty):
    return np.mean(np.cumsum(CORRECT[np.argsort(-certainty)]) / np.arange(1, len(CORRECT) + 1))


COLUMNS = PROBABILITIES.astype(np.float64).T
EXPECTED = {
    "accuracy": CORRECT.mean(),
    "nll": log_loss(LABELS, PROBABILITIES),
    "brier": brier_score_loss(LABELS, PROBABILITIES),
    "ece": binned_error(CONFIDENCE, CORRECT, width_bins(CONFIDENCE)),
    "ada_ece": binned_error(CONFIDENCE, CORRECT, np.split(np.argsort(CONFIDENCE), 15)),
    "max_calibration_error": max(gap for _, gap in gaps(CONFIDENCE, CORRECT, width_bins(CONFIDENCE))),
    "classwise_ece": np.mean([binned_error(p, k == LABELS, width_bins(p)) for k, p in enumerate(COLUMNS)]),
    "aurra_confidence": area(CONFIDENCE),
    "aurra_entropy": area(-entropy(COLUMNS)),
}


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


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(metrics.__all__) - {"PROBABILITY_FLOOR", "ReliabilityBins"}))
def test_sharded_and_weighted_rows_give_the_unsharded_result(name):
    metric, weights = getattr(metrics, name), np.float32(np.arange(600) % 3)
    by_rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    rows = (PROBABILITIES[:, 1], np.int32(LABELS == 1)) if "binary" in metric.__module__ else (PROBABILITIES, LABELS)
    probabilities, labels, sharded_weights = jax.device_put((*rows, weights), by_rows)
    found = jax.jit(metric)(probabilities, labels, weights=sharded_weights)
    expected = jax.jit(metric)(*rows, weights=weights)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)


def test_only_the_probabilities_need_be_sharded():
    by_rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    assert jax.jit(metrics.ece)(jax.device_put(PROBABILITIES, by_rows), LABELS) == pytest.approx(
        EXPECTED["ece"], abs=2e-6
    )


def test_evaluate_gives_what_the_metrics_give_with_weights():
    weights = np.random.default_rng(0).lognormal(size=600).astype(np.float32)
    for name, score in adats_jax.evaluate(PROBABILITIES, LABELS, sample_weight=weights).items():
        assert jax.jit(getattr(metrics, name))(PROBABILITIES, LABELS, weights=weights) == pytest.approx(score, abs=2e-6)
    assert metrics.nll(PROBABILITIES, LABELS, weights=weights) == pytest.approx(
        log_loss(LABELS, PROBABILITIES, sample_weight=weights)
    )


def test_reliability_bins_and_contributions_follow_each_bin():
    bins = jax.jit(metrics.reliability_bins)(PROBABILITIES, LABELS)
    contributions = jax.jit(metrics.contributions)(PROBABILITIES, LABELS)
    for index, rows in zip(np.flatnonzero(bins.count), width_bins(CONFIDENCE), strict=True):
        expected = len(rows), CONFIDENCE[rows].mean(), CORRECT[rows].mean()
        assert [float(part[index]) for part in bins] == pytest.approx(expected, abs=1e-6)
        np.testing.assert_allclose(np.asarray(contributions)[rows], CONFIDENCE[rows] - CORRECT[rows].mean(), atol=1e-6)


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


def test_a_confidence_on_an_edge_belongs_to_the_bin_below():
    assert adats_jax.evaluate([[0.6, 0.4], [0.55, 0.45]], [0, 1])["ece"] == pytest.approx(0.075)


def test_tied_rows_share_a_bin_and_their_mean_accuracy():
    confidence = np.array([1, 1, 1, 0.6])
    for correct in ([1, 1, 0, 1], [0, 1, 1, 1]):
        scores = score_confidences(confidence, np.array(correct, bool), bins=4)
        assert scores["ada_ece"] == pytest.approx(0.75 / 3 + 0.25 * 0.4)
        assert scores["aurra_confidence"] == pytest.approx((3 * 2 / 3 + 0.75) / 4)


@pytest.mark.slow
def test_twenty_million_rows_do_not_saturate_float32():
    rows = 20_000_000
    probabilities, labels = np.tile(np.float32([0.9, 0.1]), (rows, 1)), (np.arange(rows, dtype=np.int32) % 5 == 0) * 1
    assert jax.jit(metrics.ece)(probabilities, labels) == pytest.approx(0.1, abs=1e-5)
    assert jax.jit(metrics.accuracy)(probabilities, labels) == pytest.approx(0.8, abs=1e-5)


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


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(metrics.__all__) - {"PROBABILITY_FLOOR", "ReliabilityBins"}))
def test_a_tpu_gets_no_scatter_and_the_same_result(name, monkeypatch):
    metric = getattr(metrics, name)
    rows = (PROBABILITIES[:, 1], np.int32(LABELS == 1)) if "binary" in metric.__module__ else (PROBABILITIES, LABELS)
    assert "stablehlo.scatter" not in jax.jit(metric).trace(*rows).lower(lowering_platforms=("tpu",)).as_text()
    expected = jax.jit(metric)(*rows)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, tpu, default: tpu(*arguments))
    found = jax.jit(lambda *rows: metric(*rows))(*rows)  # A new function, so that it is traced again.
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)
