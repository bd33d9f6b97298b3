"""A placeholder among the logits stands for a class that was ruled out."""

import numpy as np
import pytest

import adats_jax
from adats_jax import CalibrationWarning
from tests.classifiers import outputs

FILLER = "taken as a filler"


def filled(rows, value, every):
    """The logits, with `value` in place of the label's in some rows."""
    logits = rows.logits.copy()
    logits[np.arange(1, len(logits), every), rows.labels[1::every]] = value
    return logits


@pytest.mark.parametrize(
    ("rows", "value", "every"),
    [(1000, -9999, 1000), (1000, -100, 50), pytest.param(300_000, -9999, 300_000, marks=pytest.mark.slow)],
    ids=["round and rare", "common", "once in many rows"],
)
def test_it_does_not_decide_the_temperature(rows, value, every):
    seen = outputs(rows=rows)
    with pytest.warns(CalibrationWarning, match=FILLER):
        calibrator = adats_jax.fit(filled(seen, value, every), seen.labels, method="temperature")
    assert calibrator.summary.temperature == pytest.approx(2.5, rel=0.2)


def test_half_precision_may_move_it():
    seen = outputs()
    scores = 100 * seen.logits
    scores[np.arange(1000), scores.argmin(axis=1)] = np.where(seen.labels == scores.argmin(axis=1), -2000, -9999)
    with pytest.warns(CalibrationWarning, match=FILLER):
        calibrator = adats_jax.fit(scores, seen.labels, method="temperature")
    assert calibrator.predict_proba([[0, 100, 200, -9984]])[0, 3] == 0  # As bfloat16 has -9999.


def test_the_lowest_of_many_low_scores_is_none():
    seen = outputs()
    calibrator = adats_jax.fit((300 * seen.logits).round(), seen.labels, method="temperature")
    assert FILLER not in str(calibrator.summary)


def test_a_lone_wild_logit_that_is_none_gets_a_warning():
    seen = outputs()
    with pytest.warns(CalibrationWarning, match="decide the temperature"):
        adats_jax.fit(filled(seen, -5432.1, 1000), seen.labels, method="temperature")
