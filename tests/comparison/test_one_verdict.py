"""`compare` scores the default beside its usual rivals, and gives one piece of advice."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import adats_jax

pytestmark = pytest.mark.slow


def scores(seed, bias=0.0, in_north=0.0):
    rng = np.random.default_rng(seed)
    margin = rng.normal(0, 1.5, 3000)
    region = rng.choice(["north", "south", "west"], 3000)
    labels = rng.random(3000) < expit(margin - bias + in_north * (region == "north"))
    return pd.DataFrame({"logit": margin, "label": labels.astype(int), "region": region})


def test_the_default_is_scored_beside_platt_and_isotonic_and_its_gain_over_them_is_stated():
    comparison = adats_jax.compare(scores(0, bias=2), scores(1, bias=2))
    assert {"auto", "vector", "isotonic"} <= {row["method"] for row in comparison.rows}
    assert comparison.recommended == "auto"
    assert "below that of the uncalibrated classifier" in comparison.verdict
    assert "cannot be told from that of Platt scaling" in comparison.verdict
    assert "floor" not in comparison.verdict


def test_with_test_rows_of_another_rate_nothing_contradicts_the_verdict():
    comparison = adats_jax.compare(scores(0, bias=2), scores(1))
    assert comparison.recommended == "none"
    assert "fit again" not in str(comparison).lower()


def test_the_verdict_says_when_the_ece_is_above_its_floor():
    assert "still above the floor" in adats_jax.compare(scores(0, bias=2), scores(1, bias=1.2)).verdict


@pytest.mark.parametrize(("features", "advice"), [(["region"], "is a feature already"), (None, "Passing that column")])
def test_a_column_is_advised_as_a_feature_only_if_it_is_not_one(features, advice):
    comparison = adats_jax.compare(scores(0), scores(1, in_north=1), features=features, by="region", methods=["auto"])
    assert advice in comparison.verdict
