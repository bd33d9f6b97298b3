"""Warnings about top log-probabilities that may not be answers."""

import pytest

import adats_jax
from adats_jax import CalibrationWarning

ANSWERED = {"A": -0.2, "B": -2.0}


def test_a_row_in_which_the_model_gave_no_option_gets_a_warning():
    with pytest.warns(CalibrationWarning, match="gave no answer"):
        adats_jax.from_top_logprobs([ANSWERED, {"Sorry": -0.001, "A": -9.0, "B": -10.0}], ["A", "B"])


@pytest.mark.filterwarnings("error")
def test_only_many_rows_can_show_that_an_option_is_never_listed():
    adats_jax.from_top_logprobs([ANSWERED] * 3, ["A", "B", "C"])
    with pytest.warns(CalibrationWarning, match="no row lists C"):
        adats_jax.from_top_logprobs([ANSWERED] * 100, ["A", "B", "C"])
