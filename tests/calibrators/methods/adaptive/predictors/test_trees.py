"""Boosted trees: what they find, what they store, and where they run."""

import functools
import json
import subprocess
import sys

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import adats_jax
from adats_jax.calibrators.methods.adaptive.predictors import boosting, lightgbm_booster
from adats_jax.calibrators.methods.adaptive.predictors.cuts import binned, drifts, private_cuts
from adats_jax.calibrators.methods.adaptive.predictors.trees import Trees, from_lightgbm, without_small_leaves
from adats_jax.calibrators.privacy.owners import stated_owners
from tests.classifiers import SHARED, needs_shared, noise_only


def rush_hours(seed, rows=2000):
    """The classifier misses that two hours of the day are unlike their neighbours. Also gives the true chances."""
    rng = np.random.default_rng(seed)
    hour = rng.integers(24, size=rows)
    margin = rng.normal(0, 1, rows)
    chances = expit(margin - 1 + 4 * np.isin(hour, (8, 17)))
    features = np.column_stack([hour, rng.lognormal(10, 1, rows), rng.normal(size=(rows, 6))]).astype("f4")
    return margin.astype("f4"), rng.random(rows) < chances, features, chances


@functools.cache
def on_rush_hours():
    return adats_jax.fit(*rush_hours(0)[:3])


def stored_trees(calibrator):
    trees = jax.device_get(calibrator.state.scaler.trees)
    return trees.take(trees.values.any(axis=1))


def test_they_find_the_sharp_effect_of_one_column(monkeypatch):
    margin, labels, features, chances = rush_hours(1, rows=5000)
    with_trees = log_loss(labels, on_rush_hours().predict_proba(margin, features))
    monkeypatch.setattr(boosting, "_MAX_COLUMNS", 0)
    without = log_loss(labels, adats_jax.fit(*rush_hours(0)[:3]).predict_proba(margin, features))
    assert with_trees < 1.05 * log_loss(labels, chances)
    assert with_trees < 0.92 * without


def test_an_embedding_gets_none():
    assert adats_jax.fit(*noise_only(300)).state.scaler.trees is None


@pytest.mark.parametrize(("second_name", "is_table"), [("height", True), ("emb_1", False)])
def test_names_of_their_own_make_columns_a_table(second_name, is_table):
    rows = noise_only(300)
    names = ["emb_0", second_name, *(f"emb_{column}" for column in range(2, 64))]
    calibrator = adats_jax.fit(rows.logits, rows.labels, pd.DataFrame(rows.features, columns=names))
    assert (calibrator.state.scaler.trees is not None) == is_table


def test_the_summary_says_when_a_table_is_too_large_for_them(monkeypatch):
    monkeypatch.setattr(boosting, "_MAX_COLUMNS", 4)
    assert "too many columns or classes" in str(adats_jax.fit(*rush_hours(0, rows=200)[:3]).summary)


def test_a_column_that_is_the_same_in_all_of_a_persons_rows_still_gets_cuts():
    people = np.arange(4000) // 20
    cuts = private_cuts(np.random.default_rng(0).normal(size=200)[people], stated_owners(people, 5))
    assert 15 <= len(cuts) < 200 / 5


@pytest.mark.parametrize(("tasks", "classes"), [(1, 2), (1, 3), (3, 2)])
def test_the_arrays_give_what_lightgbm_does(tasks, classes):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(600, 4)).astype("f4")
    labels = (np.abs(table[:, :tasks]) * 2).astype(int) % classes
    cuts = [private_cuts(column, stated_owners(np.arange(600), 5)) for column in table.T]
    hot = np.eye(classes)[labels]
    problem = lightgbm_booster.Problem.of(binned(table, cuts), np.zeros_like(hot), hot, np.ones(600))
    grown = lightgbm_booster.Booster(problem, is_held_out=np.zeros(600, bool))
    for _ in range(8):
        grown.grow()
    has_trees = lightgbm_booster.outputs_with_trees(tasks, classes)
    new = rng.normal(size=(200, 4)).astype("f4")
    ours = from_lightgbm(grown.roots(), cuts, has_trees).padded().predictors(new)["trees"]
    np.testing.assert_allclose(ours[:, has_trees], grown.scores(binned(new, cuts), rounds=8), atol=1e-5)
    assert ours[:, has_trees].std(axis=0).min() > 0.1
    assert not ours[:, ~has_trees].any()


def test_onnx_and_jit_agree_with_it(tmp_path):
    margin, _, features, _ = rush_hours(1, rows=300)
    calibrator = on_rush_hours()
    expected = calibrator.predict_proba(margin, features)
    calibrator.export_onnx(tmp_path / "model.onnx")
    rows = {"logits": np.column_stack([0 * margin, margin]), "features": features}
    (served,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], rows)
    np.testing.assert_allclose(served, expected, atol=1e-5)
    np.testing.assert_allclose(jax.jit(calibrator.predict_proba)(**rows), expected, atol=1e-5)


@pytest.mark.processes
def test_a_saved_calibrator_predicts_without_lightgbm(tmp_path):
    on_rush_hours().save(tmp_path / "model.adats")
    code = (
        "import sys; sys.modules['lightgbm'] = None; import adats_jax;"
        "print(adats_jax.load(sys.argv[1]).predict_proba([0.0], [[8] + [1] * 7])[0, 1])"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "model.adats"], check=True, capture_output=True)
    assert float(done.stdout) == pytest.approx(on_rush_hours().predict_proba([0.0], [[8] + [1] * 7])[0, 1], abs=1e-4)


def test_a_fit_without_lightgbm_names_the_cause(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(RuntimeError, match="needs LightGBM.*libomp"):
        adats_jax.fit(*rush_hours(0, rows=200)[:3])


def test_no_leaf_is_of_under_five_people_and_no_cut_is_a_value():
    margin, labels, features, _ = rush_hours(0)
    people = np.arange(2000) // 20
    features[:, 1] = features[people, 1]  # Each has one income in all their rows, and a bias of their own.
    labels ^= (people % 4 == 0) & (np.arange(2000) % 20 < 16)
    trees = stored_trees(adats_jax.fit(margin, labels, features, groups=people))
    assert (trees.columns == 1).any()
    assert not np.isin(trees.cuts, features).any()
    assert min(len(set(people[rows])) for rows in trees.is_in_leaf(features).T) >= 5


def test_a_leaf_of_four_people_is_dropped_however_many_rows_they_have():
    people = np.arange(400) // 20
    above = Trees(np.zeros((1, 2)), np.float32([[14.5, 15.5]]), np.ones((1, 2)), np.ones((2, 1)))
    kept = without_small_leaves(above, np.float32(people[:, None]), stated_owners(people, 5))
    assert kept.cuts.tolist() == [[14.5]]


def test_a_cut_says_nothing_of_the_row_beside_it():
    owners = stated_owners(np.arange(600), 5)
    amounts = np.append(np.zeros(596), [1234.5, 2e4, 3e4, 4e4])
    assert not len(private_cuts(amounts, owners))
    amounts[0] = 5e4
    (cut,) = private_cuts(amounts, owners)
    assert cut == pytest.approx(amounts.sum() / 5 / 2, rel=0.25)


def test_a_column_drifts_only_if_its_level_moves_along_the_rows():
    folds = np.arange(1000) // 200
    columns = np.random.default_rng(0).normal(size=(100, 1000))
    assert not any(drifts(column, folds, units=1000) for column in columns)
    assert all(drifts(column + 0.3 * folds, folds, units=1000) for column in columns)


@needs_shared
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize("name", ["bikes-ordered", "covid-ordered", "hotel-ordered"])
def test_on_later_rows_it_keeps_up_with_a_boosted_residual(name):
    """The rows of covid-ordered are sorted by an unnamed day, and another column gives the label away for a while."""
    table = np.load(SHARED / "tables-tuned" / f"{name}.npz")
    peer = json.loads((SHARED / "tables-tuned" / "peers.json").read_text())["boosted residual"]
    seen, new = slice(int(table["calibration_rows"])), slice(int(table["calibration_rows"]), None)
    scores, features, labels = table["mlp"], table["features"].astype("f4"), table["labels"]
    calibrator = adats_jax.fit(probabilities=scores[seen], features=features[seen], labels=labels[seen])
    calibrated = calibrator.predict_proba(probabilities=scores[new], features=features[new])
    assert adats_jax.evaluate(calibrated, labels[new])["nll"] < 1.04 * peer[f"{name}/mlp/all"]


def test_several_labels_a_row_each_get_their_own():
    margin, labels, features, _ = rush_hours(0)
    logits = np.column_stack([margin, -margin])
    calibrator = adats_jax.fit(logits, np.column_stack([labels, ~labels]), features, multilabel=True)
    at_eight, at_nine = calibrator.predict_proba(np.zeros((2, 2)), [[hour, 2e4] + [0] * 6 for hour in (8, 9)])
    assert at_eight[0] > 0.8 > 0.4 > at_nine[0]
    assert at_eight[1] < 0.2 < 0.6 < at_nine[1]
