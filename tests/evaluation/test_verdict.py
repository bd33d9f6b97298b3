import numpy as np
import pytest

from adats_jax.comparison.scored_sets import shared_rows
from adats_jax.evaluation.bootstrap import Difference, Differences, paired_bootstrap
from adats_jax.evaluation.predictions import Prediction, SetPredictions
from adats_jax.evaluation.verdict import recommend
from adats_jax.inputs.record import ClassifierOutputs
from tests.classifiers import outputs


def change(nll=0.0, ece=0.0, accuracy=0.0):
    return Differences(*(Difference(value, value - 0.001, value + 0.001) for value in (nll, ece, accuracy)))


def verdict(**methods):
    methods = {name.replace("_", "-"): one for name, one in methods.items()}
    return recommend({"test": {"none": change(0.3), "temperature": change()} | methods}, ["adats-fused"])[:2]


def test_a_tiny_gain_does_not_excuse_a_much_worse_ece():
    chosen, sentences = verdict(adats=change(-0.002, 0.05))
    assert chosen == "temperature" and "an ECE 5.0 points higher" in " ".join(sentences)


def test_the_default_wins_only_a_close_race():
    assert verdict(adats=change(-0.02), adats_paper=change(-0.2))[0] == "adats-paper"
    assert verdict(adats=change(-0.02), adats_paper=change(-0.022))[0] == "adats"


def test_a_large_gain_from_changing_classes_is_in_the_headline():
    chosen, (headline, *_) = verdict(adats=change(-0.01), adats_fused=change(-0.11, accuracy=0.016))
    assert chosen == "adats" and all(text in headline for text in ("use adats-fused", "11.0%", "adds 1.6 points"))


def run(confidence, groups=None, rows=4000):
    """Right 70% of the time. The baseline says 95%, and the method `confidence`."""
    labels = (np.arange(rows) // (1 if groups is None else 10) % 10 < 3).astype(int)
    said = {"temperature": 0.95, "method": confidence}
    predictions = {name: Prediction(np.tile([one, 1 - one], (rows, 1)), None) for name, one in said.items()}
    distinct = np.float32(np.c_[np.arange(rows), np.zeros(rows)])
    return SetPredictions("test", ClassifierOutputs(distinct, labels, groups=groups), predictions)


def width(difference):
    return difference.high - difference.low


def test_the_interval_of_ece_is_the_binomial_one():
    # The method is underconfident and the baseline over, so their difference moves by twice the accuracy's error.
    ece = paired_bootstrap([run(0.55)], "temperature", 15, 0)["method"].ece
    assert ece.value == pytest.approx(0.15 - 0.25)
    assert width(ece) == pytest.approx(2 * 2 * 1.96 * np.sqrt(0.21 / 4000), rel=0.1)


def test_intervals_count_groups():
    alone, grouped = (paired_bootstrap([run(0.7, one)], "temperature", 15, 0) for one in (None, np.arange(4000) // 10))
    assert width(grouped["method"].nll) / width(alone["method"].nll) == pytest.approx(np.sqrt(10), rel=0.15)


@pytest.mark.slow
def test_intervals_over_seeds_include_their_spread():
    eces = [
        paired_bootstrap([run(one) for one in runs], "temperature", 15, 0)["method"].ece
        for runs in ([0.85] * 3, [0.8, 0.85, 0.9])
    ]
    assert width(eces[0]) < 1e-6 and width(eces[1]) == pytest.approx(2 * 4.303 * 0.05 / np.sqrt(3), rel=0.01)


def test_overlap_is_told_from_repeats_and_from_a_stray_row():
    rows, other = ClassifierOutputs(*outputs()), ClassifierOutputs(*outputs(1, rows=3000))
    repeating = rows.take(np.r_[:700, :300])
    assert shared_rows(repeating, repeating) == 1000 and shared_rows(repeating, rows.take(slice(700))) == 700
    assert shared_rows(other.take(slice(1002)), other.take(slice(1000, None))) == 0
