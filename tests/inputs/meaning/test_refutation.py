"""The check of labels refuses only on strong evidence. Each test needs one of its restraints."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from adats_jax import InputError
from adats_jax.inputs.checks import check_labelled


def is_refused(**rows):
    try:
        check_labelled(**rows)
    except InputError:
        return True
    return False


def test_a_classifier_that_is_slightly_worse_than_chance_is_not_misread():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=8000)
    assert not is_refused(logits=rng.normal(size=8000) - 0.25 * labels, labels=labels)


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
def test_among_many_classes_some_matching_fits_by_luck():
    rng = np.random.default_rng(0)
    assert not is_refused(logits=rng.normal(size=(600, 100)), labels=rng.integers(100, size=600))


def test_an_underconfident_classifier_may_be_right_in_every_row():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=300)
    assert not is_refused(logits=np.eye(3)[labels] + 0.05 * rng.normal(size=(300, 3)), labels=labels)


def test_a_few_rows_of_a_weak_classifier_do_not_refute_the_order_of_unsorted_names():
    refused = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        probabilities = softmax(0.2 * rng.normal(size=(30, 2)), axis=1)
        labels = (rng.random(30) < probabilities[:, 1]).astype(int)
        scores = pd.DataFrame(probabilities, columns=["prob_spam", "prob_ham"])
        refused.append(is_refused(probabilities=scores, labels=labels))
    assert not any(refused)
