import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import adats_jax
from adats_jax.monitoring.label_shift import estimate_shares
from tests.classifiers import METHODS, ROOT, fit, fitted, nll, outputs

TEST = outputs(1, rows=3000)
RNG = np.random.default_rng(0)
KEPT = RNG.random(3000) < np.array([1, 0.3, 0.1, 0.05])[TEST.labels]
SKEWED = TEST._make(array[KEPT] for array in TEST)


def faded(rows):
    """Inputs that lose their signal, and lean towards one class."""
    stranger = outputs(7, rows=len(rows.labels))
    logits, features = (0.5 * own + 0.4 * other for own, other in zip(rows[::2], stranger[::2], strict=True))
    return rows._replace(
        logits=logits + np.float32([4, 0, 0, 0]), features=features + rows.features[rows.labels == 0].mean(axis=0)
    )


MOVED = faded(TEST)


def scores(calibrator, rows):
    return adats_jax.evaluate(calibrator.predict_proba(rows.logits, rows.features), rows.labels)


@pytest.mark.parametrize("variant", [*METHODS, "no features"])
def test_monitor_tells_what_moved(variant):
    calibrator = fit(*outputs()[:2]) if variant == "no features" else fitted(variant)
    for kind, rows in {"none": TEST, "classes": SKEWED, "inputs": MOVED}.items():
        drift = calibrator.monitor(rows.logits, None if variant == "no features" else rows.features)
        low, high = drift.accuracy_interval
        assert drift.kind == kind and not drift.features_broken
        assert (
            low
            <= np.mean(rows.logits.argmax(axis=1) == rows.labels)
            <= high
            < low + (0.5 if kind == "inputs" else 0.12)
        )
        assert ("rule of thumb" in str(drift)) == (kind == "inputs")
        if kind == "classes":
            np.testing.assert_allclose(drift.class_shares, np.bincount(rows.labels) / len(rows.labels), atol=0.06)


def test_if_nothing_moved_nothing_changes_even_after_an_earlier_adaptation():
    calibrator = fitted("adats")
    adapted = calibrator.adapt(SKEWED.logits, SKEWED.features)
    assert nll(adapted, TEST) != nll(calibrator, TEST)
    again = adapted.adapt(TEST.logits, TEST.features)
    assert again.summary == calibrator.summary and nll(again, TEST) == nll(calibrator, TEST)


@pytest.mark.parametrize(("method", "ratio"), [("temperature", 0.93), ("adats", 0.96), ("adats-fused", 0.8)])
def test_adapting_to_other_shares_lowers_nll(method, ratio):
    adapted = fitted(method).adapt(SKEWED.logits, SKEWED.features)
    assert nll(adapted, SKEWED) < ratio * nll(fitted(method), SKEWED)
    assert (scores(adapted, SKEWED)["accuracy"] == scores(fitted(method), SKEWED)["accuracy"]) == adapted.keeps_class


def test_shares_are_used_only_when_told():
    calibrator = fitted("adats-fused")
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
    assert errors[0] == scores(calibrator, wrong)["ece"] > 0.15 and errors[1] < 0.06


@pytest.mark.parametrize("damage", ["rotated", "shuffled"])
def test_broken_features_are_reported_and_no_longer_trusted(damage):
    features = TEST.features @ stats.ortho_group.rvs(12, random_state=0) if damage == "rotated" else TEST.features[::-1]
    broken, calibrator = TEST._replace(features=features), fitted("adats-fused")
    drift, adapted = calibrator.monitor(broken.logits, features), calibrator.adapt(broken.logits, features)
    assert (drift.kind, drift.features_broken) == ("inputs", True) and "same encoder" in drift.advice
    assert not adapted.uses_features and nll(adapted, broken) == nll(fitted("temperature"), TEST) < nll(
        calibrator, broken
    )
    assert adapted.adapt(TEST.logits, TEST.features).uses_features


def test_an_adapted_calibrator_saves_and_runs_under_jit(tmp_path):
    adapted = fitted("adats").adapt(SKEWED.logits, SKEWED.features)
    adapted.save(tmp_path / "adapted.adats")
    served = jax.jit(lambda one: one.predict_proba(TEST.logits, TEST.features))(
        adats_jax.load(tmp_path / "adapted.adats")
    )
    np.testing.assert_allclose(served, adapted.predict_proba(TEST.logits, TEST.features), atol=1e-5)


def test_novelty_is_uniform_on_ordinary_rows_and_high_on_strangers():
    calibrator, strangers = fitted("temperature"), 2.5 * RNG.normal(size=(300, 12))
    for features in (TEST.features, None):
        assert stats.kstest(calibrator.novelty(TEST.logits, features), "uniform").statistic < 0.06
    probabilities = np.exp(TEST.logits) / np.exp(TEST.logits).sum(axis=1, keepdims=True)
    assert stats.kstest(calibrator.novelty(probabilities=probabilities), "uniform").statistic < 0.06
    mixed = TEST.logits[:1500], np.r_[strangers, TEST.features[300:1500]]
    assert roc_auc_score(np.arange(1500) < 300, jax.jit(calibrator.novelty)(*mixed)) > 0.95
    assert calibrator.monitor(*mixed).novel_share == pytest.approx(0.2, abs=0.05)


def test_one_binary_logit_is_as_novel_on_either_side():
    rng = np.random.default_rng(0)
    margins = rng.normal(0, 2.5, 3000)
    labels, sure = rng.random(3000) < expit(margins), np.float32([-4, 4, -0.1])
    for form in (lambda z: z, lambda z: np.c_[0 * z, z]):
        low, high, unsure = fit(form(margins), labels, method="temperature").novelty(form(sure))
        assert low == pytest.approx(high, abs=0.01) and high < 0.2 and unsure > 0.9


@pytest.mark.parametrize("constant", [0, 7.3])
def test_a_column_that_was_constant_is_watched(constant):
    def with_column(rows, values):
        return np.c_[rows.features, np.broadcast_to(values, len(rows.labels))].astype(np.float32)

    calibrator = fit(*outputs()[:2], with_column(outputs(), constant), "temperature")
    stray = np.where(np.arange(3000) < 3, 40, constant)
    kinds = [calibrator.monitor(TEST.logits, with_column(TEST, one)).kind for one in (np.float16(constant), stray, 40)]
    assert kinds == ["none", "none", "inputs"]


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
    raw = np.log(calibrator.monitor(logits[1]).class_shares / calibrator._state.reference.class_shares)
    bias = np.asarray(calibrator.adapt(logits[1])._state.adjustment.bias)
    assert np.abs(bias[1:]).mean() < 0.6 * np.abs(raw[1:]).mean() and bias[0] > 0.3 * raw[0] > 0.5


def test_a_class_with_no_rows_keeps_a_share_above_zero():
    sure = np.float32(np.eye(3)[np.arange(100) % 2])
    assert estimate_shares(sure, np.ones(100, "f4"), np.full(3, 1 / 3))[2] == pytest.approx(0.5 / 101.5)


def test_weights_act_as_repeats_and_zero_leaves_a_row_out():
    calibrator, weights = fitted("adats-fused"), np.array([3, 1, 1, 0])[TEST.labels]
    drift = calibrator.monitor(TEST.logits, TEST.features, sample_weight=weights)
    assert (drift.kind, drift.rows) == ("classes", np.count_nonzero(weights))
    np.testing.assert_allclose(drift.class_shares, np.bincount(TEST.labels, weights) / weights.sum(), atol=0.05)
    adapted = calibrator.adapt(TEST.logits, TEST.features, sample_weight=weights)
    before, after = (
        adats_jax.evaluate(one.predict_proba(TEST.logits, TEST.features), TEST.labels, sample_weight=weights)["nll"]
        for one in (calibrator, adapted)
    )
    assert after < 0.85 * before
    with pytest.raises(adats_jax.InputError, match="10 rows with a weight above 0 are too few"):
        calibrator.monitor(TEST.logits, sample_weight=np.arange(3000) < 10)


def test_labels_of_one_group_count_as_one():
    wrong = np.where(np.arange(3000) < 300, (TEST.logits.argmax(axis=1) + 1) % 4, -100)
    groups, calibrator = np.maximum(np.arange(3000), 299), fitted("temperature")
    alone, grouped = (calibrator.adapt(TEST.logits, labels=wrong, groups=one) for one in (None, groups))
    assert alone.summary.adaptation and not grouped.summary.adaptation


def test_a_few_large_groups_get_no_all_clear_and_still_show_broken_features():
    logits, features = (array.reshape(10, 300, -1) for array in TEST[::2])
    assert "worth only 10 independent" in fitted("adats").monitor(logits, features).advice
    assert fitted("adats").monitor(logits, features[::-1]).features_broken


def test_a_long_stream_is_sampled_evenly(monkeypatch):
    monkeypatch.setattr("adats_jax.monitoring.batch.MAX_ROWS", 1000)
    monkeypatch.setattr("adats_jax.runtime.chunks._HOST_CHUNK_VALUES", 2000)
    order = np.argsort(TEST.labels)
    drift = fitted("adats").monitor(TEST.logits[order], TEST.features[order])
    assert (drift.kind, drift.rows) == ("none", 3000)


def test_too_few_rows_and_old_files_get_a_clear_message():
    with pytest.raises(adats_jax.InputError, match="20 rows are too few"):
        fitted("adats").adapt(TEST.logits[:20], TEST.features[:20])
    old = adats_jax.load(ROOT / "tests/fixtures/calibrators-1/adats.adats")
    for call in (old.monitor, old.adapt, old.novelty, old.predict_set, old.accept):
        with pytest.raises(adats_jax.InputError, match="fit it again"):
            call(TEST.logits, TEST.features)
