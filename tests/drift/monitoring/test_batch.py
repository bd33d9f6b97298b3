import numpy as np
import pytest

import adats_jax
from tests.classifiers import ROOT, fitted
from tests.drift.drifted_rows import TEST


def test_weights_act_as_repeats_and_zero_leaves_a_row_out():
    calibrator, weights = fitted("auto"), np.array([3, 1, 1, 0])[TEST.labels]
    drift = calibrator.monitor(TEST.logits, TEST.features, sample_weight=weights)
    assert (drift.kind, drift.rows) == ("classes", np.count_nonzero(weights))
    np.testing.assert_allclose(drift.class_shares, np.bincount(TEST.labels, weights) / weights.sum(), atol=0.05)
    adapted = calibrator.adapt(TEST.logits, TEST.features, sample_weight=weights)
    before, after = (
        adats_jax.evaluate(one.predict_proba(TEST.logits, TEST.features), TEST.labels, sample_weight=weights)["nll"]
        for one in (calibrator, adapted)
    )
    assert after < 0.85 * before
    with pytest.raises(adats_jax.InputError, match="10 rows with a weight above 0 are too few"):
        calibrator.monitor(TEST.logits, sample_weight=np.arange(3000) < 10)


def test_a_long_stream_is_sampled_evenly(monkeypatch):
    monkeypatch.setattr("adats_jax.drift.monitoring.batch.MAX_ROWS", 1000)
    monkeypatch.setattr("adats_jax.runtime.chunks._HOST_CHUNK_VALUES", 2000)
    order = np.argsort(TEST.labels)
    drift = fitted("adats").monitor(TEST.logits[order], TEST.features[order])
    assert (drift.kind, drift.rows) == ("none", 3000)


def test_too_few_rows_and_old_files_get_a_clear_message():
    with pytest.raises(adats_jax.InputError, match="20 rows are too few"):
        fitted("adats").adapt(TEST.logits[:20], TEST.features[:20])
    old = adats_jax.load(ROOT / "tests/fixtures/calibrators-1/adats.adats")
    for call in (old.monitor, old.adapt, old.novelty, old.predict_set, old.accept):
        with pytest.raises(adats_jax.InputError, match="fit it again"):
            call(TEST.logits, TEST.features)
