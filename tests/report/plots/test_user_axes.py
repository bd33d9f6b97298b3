import numpy as np
import pytest
from matplotlib.figure import Figure

import adats_jax


def test_a_reliability_diagram_on_the_users_axes_shows_each_bin():
    axes = Figure().add_subplot(xlabel="mine")
    probabilities = [[0.65, 0.35]] * 20 + [[0.05, 0.95]] * 40
    labels = [0] * 5 + [1] * 15 + [1] * 30 + [0] * 10
    assert adats_jax.plot_reliability(probabilities, labels, axes, label="ours") is axes
    adats_jax.plot_reliability(probabilities, labels, axes, label="weighted", sample_weight=[3] * 5 + [1] * 55)
    (ours, weighted), names = axes.get_legend_handles_labels()
    np.testing.assert_allclose(ours.get_xydata(), [[0.65, 0.25], [0.95, 0.75]], atol=1e-6)
    assert weighted.get_ydata()[0] == pytest.approx(0.5)
    assert ours.get_color() != weighted.get_color()
    assert names == ["ours", "weighted"]
    assert axes.get_xlabel() == "mine"
