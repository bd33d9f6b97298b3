import numpy as np
import pytest

import adats_jax
from adats_jax.evaluation.bootstrap import Difference, Differences
from adats_jax.evaluation.verdict import recommend
from tests.populations import down_sampled


def change(nll=0.0, ece=0.0, accuracy=0.0):
    return Differences(*(Difference(value, value - 0.001, value + 0.001) for value in (nll, ece, accuracy)))


def verdict(**methods):
    methods = {name.replace("_", "-"): one for name, one in methods.items()}
    return recommend({"test": {"none": change(0.3), "temperature": change()} | methods}, ["auto"])[:2]


def test_a_tiny_gain_does_not_excuse_a_much_worse_ece():
    chosen, sentences = verdict(adats=change(-0.002, 0.05))
    assert chosen == "temperature"
    assert "an ECE 5.0 points above" in " ".join(sentences)


def test_the_default_wins_only_a_close_race():
    assert verdict(adats=change(-0.02), adats_paper=change(-0.2))[0] == "adats-paper"
    assert verdict(adats=change(-0.02), adats_paper=change(-0.022))[0] == "adats"
    assert verdict(auto=change(-0.02), adats=change(-0.022))[0] == "auto"


def test_there_is_one_verdict_and_it_says_if_classes_may_change():
    chosen, (headline, second) = verdict(adats=change(-0.01), auto=change(-0.11, accuracy=0.016))
    assert chosen == "auto"
    assert all(text in headline for text in ("Use auto", "11.0%", "adds 1.6 points"))
    assert second.startswith("It may change the predicted class; adats, which never does, saves 1.0%")


def test_a_classifier_that_nothing_clearly_improves_is_left_alone():
    results = {"none": change(0.0005), "temperature": change(), "auto": change(-0.0005)}
    assert recommend({"test": results}, ["auto"]).recommended == "none"


def test_a_gain_that_is_only_rounding_does_not_recommend_a_method():
    same, rounding = Difference(0, 0, 0), Difference(-2e-6, -3e-6, -1e-6)
    changes = {"none": Difference(0.1, 0.05, 0.15), "temperature": same, "mine": rounding}
    results = {method: Differences(change, same, same) for method, change in changes.items()}
    assert recommend({"test": results}, changing=()).recommended == "temperature"


@pytest.mark.slow
def test_where_rare_positives_leave_the_nll_unsure_a_class_bias_decides():
    rng = np.random.default_rng(0)
    calibration, test = (down_sampled(rng, 3000, shift=1.0) for _ in range(2))
    compared = adats_jax.compare(calibration, test, methods=["vector"])
    assert "mends a class bias that the uncalibrated classifier leaves" in str(compared.verdict)
