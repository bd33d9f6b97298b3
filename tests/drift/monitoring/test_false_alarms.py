"""Rows that have not drifted raise no alarm. Each test needs one allowance of the tests of drift."""

import numpy as np
import pytest
from scipy.special import softmax

import adats_jax
from tests.classifiers import SHARED, calibrated_margins, needs_shared, noise_only, shared_table
from tests.drift import days
from tests.populations import inputs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")]


def test_one_row_of_a_rare_class_is_no_label_shift():
    def long_tailed(seed, rows):
        rng = np.random.default_rng(seed)
        labels = rng.choice(30, rows, p=softmax(-np.arange(30) / 3))
        return np.float32(9 * np.eye(30)[labels] + 2 * rng.normal(size=(rows, 30))), labels

    calibrator = adats_jax.fit(*long_tailed(0, 500), method="temperature")
    assert np.mean([calibrator.monitor(long_tailed(seed, 100)[0]).class_drift > 1 for seed in range(1, 60)]) < 0.05


@needs_shared
def test_real_tables_are_far_from_gaussian_and_still_seldom_raise_one():
    alarms = []
    for path in sorted((SHARED / "tables").glob("*.npz")):
        for classifier in ("forest", "mlp", "naive_bayes"):
            seen, new = shared_table(path.stem, classifier)
            calibrator = adats_jax.fit(**seen, method="temperature")
            for seed, size in enumerate((100, 100, 100, 1000)):
                rows = np.random.default_rng(seed).permutation(len(new["labels"]))[:size]
                alarms.append(calibrator.monitor(**{key: one[rows] for key, one in inputs(new).items()}).kind != "none")
    assert np.mean(alarms) < 0.03


def test_days_that_differ_a_little_in_every_measurement_are_ordinary():
    calibrator = days.fitted_on_a_month()
    tables = (days.day(np.random.default_rng([9, seed]))[0] for seed in range(200))
    assert np.mean([calibrator.monitor(days.logit_of(table), table).kind != "none" for table in tables]) < 0.085


def test_features_that_never_agreed_with_the_logits_cannot_stop_agreeing():
    calibrator = adats_jax.fit(*noise_only(1000), method="temperature")
    for seed in range(1, 5):
        logits, _, features = noise_only(5000, seed)
        assert not calibrator.monitor(logits, features).features_broken


@needs_shared
def test_corrupted_images_do_not_break_features_that_no_linear_head_reads():
    seen, corrupted = (
        np.load(SHARED / "shift/cifar10-resnet20" / name) for name in ("calibration.npz", "corrupted.npz")
    )

    def compressed(features):
        return np.sqrt(np.float32(features[:, :34]))

    calibrator = adats_jax.fit(seen["logits"], seen["labels"], compressed(seen["features"]), method="temperature")
    for logits, features in zip(corrupted["logits"][::6], corrupted["features"][::6], strict=True):
        assert not calibrator.monitor(logits, compressed(features)).features_broken


def test_many_labels_do_not_hold_the_noise_of_a_fit_against_it():
    alarms = []
    for seed in range(20):
        margins, labels = calibrated_margins(99 + seed, 10_000)
        alarms.append(adats_jax.fit(*calibrated_margins(seed, 1000)).monitor(margins, labels=labels).kind != "none")
    assert np.mean(alarms) < 0.1


def test_how_far_a_ruled_out_class_lies_is_no_drift():
    def rows(seed, depth):
        """As naive Bayes gives them: the last class is often tens of nats away."""
        rng = np.random.default_rng(seed)
        logits = 2 * rng.normal(size=(2000, 3))
        is_far = rng.random(2000) < 0.3
        logits[:, 2] -= is_far * rng.uniform(*depth, 2000)
        return np.float32(logits), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)

    calibrator = adats_jax.fit(*rows(0, depth=(30, 50)), method="temperature")
    assert calibrator.monitor(rows(1, depth=(50, 70))[0]).kind == "none"
