import pytest

from adats_jax.calibrators.summary import Summary


def over_uncalibrated(gain, low, high):
    return {"gain_over_uncalibrated": gain, "gain_over_uncalibrated_interval": (low, high)}


@pytest.mark.parametrize(
    ("findings", "next_step"),
    [
        ({}, "Check this calibrator on other labelled rows"),
        ({"gain": -0.01, "gain_interval": (-0.03, 0.01)}, "Check this calibrator on other labelled rows"),
        (over_uncalibrated(0.1, 0.05, 0.15), "Check this calibrator on other labelled rows"),
        (over_uncalibrated(0.02, -0.01, 0.05), "These rows are too few"),
        (over_uncalibrated(-0.01, -0.02, 0.0), "Calibrating gains nothing on these rows"),
        ({"adaptation": "Adapted to 1,000 rows."}, "Use it on rows like those"),
    ],
)
def test_a_summary_opens_with_what_to_do_next(findings, next_step):
    assert str(Summary("adats", 1000, 2.0, **findings)).startswith(next_step)
