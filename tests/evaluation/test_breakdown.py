import numpy as np
import pandas as pd
import polars as pl
import pytest

import adats_jax
from tests.evaluation.calibrated_rows import calibrated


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
    assert south["rows"] == 297
    assert "class 1 has a rate of" in south["finding"]
    for name, score in alone.items():
        assert south[name] == pytest.approx(score, rel=1e-4)
        assert south[f"{name}_interval"][0] < score < south[f"{name}_interval"][1]
    assert south["observed_to_expected_interval"][1] < 1
    assert south["positive_ece_interval"][0] > 0


@pytest.mark.parametrize(
    ("by", "message"),
    [(np.arange(2000), "limit of 1,000 segments"), ("region", "each row's segment"), ([1, 2], "one value a row")],
)
def test_segments_that_cannot_be_used_say_why(by, message):
    with pytest.raises(adats_jax.InputError, match=message):
        adats_jax.evaluate(np.full(2000, 0.5), np.arange(2000) % 2, by=by)


def test_a_comparison_names_the_class_that_is_worst_calibrated():
    def rows(seed):
        said, labels, *_ = calibrated(np.random.default_rng(seed), 1000, "classes")
        return {"logits": np.log(said) + np.float32([0, 0, 0, 1.5, 0]), "labels": labels}

    comparison = adats_jax.compare(rows(0), rows(1), methods=["auto"], class_names=list("abcde"))
    before, after = ([one for one in comparison.classes if one["method"] == method] for method in ("none", "auto"))
    assert before[0]["class"] == "d"
    assert before[0]["is_off"]
    assert not any(one["is_off"] for one in after)
    assert before[0]["share"] == pytest.approx(np.mean(rows(1)["labels"] == 3))
    assert "worst calibrated" in str(comparison)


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
