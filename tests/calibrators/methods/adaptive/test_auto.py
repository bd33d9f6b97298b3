"""What `fit` gives with every default kept."""

import functools

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import entropy
from sklearn.metrics import log_loss, roc_auc_score

import adats_jax
from tests.classifiers import SHARED, calibrated_margins, fitted, needs_shared, nll, noise_only, outputs
from tests.populations import inputs

CLEAN, TEST = outputs(), outputs(1, rows=3000)


def test_the_class_is_corrected_where_that_pays_and_the_summary_says_how_often():
    calibrator = adats_jax.fit(*CLEAN)
    changed = calibrator.predict_proba(TEST.logits, TEST.features).argmax(axis=1) != TEST.logits.argmax(axis=1)
    share = calibrator.summary.changed / len(CLEAN.labels)
    assert calibrator.method == "auto"
    assert share == pytest.approx(changed.mean(), abs=0.05)
    assert f"({share:.1%})" in str(calibrator.summary)


def test_the_default_has_a_second_name():
    assert nll(fitted("adats-fused"), TEST) == nll(fitted("auto"), TEST)


def test_a_calibrated_score_is_still_free_to_cross_one_half():
    calibrator = adats_jax.fit(*calibrated_margins(0, 5000))
    assert calibrator.method == "auto"
    assert not calibrator.keeps_class
    margin, labels = calibrated_margins(1, 4000, shift=2.0)
    tracker = adats_jax.Tracker(calibrator)
    for period, rows in enumerate(np.split(np.arange(4000), 4)):
        tracker.observe(margin[rows], ids=rows, period=period)
        tracker.label(rows, labels[rows])
    served = tracker.calibrator.predict_proba(np.sort(margin))[:, 1]
    assert (np.diff(served) > -1e-6).all()
    assert np.mean(np.abs(served - 0.5) < 0.01) < 0.02
    assert np.mean(served > 0.5) == pytest.approx(np.mean(margin > -2), abs=0.03)


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize(("rows", "bound"), [(30, 1.05), (200, 1.02), (1000, 1.005)])
def test_with_nothing_more_to_learn_it_stays_near_one_temperature(rows, bound):
    new = noise_only(3000, seed=99)
    ratios = []
    for seed in range(6):
        seen = noise_only(rows, seed)
        ratios.append(nll(adats_jax.fit(*seen), new) / nll(adats_jax.fit(*seen, method="temperature"), new))
    assert np.mean(ratios) < bound


def test_with_no_mistakes_it_is_still_free_to_change_the_class():
    with pytest.warns(adats_jax.CalibrationWarning, match="no mistakes"):
        calibrator = adats_jax.fit(CLEAN.logits, CLEAN.logits.argmax(axis=1), trust_labels=True)
    assert calibrator.method == "auto"
    assert not calibrator.keeps_class


def passing_fashions(seed):
    """Each of 20 months has a rate of its own, which no later month repeats. The date is a feature."""
    rng = np.random.default_rng(seed)
    month = np.repeat(np.arange(20), 100)
    margin = rng.normal(0, 1.5, 2000)
    labels = rng.random(2000) < expit(margin + rng.normal(0, 1.5, 20)[month])
    return margin, labels, np.eye(20)[month]


def test_what_holds_only_for_a_stretch_of_the_rows_is_no_gain():
    rows = passing_fashions(0)
    order = np.random.default_rng(0).permutation(2000)
    assert adats_jax.fit(*rows).summary.gain < 0.03
    assert adats_jax.fit(*(array[order] for array in rows)).summary.gain > 0.1


SORT_KEYS = {
    "label": CLEAN.labels,
    "predicted class": CLEAN.logits.argmax(axis=1),
    "confidence": softmax(CLEAN.logits, axis=1).max(axis=1),
    "entropy": entropy(softmax(CLEAN.logits, axis=1), axis=1),
    "margin": np.diff(np.sort(CLEAN.logits))[:, -1],
    "one probability": softmax(CLEAN.logits, axis=1)[:, 1],
    "one logit": -CLEAN.logits[:, 2],
}


@functools.cache
def nll_when_shuffled():
    """The mean of a few orders, since any one of them is up to 1% from another."""
    orders = (np.random.default_rng(seed).permutation(len(CLEAN.labels)) for seed in range(4))
    return np.mean([nll(adats_jax.fit(*(array[order] for array in CLEAN)), TEST) for order in orders])


@pytest.mark.parametrize("key", SORT_KEYS)
@pytest.mark.slow
def test_a_sorted_file_is_as_good_as_a_shuffled_one(key):
    order = np.argsort(SORT_KEYS[key], kind="stable")
    calibrator = adats_jax.fit(*(array[order] for array in CLEAN))
    assert nll(calibrator, TEST) == pytest.approx(nll_when_shuffled(), rel=0.01)


def test_huge_scores_are_refused_and_none_is_taken_for_a_filler():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(1500, 3))
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
    with pytest.raises(adats_jax.InputError, match="divide them by a constant"):
        adats_jax.fit(3e10 * truth, labels)


def hypothyroid():
    """A forest, with 200 calibration rows."""
    table = np.load(SHARED / "tables" / "hypothyroid.npz")
    rows = {"probabilities": table["forest"], "features": table["features"], "labels": table["labels"]}
    parts = slice(200), slice(int(table["calibration_rows"]), None)
    return [{name: values[part] for name, values in rows.items()} for part in parts]


def claims():
    """Insurance fraud, calibrated on one year and tested on the next."""
    return [dict(np.load(SHARED / "later" / "claims-lgbm" / f"{name}.npz")) for name in ("calibration", "test")]


@needs_shared
def test_few_rows_leave_a_good_forest_no_worse():
    calibration, test = hypothyroid()
    calibrated = adats_jax.fit(**calibration).predict_proba(**inputs(test))
    assert log_loss(test["labels"], calibrated[:, 1]) <= log_loss(test["labels"], test["probabilities"][:, 1])


@needs_shared
@pytest.mark.slow
def test_a_year_later_the_ranking_and_the_recall_hold():
    calibration, test = claims()
    calibrator = adats_jax.fit(**calibration)
    assert roc_auc_score(test["labels"], calibrator.predict_proba(**inputs(test))[:, 1]) >= 0.7735  # It was 0.774.
    assert calibrator.flag(**inputs(test), recall=0.8)[test["labels"] == 1].mean() >= 0.75


@needs_shared
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize("files", [hypothyroid, claims])
def test_the_verdict_is_not_behind_one_temperature_in_both_nll_and_auroc(files):
    comparison = adats_jax.compare(*files())
    rows = {row["method"]: row for row in comparison.rows}
    chosen, baseline = rows[comparison.recommended], rows["temperature"]
    assert chosen["nll"] <= baseline["nll"] or chosen["auroc"] >= baseline["auroc"]
