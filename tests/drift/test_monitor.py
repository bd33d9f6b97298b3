"""What `monitor` says of the calibrator itself."""

import numpy as np
import pytest
from scipy.special import softmax

import adats_jax
from tests.classifiers import fitted, log_loss_of, multilabel, outputs
from tests.drift.drifted_rows import MOVED

pytestmark = pytest.mark.slow


def skewed(seed):
    rows = outputs(seed, 3000)
    kept = np.random.default_rng(seed).random(3000) < np.array([1, 0.3, 0.1, 0.05])[rows.labels]
    return rows.logits[kept], rows.features[kept]


def test_an_adaptation_is_not_stale_on_other_rows_of_the_same_kind():
    adapted = fitted("auto").adapt(*skewed(2))
    assert not any(adapted.monitor(*skewed(seed)).is_stale for seed in (3, 4, 5))


def test_what_labels_taught_is_not_stale_on_the_same_rows_without_them():
    adapted = fitted("auto").adapt(MOVED.logits, MOVED.features, labels=MOVED.labels, trust_labels=True)
    assert not adapted.monitor(MOVED.logits, MOVED.features).is_stale


def test_adapt_is_not_advised_where_it_would_take_covariate_shift_for_label_shift():
    logits, features = skewed(2)
    drift = fitted("temperature").monitor(logits, features + 0.5 * (np.arange(12) == 9))
    assert drift.kind == "inputs"
    assert not drift.features_broken
    assert "Use adapt" not in drift.advice


def test_rows_of_a_table_that_have_only_moved_keep_their_confidence():
    def segment(seed, offset, spread):
        rng = np.random.default_rng(seed)
        table = spread * rng.normal(size=(3000, 4)) + [offset, 0, 0, 2 * offset]
        logits = 2 * table[:, :3]
        return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), table

    logits, labels, table = segment(1, offset=0.5, spread=0.3)
    adapted = adats_jax.fit(*segment(0, offset=0, spread=1)).adapt(logits, table)
    truth = log_loss_of(softmax(logits, axis=1), labels)
    assert log_loss_of(adapted.predict_proba(logits, table), labels) < 1.02 * truth


@pytest.mark.parametrize("with_labels", [False, True])
def test_a_multilabel_task_is_advised_nothing_that_it_would_refuse(with_labels):
    calibrator, (logits, labels, features) = adats_jax.fit(*multilabel(), multilabel=True), multilabel(1)
    kept = (labels[:, 3] == 1) | (np.arange(1000) % 8 == 0)
    drift = calibrator.monitor(logits[kept], features[kept], labels=labels[kept] if with_labels else None)
    assert drift.kind != "none"
    assert "Fit again on new labelled rows. Until then" in drift.advice
