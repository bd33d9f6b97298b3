"""Notes on rows that are well formed, but may not be what was meant."""

import numpy as np
import pytest

import adats_jax


@pytest.mark.filterwarnings("error:The logits predict these labels no better than chance")
def test_a_few_positives_cannot_show_that_a_fair_classifier_is_like_chance():
    rng = np.random.default_rng(0)
    labels = np.arange(200) < 4
    calibrator = adats_jax.fit(rng.normal(size=200) + labels - 4, labels, method="temperature")
    assert "no better than chance" not in str(calibrator.summary)
