import numpy as np
import pytest
from scipy import stats

import adats_jax
from adats_jax.statistics.segments import judge_segments, segment_outcomes, segments_verdict
from adats_jax.statistics.tally import tally
from tests.evaluation.calibrated_rows import calibrated


def named(said, labels, weights, units, segments):
    classes, *columns = segment_outcomes(said, labels)
    return [one["is_off"] for one in judge_segments(classes, tally(*columns, weights, units, segments, 50), None)]


@pytest.mark.parametrize(
    "kind", ["even", "rare", "rare ties", "rare groups", "rare weights", "groups", "classes weights"]
)
def test_at_most_one_report_in_ten_names_a_calibrated_segment(kind):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(60):
        rows = calibrated(rng, 5000, kind)
        alarms += any(named(*rows, rng.integers(50, size=5000)[rows[3]]))
    assert alarms <= 6


def test_a_small_segment_at_3_7_times_its_rate_is_mostly_named():
    rng, segments, found = np.random.default_rng(0), np.minimum(np.arange(20_000) // 300, 49), 0
    for _ in range(30):
        said, labels, *rest = calibrated(rng, 20_000, "rare")
        labels[:300] = rng.random(300) < 3.7 * said[:300, 1]
        found += named(said, labels, *rest, segments)[0]
    assert found >= 27


@pytest.mark.parametrize(("rate", "count"), [(0.005, 0), (0.002, 12), (0.5, 1080), (0.998, 1988)])
def test_the_test_of_a_count_is_near_the_exact_binomial_one(rate, count):
    totals = tally(np.full((2000, 1), rate), np.arange(2000)[:, None] < count, np.ones(2000), np.arange(2000))
    exact = stats.binom(2000, rate)
    expected = stats.norm.isf(exact.sf(count - 1)) if count > 2000 * rate else stats.norm.ppf(exact.cdf(count))
    assert totals.standard_errors().item() == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
def test_the_column_is_not_blamed_when_all_rows_are_off():
    said, labels, *_ = calibrated(np.random.default_rng(0), 3000, "binary")
    by = np.arange(3000) % 3
    everywhere, in_one = (np.where(is_off, said[:, 1] / 2, said[:, 1]) for is_off in (by >= 0, by == 0))
    verdicts = [segments_verdict(adats_jax.evaluate(one, labels, by=by)["segments"]) for one in (everywhere, in_one)]
    assert "3 are off" in verdicts[0]
    assert "is not the segment" in verdicts[0]
    assert "passing it" in verdicts[1]
