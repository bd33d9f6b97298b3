import pytest

from adats_jax.calibrators.summary import Summary


@pytest.mark.parametrize(
    ("findings", "next_step"),
    [
        ({}, "Check this calibrator on other labelled rows"),
        ({"gain": -0.01, "gain_interval": (-0.03, 0.01)}, "Check this calibrator on other labelled rows"),
        ({"gain": -0.02, "gain_interval": (-0.03, -0.01)}, "Fit again with the method temperature"),
        ({"adaptation": "Adapted to 1,000 rows."}, "Use it on rows like those"),
    ],
)
def test_a_summary_opens_with_what_to_do_next(findings, next_step):
    assert str(Summary("adats", 1000, 2.0, **findings)).startswith(next_step)
