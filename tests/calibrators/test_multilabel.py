import collections
import functools

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

import adats_jax

RATES = np.array([0.4, 0.2, 0.05])
EFFECTS = np.random.default_rng(0).normal(size=(3, 8)) * 0.6


def rows(seed, count=1500, rates=RATES):
    """Independent labels, each of which moves the features. The overconfident logits see half of those."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((count, 3)) < rates).astype(int)
    features = labels @ EFFECTS + rng.normal(size=(count, 8))
    logits = 2 * (1.5 * (labels - 0.5) + rng.normal(size=(count, 3))) * 1.5 + 2 * np.log(RATES / (1 - RATES))
    return {"logits": np.float32(logits), "features": np.float32(features)}, labels


def with_holes(labels, mark=-100):
    return np.where(np.random.default_rng([0, 7]).random(labels.shape) < 0.4, mark, labels)


(SEEN, LABELS), (NEW, TRUTH) = rows(0), rows(1, 6000)


@functools.cache
def fit(method):
    return adats_jax.fit(**SEEN, labels=with_holes(LABELS), multilabel=True, method=method)


def test_each_label_learns_from_its_known_cells():
    said = fit("temperature").predict_proba(NEW["logits"])
    for label, known in enumerate((with_holes(LABELS) >= 0).T):
        alone = adats_jax.fit(SEEN["logits"][known, label], LABELS[known, label], method="temperature")
        np.testing.assert_allclose(said[:, label], alone.predict_proba(NEW["logits"][:, label])[:, 1], atol=1e-3)
    fused = fit("auto").predict_proba(**NEW)
    assert fused.mean(axis=0) == pytest.approx(RATES, rel=0.2)  # Taken as no, the holes would cost 40%.
    assert log_loss(TRUTH.ravel(), fused.ravel()) < 0.9 * log_loss(TRUTH.ravel(), said.ravel())


def test_unknown_cells_are_left_out_of_scores_whatever_marks_them():
    said, known = expit(SEEN["logits"]), with_holes(LABELS) >= 0
    scores = adats_jax.evaluate(said, with_holes(LABELS), multilabel=True)
    assert scores["nll"] == pytest.approx(log_loss(LABELS[known], said[known]), rel=1e-3)
    assert scores["auroc"] == pytest.approx(roc_auc_score(LABELS[known], said[known]), rel=1e-5)
    each = [adats_jax.evaluate(said[own, label], LABELS[own, label]) for label, own in enumerate(known.T)]
    assert scores["classwise_ece"] == pytest.approx(np.mean([one["classwise_ece"] for one in each]), rel=1e-4)
    for labels in (with_holes(LABELS, np.nan), pd.DataFrame(with_holes(LABELS, np.nan)).astype("Int8")):
        assert adats_jax.evaluate(said, labels, multilabel=True, ignore_label=np.nan) == scores
    with pytest.raises(adats_jax.InputError, match="give it as ignore_label"):  # A blank may as well mean no.
        adats_jax.evaluate(said, with_holes(LABELS, np.nan), multilabel=True)


@pytest.mark.slow
def test_sets_flags_and_actions_are_for_each_label_here_and_in_onnx(tmp_path):
    fit("auto").save(tmp_path / "model.adats")
    calibrator, costs = adats_jax.load(tmp_path / "model.adats"), [[[0, 1], [miss, 0]] for miss in (1, 3, 9)]
    sets, flagged = calibrator.predict_set(**NEW, coverage=0.9), calibrator.flag(**NEW, recall=0.8)
    assert sets[TRUTH == 1].mean() == pytest.approx(0.9, abs=0.03)
    assert not sets.any(axis=1).all()
    np.testing.assert_array_equal(
        flagged, calibrator.predict_proba(**NEW) >= np.where(flagged, calibrator.predict_proba(**NEW), 1).min(axis=0)
    )
    actions = calibrator.decide(**NEW, costs=costs)
    np.testing.assert_array_equal(actions, calibrator.predict_proba(**NEW) > [0.5, 0.25, 0.1])
    with pytest.warns(adats_jax.CalibrationWarning, match="nothing is flagged for these: 2$"):
        assert calibrator.flag(**NEW, precision=0.85).any(axis=0).tolist() == [True, True, False]
    calibrator.export_onnx(tmp_path / "model.onnx", novelty=True, coverage=0.9, costs=costs, recall=0.8)
    _, _, novelty, *served = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, NEW)
    np.testing.assert_array_equal(served, [sets, actions, flagged])
    assert novelty.mean() == pytest.approx(0.5, abs=0.03)


def test_monitor_tells_what_moved():
    monitor = fit("auto").monitor
    moved, labels = rows(2, rates=[0.4, 0.2, 0.25])
    drift = monitor(**moved)
    assert drift.kind == "classes"
    assert drift.class_shares == pytest.approx(labels.mean(axis=0), abs=0.05)
    assert monitor(NEW["logits"], NEW["features"] + 0.5).kind == "inputs"
    assert not monitor(NEW["logits"] / 2).has_estimate
    assert monitor(NEW["logits"], NEW["features"][::-1]).features_broken
    wrong = monitor(
        **NEW, labels=np.where(np.arange(6000)[:, None] < [6000, 600, 6000], TRUTH[:, ::-1], -100), trust_labels=True
    )
    assert wrong.kind == "labels"
    assert wrong.accuracy == pytest.approx(((NEW["logits"] > 0) == TRUTH[:, ::-1]).mean(), abs=0.015)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a coverage of 0.9 needs more", "ignore:the calibration rows cannot promise")
@pytest.mark.parametrize("repeats", [1, 4])
def test_the_promises_hold_over_many_draws_with_groups_and_weights(repeats):
    def grouped(seed, count):
        own, labels = rows(seed, count)
        rng, chosen = np.random.default_rng([seed, 1]), np.arange(count).repeat(repeats)
        own = {name: values[chosen] + 0.01 * rng.normal(size=values[chosen].shape) for name, values in own.items()}
        return own | {"groups": chosen, "sample_weight": rng.lognormal(0, 0.1 * repeats, count)[chosen]}, labels[chosen]

    kinds, held, coverage, recalls = collections.Counter(), [], [], []
    for seed in range(10, 210, 2):
        (seen, labels), (batch, truth) = grouped(seed, 500), grouped(seed + 1, 300)
        calibrator = adats_jax.fit(**seen, labels=with_holes(labels), multilabel=True, method="temperature")
        drift, accuracy = calibrator.monitor(**batch), ((batch["logits"] > 0) == truth).mean(axis=1)
        kinds.update([drift.kind, calibrator.monitor(**batch, labels=with_holes(truth)).kind])
        held.append(
            drift.accuracy_interval[0]
            <= np.average(accuracy, weights=batch["sample_weight"])
            <= drift.accuracy_interval[1]
        )
        sets = [calibrator.predict_set(NEW["logits"], coverage=0.9, per_class=one) for one in (False, True)]
        coverage.append([sets[0][TRUTH == 1].mean(), sets[1][TRUTH[:, 2] == 1, 2].mean()])
        recalls.append((calibrator.flag(NEW["logits"], recall=0.8) * TRUTH).sum(axis=0) / TRUTH.sum(axis=0))
    assert kinds["none"] >= 190
    assert np.mean(held) >= 0.95 - 2 * np.sqrt(0.95 * 0.05 / 100)
    assert (np.mean(np.array(recalls) >= 0.8, axis=0) >= 0.9).all()
    assert np.mean(recalls, axis=0)[0] < 0.9
    assert (np.mean(coverage, axis=0) > [0.893, 0.88]).all()
    assert (np.mean(coverage, axis=0) < [0.93, 0.97]).all()


def test_labels_that_are_as_common_as_ever_but_of_other_rows_contradict_monitor():
    assert fit("temperature").monitor(**NEW, labels=TRUTH).kind == "none"
    assert fit("temperature").monitor(**NEW, labels=TRUTH[::-1]).kind == "labels"
