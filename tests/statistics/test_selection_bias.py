import numpy as np

from adats_jax.statistics.selection_bias import LabelSample


def test_two_labelled_users_cannot_show_that_their_rows_are_independent():
    residuals = np.tile([[0.5], [-0.5]], (50, 1))  # By luck, each user's cancel out.
    sample = LabelSample(np.full(100, 10.0), rows=1000, units=np.repeat([0, 1], 50))
    assert sample.design_effect(residuals) > 25
