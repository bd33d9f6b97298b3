import numpy as np
import pytest
from scipy.special import expit

import adats_jax
from tests.evaluation.calibrated_rows import calibrated


@pytest.mark.draws
@pytest.mark.parametrize("kind", ["rare", "ties groups weights"])
def test_the_intervals_cover_the_scores_of_the_population(kind):
    rng = np.random.default_rng(0)
    said, labels, weights, units = calibrated(rng, 60_000, kind)
    said = expit(1.3 * np.log(said[:, 1] / said[:, 0]) + 0.5)
    segments = (
        whole := adats_jax.evaluate(said, labels, sample_weight=weights, groups=units, by=np.arange(60_000) // 750)
    ).pop("segments")
    for name, score in whole.items():
        low, high = np.transpose([one[f"{name}_interval"] for one in segments.values()])
        assert np.mean((low <= score) & (score <= high)) >= 0.95 - 3 * np.sqrt(0.95 * 0.05 / 80), name
        if name in ("accuracy", "nll", "observed_to_expected", "auroc"):
            assert np.mean(high - low) < 1.6 * 2 * 1.96 * np.std([one[name] for one in segments.values()]), name


@pytest.mark.slow
def test_a_segment_of_mistakes_alone_has_an_open_interval():
    low, high = adats_jax.evaluate(np.full(4, 0.1), np.ones(4), by=np.zeros(4))["segments"][0]["accuracy_interval"]
    assert low == 0
    assert high > 0.2
