import json

import jax
import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score

import adats_jax
from adats_jax import metrics

RNG = np.random.default_rng(0)
TRUTH = RNG.normal(-3, 1.5, 900)
LABELS, WEIGHTS = (RNG.random(900) < expit(TRUTH)).astype(int), RNG.integers(1, 4, 900)
SAID = expit((1.7 * TRUTH + 3).round(1))  # With many ties.


def by_other_means(said, labels):
    edges = np.sort(said)[np.ceil(np.arange(1, 15) * len(said) / 15).astype(int) - 1]
    regression = LogisticRegression(C=1e12, tol=1e-10).fit(logit(said)[:, None], labels)
    return {
        "observed_to_expected": labels.sum() / said.sum(),
        "calibration_slope": regression.coef_.item(),
        "positive_ece": np.abs(np.bincount(np.searchsorted(edges, said), said - labels)).sum() / len(said),
        "auroc": roc_auc_score(labels, said),
        "average_precision": average_precision_score(labels, said),
    }


PLAIN, WEIGHTED = by_other_means(SAID, LABELS), by_other_means(SAID.repeat(WEIGHTS), LABELS.repeat(WEIGHTS))


def test_evaluate_agrees_with_scikit_learn():
    scores = adats_jax.evaluate(np.float32(SAID), LABELS)
    assert {name: scores[name] for name in PLAIN} == pytest.approx(PLAIN, rel=1e-4)


@pytest.mark.parametrize("name", PLAIN)
def test_each_score_takes_weights_and_padding_under_jit(name):
    said = np.pad(np.c_[1 - SAID, SAID], ((0, 100), (0, 0)), constant_values=np.nan)
    labels, mask, weights = np.pad(LABELS, (0, 100), constant_values=1), np.arange(1000) < 900, np.resize(WEIGHTS, 1000)
    score = jax.jit(getattr(metrics, name))(said, labels, mask, weights=weights)
    assert float(score) == pytest.approx(WEIGHTED[name], rel=1e-4)


@pytest.mark.parametrize(
    ("said", "labels", "undefined"),
    [
        ([0.1, 0.3, 0.2], [0, 0, 0], {"calibration_slope", "auroc", "average_precision"}),
        ([0.1, 0.3, 0.2], [0, 1, 0], {"calibration_slope"}),
        ([0.0, 0.0, 0.0], [0, 1, 0], {"calibration_slope", "observed_to_expected"}),
    ],
)
def test_a_score_that_the_rows_leave_undefined_is_left_out(said, labels, undefined):
    scores = adats_jax.evaluate(np.float32(said), labels)
    assert PLAIN.keys() - scores.keys() == undefined
    assert "NaN" not in json.dumps(scores)


def test_the_slope_leaves_out_probabilities_of_zero_and_one():
    scores = adats_jax.evaluate(np.float32(np.r_[SAID, 0, 1]), np.r_[LABELS, 1, 0])
    assert scores["calibration_slope"] == pytest.approx(PLAIN["calibration_slope"], rel=1e-4)
