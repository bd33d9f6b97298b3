"""What a fit must survive."""

import re

import numpy as np
import onnxruntime
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import adats_jax
from adats_jax.calibrators.folds import assign_folds, fold_blocks
from adats_jax.inputs.independence import independent_units
from adats_jax.inputs.record import ClassifierOutputs
from tests.classifiers import fit, multilabel, nll, noise_only, outputs

CLEAN, TEST = outputs(), outputs(1, rows=3000)
both = pytest.mark.parametrize("method", ["adats", "adats-fused"])


def jittered():
    rng = np.random.default_rng(1)
    logits, labels, features = (np.repeat(array[:, None], 3, axis=1) for array in noise_only(1000))
    return logits + 0.01 * rng.normal(size=logits.shape), labels, features + 0.01 * rng.normal(size=features.shape)


def scattered(arrays):
    """Out of order, so that only the folds' care keeps related rows together."""
    order = np.random.default_rng(0).permutation(len(arrays[0]))
    return [array[order] for array in arrays]


def claimed_gain(logits, labels, features, method="adats-fused", **options):
    """With single rows stored, which makes a row easiest to remember."""
    return fit(logits, labels, features, method, store_features=True, **options).summary.gain


@both
def test_repeated_rows_claim_no_gain(method):
    rows = scattered([np.repeat(array, 8, axis=0) for array in noise_only(250)])
    assert claimed_gain(*rows, method) < 0.005


@both
def test_groups_claim_no_gain_whether_named_or_a_leading_axis(method):
    logits, labels, features = jittered()
    patients = np.repeat([f"patient {index}" for index in range(1000)], 3)
    *flat, patients = scattered([logits.reshape(-1, 4), labels.ravel(), features.reshape(-1, 64), patients])
    assert claimed_gain(*flat, method, groups=patients) < 0.005
    assert claimed_gain(logits, labels, features, method) < 0.005
    assert claimed_gain(*flat, method) > 0.2  # What it would claim without them.


def test_an_augmented_copy_never_sees_the_label_of_its_row():
    logits, labels, features = noise_only(1000)
    copies = {"augmented_logits": logits + 0.01, "augmented_features": features + 0.01}
    summary = fit(logits, labels, features, "adats-fused", store_features=True, **copies).summary
    on_copies = re.search(r"On the augmented rows it gains (.*)%", str(summary))[1]
    assert summary.gain < 0.005 and float(on_copies) < 0.5


def test_identical_rows_and_groups_share_a_fold():
    rows = ClassifierOutputs(*CLEAN, groups=np.arange(1000) // 2).take(np.r_[:1000, 0, 5])
    rows.groups[-2:] = 600, 601
    groups = fold_blocks(rows, independent_units(rows)).codes
    folds = assign_folds(rows, groups, 5, np.random.default_rng(0))
    assert groups.max() == 499 and (folds[:1000:2] == folds[1:1000:2]).all() and (folds[-2:] == folds[[0, 5]]).all()
    assert np.ptp(np.bincount(folds)) <= 4


def test_equal_rows_share_a_fold_even_if_their_labels_differ():
    logits, labels, features = (np.repeat(array, 6, axis=0) for array in noise_only(250))
    labels[::6] = (labels[::6] + 1) % 4  # As when one of six labels is mistaken.
    assert claimed_gain(*scattered([logits, labels, features])) < 0.02


def test_overlapping_windows_do_not_chain_into_one_block():
    windows = (4 * np.arange(240)[:, None] + np.arange(8)).ravel()
    rows = ClassifierOutputs(*(array[windows] for array in CLEAN), groups=np.arange(1920) // 8)
    blocks = fold_blocks(rows, independent_units(rows)).codes
    assert np.bincount(blocks).max() <= 8 and all(len(set(blocks[windows == row])) == 1 for row in range(964))


@pytest.mark.draws
def test_the_interval_of_the_gain_covers_the_true_gain():
    new, covered = outputs(1, rows=20_000), []
    for seed in range(10, 70):
        rows = outputs(seed, rows=400)
        copies = [np.repeat(array, 1 + np.arange(400) % 3, axis=0) for array in rows]
        calibrator, baseline = fit(*copies), fit(*copies, "temperature")
        low, high = calibrator.summary.gain_interval
        covered.append(low <= 1 - nll(calibrator, new) / nll(baseline, new) <= high)
    assert np.mean(covered) >= 0.95 - 2 * np.sqrt(0.95 * 0.05 / 60)


def test_the_interval_of_the_gain_counts_groups():
    once, often = fit(*CLEAN).summary, fit(*(np.repeat(array, 4, axis=0) for array in CLEAN)).summary
    assert np.diff(often.gain_interval) == pytest.approx(np.diff(once.gain_interval), rel=0.25)


def test_a_few_large_groups_stay_near_one_temperature():
    calibrator = fit(*(array.reshape(4, 250, -1) for array in CLEAN))
    assert nll(calibrator, TEST) == pytest.approx(nll(fit(*CLEAN, "temperature"), TEST), rel=0.01)


@pytest.mark.parametrize("method", ["temperature", "temperature-ece", "adats-fused"])
def test_weights_act_as_repeats_and_zero_leaves_a_row_out(method):
    weights = np.array([0, 1, 1, 4])[CLEAN.labels]
    weighted, repeated = (
        fit(*CLEAN, method, sample_weight=weights),
        fit(*(np.repeat(one, weights, 0) for one in CLEAN), method),
    )
    assert weighted.summary.temperature == pytest.approx(repeated.summary.temperature, rel=1e-4)
    means = [one.predict_proba(TEST.logits, TEST.features).mean(axis=0) for one in (weighted, repeated)]
    np.testing.assert_allclose(*means, atol=0.02)


@pytest.mark.slow
def test_weights_reach_the_papers_method():
    wrong = CLEAN.logits.argmax(axis=1) != CLEAN.labels
    plain, doubting = (fit(*CLEAN, "adats-paper", sample_weight=1 + extra * wrong) for extra in (0, 9))
    assert (
        doubting.temperature(TEST.logits, TEST.features).mean()
        > 1.2 * plain.temperature(TEST.logits, TEST.features).mean()
    )


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(random_state=0),
        RandomForestClassifier(10, random_state=0),
        KNeighborsClassifier(),
        GaussianNB(),
    ],
)
def test_zeros_from_a_model_get_a_floor(model):
    train, copies = outputs(2), 300 if isinstance(model, GaussianNB) else 1  # Copies make naive Bayes underflow.
    model.fit(np.tile(train.features, copies), train.labels)
    seen, new = (model.predict_proba(np.tile(rows.features, copies)) for rows in (CLEAN, TEST))
    assert (seen[range(1000), CLEAN.labels] == 0).any()

    def smoothed(probabilities, labels, log_temperature):
        return -log_softmax(np.log(probabilities + 1e-12) / np.exp(log_temperature), axis=1)[
            range(len(labels)), labels
        ].mean()

    best = minimize_scalar(lambda value: smoothed(seen, CLEAN.labels, value), bounds=(-3, 6)).x
    for method in ("temperature", "adats"):
        calibrator = adats_jax.fit(probabilities=seen, labels=CLEAN.labels, method=method)
        calibrated = calibrator.predict_proba(probabilities=new)
        assert adats_jax.evaluate(calibrated, TEST.labels)["nll"] <= 1.002 * smoothed(new, TEST.labels, best)
        assert calibrator.summary.rows == 1000 and (calibrated.argmax(axis=1) == new.argmax(axis=1)).all()


@pytest.mark.parametrize("factor", [1e8, 1e9, 1e20])
def test_huge_scores_are_refused(factor):
    with pytest.raises(adats_jax.InputError, match="divide them by a constant"):
        fit((CLEAN.logits[:, 1] - CLEAN.logits[:, 0]) * factor, CLEAN.labels == 1)


def test_huge_features_are_refused_or_harmless():
    with pytest.raises(adats_jax.InputError, match="scale them down"):
        fit(CLEAN.logits, CLEAN.labels, CLEAN.features * 1e20, "adats-paper")
    assert fit(CLEAN.logits, CLEAN.labels, CLEAN.features * 1e20).summary.gain == pytest.approx(
        fit(*CLEAN).summary.gain, abs=1e-3
    )


def test_a_class_weighted_model_is_sent_to_the_method_that_mends_it():
    rng = np.random.default_rng(0)
    margin = rng.normal(-1, 1.5, 4000)
    labels = rng.random(4000) < expit(margin - 3.4)
    assert "the default method, auto, can" in str(fit(margin, labels).summary)
    assert fit(margin, labels, method="adats-fused").predict_proba(margin)[:, 1].mean() == pytest.approx(
        labels.mean(), rel=0.05
    )


@pytest.mark.parametrize(("method", "ratio"), [("adats", 0.97), ("adats-fused", 0.8)])
def test_one_calibrator_serves_every_label(method, ratio, tmp_path):
    rows, new = multilabel(), multilabel(1)
    fit(*rows, method, multilabel=True).save(tmp_path / "model.adats")
    calibrator = adats_jax.load(tmp_path / "model.adats")
    calibrated = calibrator.predict_proba(new.logits, new.features)
    alone = [
        fit(rows.logits[:, k], rows.labels[:, k], method="temperature").predict_proba(new.logits[:, k])[:, 1]
        for k in range(4)
    ]
    np.testing.assert_allclose(
        fit(*rows, "temperature", multilabel=True).predict_proba(new.logits), np.transpose(alone), atol=1e-4
    )
    ours, theirs = (
        adats_jax.evaluate(one, new.labels, multilabel=True)["nll"] for one in (calibrated, np.transpose(alone))
    )
    assert ours < ratio * theirs and ((calibrated > 0.5) == (new.logits > 0)).all() == calibrator.keeps_class
    calibrator.export_onnx(tmp_path / "model.onnx")
    served, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"logits": new.logits, "features": new.features}
    )
    np.testing.assert_allclose(served, calibrated, atol=2e-5)
    with pytest.raises(adats_jax.InputError, match="multi-label"):
        calibrator.adapt(new.logits)


@pytest.mark.slow
def test_rare_classes_are_pooled_when_there_are_very_many(monkeypatch, tmp_path):
    monkeypatch.setattr("adats_jax.calibrators.methods.adaptive.pooling.MAX_COLUMNS", 8)
    wide, new = (
        rows._replace(logits=np.pad(rows.logits, ((0, 0), (20, 0)), constant_values=-40), labels=rows.labels + 20)
        for rows in (CLEAN, TEST)
    )
    calibrator = fit(*wide, "adats-fused")
    assert nll(calibrator, new) == pytest.approx(nll(fit(*CLEAN, "adats-fused"), TEST), rel=0.03)
    calibrator.export_onnx(tmp_path / "model.onnx")
    served, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"logits": new.logits, "features": new.features}
    )
    np.testing.assert_allclose(served, calibrator.predict_proba(new.logits, new.features), atol=2e-5)
