import numpy as np
import pytest

import adats_jax
from adats_jax.calibrators.calibration_set import check_calibration_set
from adats_jax.evaluation.bootstrap import paired_bootstrap, paired_differences, resample
from adats_jax.evaluation.predictions import Prediction, SetPredictions
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import tempered_softmax
from tests.populations import KINDS, draws, population

TRUE_TEMPERATURES = {"two_classes": 1.5, "ties": 1.0}


def predictions(kind, rows):
    """A calibrated baseline against an overconfident method, which is where plain bootstrap intervals of ECE fail."""
    outputs, temperature = check_calibration_set(**rows).clean, TRUE_TEMPERATURES.get(kind, 2.0)
    logits = np.maximum(outputs.logits, -4) if kind == "ties" else outputs.logits
    each = {"temperature": temperature, "method": 0.8 * temperature}
    predicted = {name: Prediction(tempered_softmax(np.float32(one), logits), None) for name, one in each.items()}
    return SetPredictions("test", outputs, predicted)


def true_differences(kind):
    everything = predictions(kind, population(KINDS[kind], 500_000))
    base, method = (
        adats_jax.evaluate(one.probabilities, everything.outputs.labels, sample_weight=everything.outputs.weights)
        for one in everything.predictions.values()
    )
    return method["nll"] / base["nll"] - 1, method["ece"] - base["ece"]


@pytest.mark.draws
@pytest.mark.parametrize("kind", KINDS)
def test_intervals_cover_the_true_difference(kind):
    truth, sets = true_differences(kind), (predictions(kind, rows) for rows in draws(KINDS[kind], 1000, 200))
    intervals = np.array([paired_bootstrap(one, "temperature", 15, 0)["method"][:2] for one in sets])
    covered = ((intervals[..., 1] <= truth) & (truth <= intervals[..., 2])).mean(axis=0)
    assert covered.min() >= 0.95 - 2 * np.sqrt(0.95 * 0.05 / 200)
    assert np.mean(intervals[:, 1, 2] - intervals[:, 1, 1]) < (0.3 if kind in ("groups", "copies") else 0.15)


@pytest.mark.slow
def test_the_interval_of_ece_allows_for_the_noise_in_a_calibrated_baseline():
    """On 1,000 rows the baseline's ECE is all noise, about 0.025, which makes the difference look that much smaller."""
    ece = paired_bootstrap(predictions("two_classes", population(KINDS["two_classes"], 1000)), "temperature", 15, 0)[
        "method"
    ].ece
    assert ece.high - ece.value > 0.02 + 1.96 * 0.005
    assert ece.low < true_differences("two_classes")[1] < ece.high


def test_a_method_that_equals_the_baseline_differs_by_nothing():
    predicted = predictions("two_classes", population(KINDS["two_classes"], 1000))
    predicted.predictions["method"] = predicted.predictions["temperature"]
    assert not np.any(paired_bootstrap(predicted, "temperature", 15, 0)["method"])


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
    ece = paired_bootstrap(run(0.55), "temperature", 15, 0)["method"].ece
    assert ece.value == pytest.approx(0.15 - 0.25)
    assert width(ece) == pytest.approx(2 * 2 * 1.96 * np.sqrt(0.21 / 4000), rel=0.1)


def test_intervals_count_groups():
    alone, grouped = (paired_bootstrap(run(0.7, one), "temperature", 15, 0) for one in (None, np.arange(4000) // 10))
    assert width(grouped["method"].nll) / width(alone["method"].nll) == pytest.approx(np.sqrt(10), rel=0.15)


@pytest.mark.slow
def test_intervals_over_seeds_include_their_spread():
    def ece_over(confidences):
        runs = [resample(one.row_scores, one.units, 15, 0) for one in map(run, confidences)]
        return paired_differences([one["method"] for one in runs], [one["temperature"] for one in runs]).ece

    eces = [ece_over([0.85] * 3), ece_over([0.8, 0.85, 0.9])]
    assert width(eces[0]) < 1e-6
    assert width(eces[1]) == pytest.approx(2 * 4.303 * 0.05 / np.sqrt(3), rel=0.01)
