import jax
import numpy as np
import pytest

import adats_jax
from tests.classifiers import fit, fitted, nll
from tests.drift.drifted_rows import MOVED, RNG, SKEWED, TEST


def test_if_nothing_moved_nothing_changes_even_after_an_earlier_adaptation():
    calibrator = fitted("adats")
    adapted = calibrator.adapt(SKEWED.logits, SKEWED.features)
    assert nll(adapted, TEST) != nll(calibrator, TEST)
    again = adapted.adapt(TEST.logits, TEST.features)
    assert again.summary == calibrator.summary
    assert nll(again, TEST) == nll(calibrator, TEST)


def scores(calibrator, rows):
    return adats_jax.evaluate(calibrator.predict_proba(rows.logits, rows.features), rows.labels)


@pytest.mark.parametrize(("method", "ratio"), [("temperature", 0.93), ("adats", 0.96), ("auto", 0.8)])
def test_adapting_to_other_shares_lowers_nll(method, ratio):
    adapted = fitted(method).adapt(SKEWED.logits, SKEWED.features)
    assert nll(adapted, SKEWED) < ratio * nll(fitted(method), SKEWED)
    assert (scores(adapted, SKEWED)["accuracy"] == scores(fitted(method), SKEWED)["accuracy"]) == adapted.keeps_class


def test_shares_are_used_only_when_told():
    calibrator = fitted("auto")
    untold, told = (calibrator.adapt(MOVED.logits, MOVED.features, class_shares=one) for one in (None, "same"))
    assert (
        scores(untold, MOVED)["accuracy"]
        == scores(calibrator, MOVED)["accuracy"]
        < scores(told, MOVED)["accuracy"] - 0.01
    )
    drift = calibrator.monitor(MOVED.logits, MOVED.features, class_shares="same")
    assert drift.accuracy == pytest.approx(np.mean(MOVED.logits.argmax(axis=1) == MOVED.labels), abs=0.06)
    for bad in ("equal", [0.5, 0.5], [1, 1, 1, 1], [0.7, 0.5, -0.1, -0.1]):
        with pytest.raises(adats_jax.InputError, match="class_shares"):
            calibrator.adapt(MOVED.logits, MOVED.features, class_shares=bad)


def test_labels_count_as_far_as_their_number_deserves():
    # The same inputs with other labels: nothing but labels can show this.
    wrong = TEST._replace(labels=np.where(np.arange(3000) % 3, TEST.labels, (TEST.labels + 1) % 4))
    calibrator, errors = fitted("adats"), []
    for count in (3, 600):
        labels = np.where(np.arange(3000) < count, wrong.labels, -100)
        errors.append(scores(calibrator.adapt(wrong.logits, wrong.features, labels=labels), wrong)["ece"])
    assert errors[0] == scores(calibrator, wrong)["ece"] > 0.15
    assert errors[1] < 0.06


def test_an_adapted_calibrator_saves_and_runs_under_jit(tmp_path):
    adapted = fitted("adats").adapt(SKEWED.logits, SKEWED.features)
    adapted.save(tmp_path / "adapted.adats")
    served = jax.jit(lambda one: one.predict_proba(TEST.logits, TEST.features))(
        adats_jax.load(tmp_path / "adapted.adats")
    )
    np.testing.assert_allclose(served, adapted.predict_proba(TEST.logits, TEST.features), atol=1e-5)


@pytest.mark.parametrize("rows", [TEST, SKEWED, MOVED], ids=["none", "classes", "inputs"])
def test_features_that_a_method_does_not_use_play_no_part_in_adapting(rows):
    shuffled, calibrator = RNG.permuted(rows.features + 1, axis=1), fitted("temperature")
    with_them, without = (calibrator.adapt(rows.logits, one).predict_proba(rows.logits) for one in (shuffled, None))
    np.testing.assert_array_equal(with_them, without)


def test_the_correction_for_label_shift_is_shrunk_by_its_noise():
    """With 40 classes and ten rows of each, most of a log-ratio of shares is noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(40, size=(2, 400))
    labels[1, :80] = 0
    logits = np.float32(3 * (3 * np.eye(40)[labels] + rng.normal(size=(2, 400, 40))))
    calibrator = fit(logits[0], labels[0], method="temperature")
    raw = np.log(calibrator.monitor(logits[1]).class_shares / calibrator.state.reference.class_shares)
    bias = np.asarray(calibrator.adapt(logits[1]).state.adjustment.bias)
    assert np.abs(bias[1:]).mean() < 0.6 * np.abs(raw[1:]).mean()
    assert bias[0] > 0.3 * raw[0] > 0.5


def test_labels_of_one_group_count_as_one():
    wrong = np.where(np.arange(3000) < 300, (TEST.logits.argmax(axis=1) + 1) % 4, -100)
    groups, calibrator = np.maximum(np.arange(3000), 299), fitted("temperature")
    alone, grouped = (
        calibrator.adapt(TEST.logits, labels=wrong, groups=one, trust_labels=True) for one in (None, groups)
    )
    assert alone.summary.adaptation
    assert not grouped.summary.adaptation
