import numpy as np
import pytest
from scipy import stats

from adats_jax.statistics.effective_size import (
    effective_size,
    errors_for_95_percent,
    running_effective_size,
    standard_error,
)

UNEQUAL = np.r_[np.arange(1000), 1000 + np.arange(1000) // 200]


def test_the_effective_size_is_kishs_over_units():
    assert effective_size(np.ones(2000), UNEQUAL) == pytest.approx(19.9, abs=0.01)
    assert effective_size(np.array([1.0, 1, 2])) == effective_size(np.ones(4), np.array([0, 1, 2, 2])) == 16 / 6


def test_the_running_size_is_that_of_each_prefix():
    rng = np.random.default_rng(0)
    weights, units = rng.lognormal(size=50), rng.integers(7, size=50)
    expected = [effective_size(weights[:count], units[:count]) for count in range(1, 51)]
    np.testing.assert_allclose(running_effective_size(weights, units), expected)


def test_for_independent_rows_the_interval_is_students():
    values, ones, units = np.random.default_rng(0).normal(size=12), np.ones(12), np.arange(12)
    reach = standard_error(values, ones, units) * errors_for_95_percent(ones, units)
    assert reach == pytest.approx(stats.t.ppf(0.975, 11) * stats.sem(values))


def test_an_interval_covers_with_a_few_large_groups():
    rng, ones = np.random.default_rng(0), np.ones(2000)
    draws = [rng.normal(size=1005)[UNEQUAL] for _ in range(1000)]
    errors = np.array([abs(values.mean()) / standard_error(values, ones, UNEQUAL) for values in draws])
    assert np.mean(errors < errors_for_95_percent(ones, UNEQUAL)) > 0.94
    assert np.mean(errors < 1.96) < 0.9
