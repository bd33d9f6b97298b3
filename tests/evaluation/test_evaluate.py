import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import adats_jax
from tests.classifiers import outputs

LOGITS, LABELS, _ = outputs(rows=600)
PROBABILITIES = softmax(LOGITS, axis=1)


def test_whole_weights_are_repeated_rows():
    weights = np.random.default_rng(0).integers(4, size=600)
    weighted = adats_jax.evaluate(PROBABILITIES, LABELS, sample_weight=weights)
    repeated = adats_jax.evaluate(np.repeat(PROBABILITIES, weights, axis=0), np.repeat(LABELS, weights))
    for name, score in weighted.items():
        assert score == pytest.approx(repeated[name], abs=2e-3 if "aurra" in name else 1e-6), name
    assert weighted["nll"] != pytest.approx(adats_jax.evaluate(PROBABILITIES, LABELS)["nll"], abs=1e-3)


def test_multilabel_scores_are_for_each_cell():
    probabilities, labels = expit(LOGITS.astype(float)), np.eye(4)[LABELS] + np.eye(4)[LABELS - 1]
    scores = adats_jax.evaluate(probabilities, labels, multilabel=True)
    assert scores["nll"] == pytest.approx(log_loss(labels.ravel(), probabilities.ravel()))
    assert scores["brier"] == pytest.approx(np.mean((probabilities - labels) ** 2))


def test_confidences_that_tie_in_float32_keep_their_order():
    doubt = np.linspace(1e-12, 1e-8, 10)
    correct = np.arange(10) < 5
    expected = np.mean(np.cumsum(correct) / np.arange(1, 11))
    scores = adats_jax.evaluate(np.c_[1 - doubt, doubt], 1 - correct)
    assert (scores["aurra_confidence"], scores["aurra_entropy"]) == pytest.approx((expected, expected))


def test_smooth_ece_is_the_width_at_which_smoothing_leaves_that_error():
    score = adats_jax.evaluate(softmax(LOGITS / 2.5, axis=1), LABELS)["smooth_ece"]
    confidence = softmax(LOGITS / 2.5, axis=1).max(axis=1)
    errors, grid = confidence - (LOGITS.argmax(axis=1) == LABELS), (np.arange(1000)[:, None] + 0.5) / 1000
    kernel = sum(stats.norm(centre, score).pdf(grid) for centre in (confidence, -confidence, 2 - confidence))
    assert score == pytest.approx(np.abs(kernel @ errors).mean() / 600, abs=2e-4)
