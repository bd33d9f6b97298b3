import functools

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import adats_jax
from adats_jax.calibrators import preparing
from adats_jax.calibrators.class_sampling import sample_rows
from tests.populations import down_sampled, draws

pytestmark = pytest.mark.filterwarnings("error::adats_jax.CalibrationWarning")
ROWS, NEW = draws(down_sampled, 20_000, 2)


@functools.cache
def fit(method):
    return adats_jax.fit(**ROWS, method=method)


def mean(calibrator):
    return calibrator.predict_proba(NEW["logits"])[:, 1].mean()


def test_a_sample_keeps_the_rare_rows_and_its_weights_restore_their_share():
    rows, factors = sample_rows(ROWS["labels"], 2, 2000, np.random.default_rng(0))
    assert len(set(rows)) == 2000
    assert ROWS["labels"][rows].sum() == ROWS["labels"].sum()
    assert np.average(ROWS["labels"][rows], weights=factors) == pytest.approx(ROWS["labels"].mean())


def test_a_fit_on_a_sample_learns_from_every_positive(monkeypatch):
    def platt(logits, labels, _):
        model = LogisticRegression().fit(logits[:, 1:], labels)
        return lambda logits, _: model.predict_proba(logits[:, 1:])

    monkeypatch.setattr(preparing, "_SAMPLE_ROWS", 2000)
    calibrator = adats_jax.fit(**ROWS, method="auto")
    assert mean(calibrator) == pytest.approx(0.021, abs=0.002)
    assert calibrator.summary.changed == pytest.approx(fit("auto").summary.changed, rel=0.1)
    assert calibrator.flag(NEW["logits"], recall=0.95).mean() < 0.8  # That takes over 60 positives.
    adats_jax.register_method("platt", platt)  # It takes no weights, so its folds must not see the sample as it is.
    assert adats_jax.fit(**ROWS, method="platt").flag(NEW["logits"], recall=0.8)[NEW["labels"] == 1].mean() > 0.8
