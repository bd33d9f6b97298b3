import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit, softmax

import adats_jax
from adats_jax.monitoring.segments import judge_segments, segment_outcomes, segments_verdict
from adats_jax.numerics.tally import tally


def calibrated(rng, rows, kind):
    """True probabilities, their labels, weights and groups."""
    units = np.repeat(np.arange(rows), rng.integers(1, 9, rows) if "groups" in kind else 1)[:rows]
    logits = (
        2 * rng.normal(size=(rows, 5))
        if "classes" in kind
        else np.c_[np.zeros(rows), rng.normal(-4 * ("rare" in kind), 1.3, rows)]
    )
    said = softmax((logits.round() if "ties" in kind else logits)[units], axis=1)
    labels = (said.cumsum(axis=1)[:, :-1] < rng.random(rows)[units, None]).sum(axis=1)
    return np.float32(said), labels, rng.lognormal(0, 1 * ("weights" in kind), rows), units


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
def test_a_segment_has_the_scores_of_its_rows_and_says_what_is_off():
    rng = np.random.default_rng(0)
    said, labels, weights, _ = calibrated(rng, 900, "weights")
    by = pd.Series(["north", "south", None] * 300)
    labels[1::3], labels[:9] = rng.random(300) < said[1::3, 1] / 3, -100
    segments = adats_jax.evaluate(said, labels, sample_weight=weights, by=by)["segments"]
    assert {name: one["is_off"] for name, one in segments.items()} == {
        "(missing)": False,
        "north": False,
        "south": True,
    }
    south, alone = segments["south"], adats_jax.evaluate(said[1::3], labels[1::3], sample_weight=weights[1::3])
    assert south["rows"] == 297 and "class 1 has a rate of" in south["finding"]
    for name, score in alone.items():
        assert (
            south[name] == pytest.approx(score, rel=1e-4)
            and south[f"{name}_interval"][0] < score < south[f"{name}_interval"][1]
        )
    assert south["observed_to_expected_interval"][1] < 1 and south["positive_ece_interval"][0] > 0


@pytest.mark.parametrize(
    ("by", "message"),
    [(np.arange(2000), "limit of 1,000 segments"), ("region", "each row's segment"), ([1, 2], "one value a row")],
)
def test_segments_that_cannot_be_used_say_why(by, message):
    with pytest.raises(adats_jax.InputError, match=message):
        adats_jax.evaluate(np.full(2000, 0.5), np.arange(2000) % 2, by=by)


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


def test_a_comparison_names_the_class_that_is_worst_calibrated():
    def rows(seed):
        said, labels, *_ = calibrated(np.random.default_rng(seed), 1000, "classes")
        return {"logits": np.log(said) + np.float32([0, 0, 0, 1.5, 0]), "labels": labels}

    comparison = adats_jax.compare(rows(0), rows(1), methods=["adats-fused"], class_names=list("abcde"))
    before, after = (
        [one for one in comparison.classes if one["method"] == method] for method in ("none", "adats-fused")
    )
    assert before[0]["class"] == "d" and before[0]["is_off"] and not any(one["is_off"] for one in after)
    assert before[0]["share"] == pytest.approx(np.mean(rows(1)["labels"] == 3)) and "worst calibrated" in str(
        comparison
    )


@pytest.mark.slow
def test_a_segment_of_mistakes_alone_has_an_open_interval():
    low, high = adats_jax.evaluate(np.full(4, 0.1), np.ones(4), by=np.zeros(4))["segments"][0]["accuracy_interval"]
    assert low == 0 and high > 0.2


@pytest.mark.slow
def test_the_column_is_not_blamed_when_all_rows_are_off():
    said, labels, *_ = calibrated(np.random.default_rng(0), 3000, "binary")
    by = np.arange(3000) % 3
    everywhere, in_one = (np.where(is_off, said[:, 1] / 2, said[:, 1]) for is_off in (by >= 0, by == 0))
    verdicts = [segments_verdict(adats_jax.evaluate(one, labels, by=by)["segments"]) for one in (everywhere, in_one)]
    assert "3 are off" in verdicts[0] and "first calibrate them all" in verdicts[0] and "as a feature" in verdicts[1]


@pytest.mark.parametrize(
    ("by", "names"),
    [
        (pd.Series([10, 2, None, 2], dtype="Int64"), [2, 10, "(missing)"]),
        (pd.Series([True, False, None, True], dtype="boolean"), [False, True, "(missing)"]),
        (pl.Series([2**60, 2**60 + 1, None, 2**60]), [2**60, 2**60 + 1, "(missing)"]),
        (np.float32([0.1, 0.1, 0.5, 0.5]), [0.1, 0.5]),
    ],
)
@pytest.mark.slow
def test_segments_keep_their_values_when_some_are_missing(by, names):
    assert repr(list(adats_jax.evaluate(np.full(4, 0.4), [0, 1, 0, 1], by=by)["segments"])) == repr(names)
