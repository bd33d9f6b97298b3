import jax
import numpy as np
import pytest

import adats_jax
from adats_jax import metrics
from adats_jax.evaluation.score_table import score_confidences
from tests.metrics.formulas import CONFIDENCE, CORRECT, LABELS, PROBABILITIES, width_bins


def test_reliability_bins_and_contributions_follow_each_bin():
    bins = jax.jit(metrics.reliability_bins)(PROBABILITIES, LABELS)
    contributions = jax.jit(metrics.contributions)(PROBABILITIES, LABELS)
    for index, rows in zip(np.flatnonzero(bins.count), width_bins(CONFIDENCE), strict=True):
        expected = len(rows), CONFIDENCE[rows].mean(), CORRECT[rows].mean()
        assert [float(part[index]) for part in bins] == pytest.approx(expected, abs=1e-6)
        np.testing.assert_allclose(np.asarray(contributions)[rows], CONFIDENCE[rows] - CORRECT[rows].mean(), atol=1e-6)


def test_a_confidence_on_an_edge_belongs_to_the_bin_below():
    assert adats_jax.evaluate([[0.6, 0.4], [0.55, 0.45]], [0, 1])["ece"] == pytest.approx(0.075)


def test_tied_rows_share_a_bin_and_their_mean_accuracy():
    confidence = np.array([1, 1, 1, 0.6])
    for correct in ([1, 1, 0, 1], [0, 1, 1, 1]):
        scores = score_confidences(confidence, np.array(correct, bool), bins=4)
        assert scores["ada_ece"] == pytest.approx(0.75 / 3 + 0.25 * 0.4)
        assert scores["aurra_confidence"] == pytest.approx((3 * 2 / 3 + 0.75) / 4)
