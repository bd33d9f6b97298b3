import jax
import numpy as np
import pytest
from scipy import stats

import adats_jax
from tests.classifiers import METHODS, fit, fitted, outputs, shifted

CLEAN, TEST = outputs(), outputs(1, rows=6000)
ROWS = TEST.logits, TEST.features


def covered(sets):
    return sets[range(len(sets)), TEST.labels]


@pytest.mark.parametrize("method", METHODS)
def test_sets_and_answers_keep_their_promise(method):
    calibrator = fitted(method)
    assert covered(calibrator.predict_set(*ROWS, coverage=0.95)).mean() == pytest.approx(0.95, abs=0.015)
    answered, right = (
        calibrator.accept(*ROWS, accuracy=0.85),
        calibrator.predict_proba(*ROWS).argmax(axis=1) == TEST.labels,
    )
    assert 0.85 <= right[answered].mean() < 0.92 and right.mean() < 0.85


def test_out_of_fold_sets_cover_where_the_fits_own_rows_would_not():
    calibrator = fitted("adats-fused")
    own = np.quantile(calibrator.predict_proba(CLEAN.logits, CLEAN.features)[range(1000), CLEAN.labels], 0.05)
    assert covered(calibrator.predict_proba(*ROWS) >= own).mean() < 0.93
    assert calibrator.predict_set(*ROWS).sum() < 0.85 * fitted("temperature").predict_set(*ROWS).sum()


def test_coverage_within_each_class():
    tilt = np.float32([0, 0, 0, -5])
    calibrator = fit(CLEAN.logits + tilt, CLEAN.labels, method="temperature")
    overall, each = (
        covered(calibrator.predict_set(TEST.logits + tilt, coverage=0.9, per_class=one)) for one in (False, True)
    )
    assert overall[TEST.labels == 3].mean() < 0.8 and min(each[TEST.labels == k].mean() for k in range(4)) > 0.86


def test_the_threshold_is_the_lowest_that_the_binomial_bound_allows():
    calibrator = fitted("temperature")
    confidence = calibrator.predict_proba(CLEAN.logits).max(axis=1)
    order = np.argsort(-confidence)
    right = np.cumsum((CLEAN.logits.argmax(axis=1) == CLEAN.labels)[order])
    passes = stats.binom.sf(right - 1, np.arange(1, 1001), 0.85) <= 0.05
    assert calibrator.threshold(0.85) == pytest.approx(confidence[order][passes].min(), abs=1e-5)
    np.testing.assert_array_equal(
        calibrator.accept(CLEAN.logits, accuracy=0.85), confidence >= calibrator.threshold(0.85)
    )


def test_copies_add_no_certainty_and_weights_move_the_promise():
    copied = fit(*(np.repeat(array, 6, axis=0) for array in CLEAN), "temperature")
    assert copied.threshold(0.85) == pytest.approx(fitted("temperature").threshold(0.85), abs=1e-4)
    weights = [1 + 4 * (rows.logits.argmax(axis=1) != rows.labels) for rows in (CLEAN, TEST)]
    sets = fit(*CLEAN, "temperature", sample_weight=weights[0]).predict_set(TEST.logits, coverage=0.9)
    assert np.average(covered(sets), weights=weights[1]) == pytest.approx(0.9, abs=0.03)


def test_what_cannot_be_promised_gives_a_warning():
    calibrator = fitted("adats")
    with pytest.warns(adats_jax.CalibrationWarning, match="nothing is accepted"):
        assert not calibrator.accept(*ROWS, accuracy=0.9999).any()
    with pytest.warns(adats_jax.CalibrationWarning, match="in every set"):
        assert calibrator.predict_set(*ROWS, coverage=0.9999).all()
    with pytest.warns(adats_jax.CalibrationWarning, match="voids the promise"):
        calibrator.adapt(*shifted(TEST)[::2]).predict_set(*ROWS)
    with pytest.raises(adats_jax.InputError, match="a fraction"):
        calibrator.predict_set(*ROWS, coverage=95)


def test_decisions_run_under_jit():
    def decide(calibrator, *rows):
        return calibrator.predict_set(*rows, per_class=True), calibrator.accept(*rows, accuracy=0.9)

    calibrator, rows = fitted("adats"), (TEST.logits[:128], TEST.features[:128])
    for traced in (jax.jit(decide)(calibrator, *rows), jax.jit(lambda *rows: decide(calibrator, *rows))(*rows)):
        jax.tree.map(np.testing.assert_array_equal, traced, decide(calibrator, *rows))
