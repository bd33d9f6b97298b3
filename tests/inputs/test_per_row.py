"""A leading axis makes groups. So few that nothing can be learnt may be batches, and are refused."""

import numpy as np
import pytest

import adats_jax
from tests.classifiers import outputs


def fit_stacked(groups, rows_in_each):
    logits, labels, _ = outputs(rows=groups * rows_in_each)
    shape = groups, rows_in_each
    return adats_jax.fit(np.reshape(logits, (*shape, 4)), np.reshape(labels, shape), method="temperature")


def test_a_few_small_batches_are_refused():
    with pytest.raises(adats_jax.InputError, match="only 12 independent groups"):
        fit_stacked(12, 32)


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
def test_a_few_sentences_to_try_it_on_are_not():
    assert fit_stacked(4, 10).num_classes == 4
