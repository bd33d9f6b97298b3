import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from tests.classifiers import fit, fitted
from tests.drift.drifted_rows import RNG, TEST


def test_novelty_is_uniform_on_ordinary_rows_and_high_on_strangers():
    calibrator, strangers = fitted("temperature"), 2.5 * RNG.normal(size=(300, 12))
    for features in (TEST.features, None):
        assert stats.kstest(calibrator.novelty(TEST.logits, features), "uniform").statistic < 0.06
    probabilities = np.exp(TEST.logits) / np.exp(TEST.logits).sum(axis=1, keepdims=True)
    assert stats.kstest(calibrator.novelty(probabilities=probabilities), "uniform").statistic < 0.06
    mixed = TEST.logits[:1500], np.r_[strangers, TEST.features[300:1500]]
    assert roc_auc_score(np.arange(1500) < 300, jax.jit(calibrator.novelty)(*mixed)) > 0.95
    assert calibrator.monitor(*mixed).novel_share == pytest.approx(0.2, abs=0.05)


def test_one_binary_logit_is_as_novel_on_either_side():
    rng = np.random.default_rng(0)
    margins = rng.normal(0, 2.5, 3000)
    labels, sure = rng.random(3000) < expit(margins), np.float32([-4, 4, -0.1])
    for form in (lambda z: z, lambda z: np.c_[0 * z, z]):
        low, high, unsure = fit(form(margins), labels, method="temperature").novelty(form(sure))
        assert low == pytest.approx(high, abs=0.01)
        assert high < 0.2
        assert unsure > 0.9
