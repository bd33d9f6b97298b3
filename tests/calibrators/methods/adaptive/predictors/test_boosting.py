"""Trees do not learn what held only for a while."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import adats_jax
from tests.classifiers import SHARED, log_loss_of, needs_shared
from tests.populations import inputs

pytestmark = pytest.mark.slow


def test_a_date_under_another_name_teaches_no_passing_effect():
    def two_months(seed, first_day):
        rng = np.random.default_rng(seed)
        day = np.sort(rng.uniform(first_day, first_day + 60, 3000))
        columns = rng.normal(size=(3000, 3))
        passing = np.random.default_rng(seed + 50).normal(size=200)[day.astype(int) // 2]
        labels = rng.random(3000) < expit(1.5 * columns[:, 0] + passing)
        return 1.5 * columns[:, 0], labels, pd.DataFrame(np.c_[columns, day], columns=[*"abcx"])

    for seed in range(3):
        margins, labels, table = two_months(seed + 10, first_day=60)
        calibrated = adats_jax.fit(*two_months(seed, first_day=0)).predict_proba(margins, table)
        assert log_loss_of(calibrated, labels) < 1.015 * log_loss_of(expit(margins), labels)


@needs_shared
def test_a_price_that_drifts_is_not_read_as_the_date():
    seen, later = (
        dict(np.load(SHARED / "streams/electricity-lgbm" / name)) for name in ("calibration.npz", "stream.npz")
    )
    later = {name: values[:8000] for name, values in later.items()}
    fits = (adats_jax.fit(**inputs(seen), labels=seen["labels"], method=method) for method in ("auto", "temperature"))
    after, before = (log_loss_of(one.predict_proba(**inputs(later)), later["labels"]) for one in fits)
    assert after < 0.97 * before
