"""Binary models with few positives, whose scores are too high."""

import functools
import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import adats_jax
from tests.classifiers import ROOT, SHARED, fitted, needs_shared, outputs
from tests.populations import down_sampled, draws

pytestmark = pytest.mark.filterwarnings("error::adats_jax.CalibrationWarning")
ROWS, NEW = draws(down_sampled, 20_000, 2)


@functools.cache
def fit(method):
    return adats_jax.fit(**ROWS, method=method)


def mean(calibrator):
    return calibrator.predict_proba(NEW["logits"])[:, 1].mean()


def resampled():
    """As few negatives as the model was trained on, so that its scores are right for these rows."""
    rows = down_sampled(np.random.default_rng(5), 60_000)
    kept = (rows["labels"] == 1) | (np.random.default_rng(6).random(60_000) < np.exp(-3.5))
    return {name: values[kept] for name, values in rows.items()}


@pytest.mark.slow
def test_the_scores_and_the_plot_show_what_ece_hides():
    said = fit("temperature").predict_proba(NEW["logits"])
    scores = adats_jax.evaluate(said, NEW["labels"])
    assert scores["ece"] < 0.01
    assert scores["positive_ece"] > 0.2
    assert scores["observed_to_expected"] == pytest.approx(0.08, abs=0.01)
    axes = adats_jax.plot_reliability(said, NEW["labels"], Figure().add_subplot())
    probability, rate = axes.lines[0].get_xydata().T
    assert (rate < probability / 4).all()
    assert axes.get_xscale() == "logit"
    assert axes.get_xlim()[0] < 0.001


def test_adats_warns_of_its_bias_and_the_default_mends_it():
    with pytest.warns(adats_jax.CalibrationWarning, match="biased.*the default method") as caught:
        kept = adats_jax.fit(**ROWS, method="adats")
    assert len(caught) == 1
    assert mean(kept) > 0.1
    auto = adats_jax.fit(**ROWS)
    assert mean(auto) == pytest.approx(0.021, abs=0.002)
    platt = LogisticRegression(C=1e9).fit(ROWS["logits"][:, None], ROWS["labels"]).predict_proba(NEW["logits"][:, None])
    assert log_loss(NEW["labels"], auto.predict_proba(NEW["logits"])) < 1.005 * log_loss(NEW["labels"], platt)


def test_auto_mends_a_bias_from_a_handful_of_positives(tmp_path):
    rng = np.random.default_rng(0)
    truth = rng.normal(-5, 0.6, 1000)
    logits, labels = truth + 3.7, rng.random(1000) < expit(truth)
    adats_jax.fit(logits, labels, method="auto").save(tmp_path / "auto.adats")
    auto = adats_jax.load(tmp_path / "auto.adats")
    assert auto.predict_proba(logits)[:, 1].mean() == pytest.approx(labels.mean(), rel=0.15)
    assert auto.adapt(logits, class_shares=[0.95, 0.05]).predict_proba(logits)[:, 1].mean() > 0.04
    of_labels = adats_jax.fit(logits[:, None], labels[:, None], multilabel=True)
    assert of_labels.predict_proba(logits[:, None]).mean() == pytest.approx(labels.mean(), rel=0.15)


def test_a_bias_that_sits_in_a_few_rows_is_found():
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 1.5, 12_000)
    summary = adats_jax.fit(truth + 0.55, rng.random(12_000) < expit(truth), method="auto").summary
    assert summary.gain_interval[0] > 0
    assert summary.changed > 0.08 * 12_000


@pytest.mark.slow
def test_the_verdict_passes_over_a_biased_method(tmp_path):
    comparison = adats_jax.compare(ROWS, NEW, methods=["adats", "auto"], save=tmp_path / "best.adats")
    assert comparison.recommended == "auto"
    assert [row["is_biased"] for row in comparison.rows] == [True, True, True, False]
    assert mean(adats_jax.load(tmp_path / "best.adats")) == pytest.approx(0.021, abs=0.002)
    assert "without raising the NLL. Compare auto too" in adats_jax.compare(ROWS, NEW, methods=["adats"]).verdict


@pytest.mark.slow
def test_the_verdict_takes_the_less_biased_method_when_neither_fits():
    kept = (NEW["labels"] == 0) | (np.arange(20_000) % 12 == 0)
    scarce = {name: values[kept] for name, values in NEW.items()}
    comparison = adats_jax.compare(ROWS, scarce, methods=["adats", "auto"])
    assert all(row["is_biased"] for row in comparison.rows)
    assert comparison.recommended == "auto"


def test_few_positives_raise_no_doubt_but_shuffled_ones_do():
    for rows in draws(down_sampled, 400, 20):
        if rows["labels"].any():
            adats_jax.fit(**rows, method="temperature")
    with pytest.warns(adats_jax.CalibrationWarning, match="no better than chance"):
        adats_jax.fit(ROWS["logits"], NEW["labels"], method="temperature")


def test_told_shares_are_reached_by_a_fit_that_found_no_bias(tmp_path):
    fused = adats_jax.fit(**resampled(), method="auto")
    fused.adapt(NEW["logits"], class_shares=[0.98, 0.02]).save(tmp_path / "adapted.adats")
    assert mean(adats_jax.load(tmp_path / "adapted.adats")) == pytest.approx(0.02, abs=0.002)
    with pytest.warns(adats_jax.CalibrationWarning, match="still gets a mean probability of 0.1"):
        adats_jax.fit(**resampled(), method="temperature").adapt(NEW["logits"], class_shares=[0.98, 0.02])


def test_a_fall_back_of_format_three_gets_that_freedom_when_it_is_adapted():
    old = adats_jax.load(ROOT / "tests/fixtures/fallback-3/adats-fused.adats")
    assert old.keeps_class
    assert mean(old) > 0.25
    assert mean(old.adapt(NEW["logits"], class_shares=[0.98, 0.02])) == pytest.approx(0.02, abs=0.002)


def test_broken_features_leave_adats_fused_its_class_bias():
    new = outputs(1)
    rows = new.labels < 2
    adapted = fitted("auto").adapt(new.logits[rows], new.features[rows][::-1], class_shares=[0.5, 0.5, 0, 0])
    assert not adapted.uses_features
    assert adapted.predict_proba(new.logits).argmax(axis=1).max() == 1


def test_class_shares_undo_the_resampling_of_calibration_rows():
    calibrator = adats_jax.fit(**resampled(), method="auto", class_shares={1: 0.021, 0: 0.979})
    assert mean(calibrator) == pytest.approx(0.021, abs=0.002)
    assert calibrator.monitor(NEW["logits"]).kind == "none"
    flagged = calibrator.flag(NEW["logits"], precision=0.06)
    assert NEW["labels"][flagged].mean() >= 0.06
    assert flagged.mean() > 0.02
    assert 0.03 < calibrator.flag(NEW["logits"], share=0.05).mean() <= 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": np.zeros(20_000), "class_shares": [0.9, 0.1]}, "class 1 a share of 0.1, but it has no rows"),
        ({"class_shares": [98, 2]}, "sum to 1"),
        ({"logits": ROWS["logits"][:, None], "labels": ROWS["labels"][:, None], "multilabel": True}, "sample_weight"),
    ],
)
def test_class_shares_that_cannot_be_used_say_why(options, message):
    with pytest.raises(adats_jax.InputError, match=message):
        adats_jax.fit(**ROWS | {"class_shares": [0.9, 0.1]} | options)


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(("name", "best_peer"), [("mammography-forest", 0.0492), ("mammography-lgbm", 0.0558)])
def test_auto_is_no_worse_than_scikit_learn_on_mammography(name, best_peer):
    calibration, test = (dict(np.load(SHARED / "outputs" / name / f"{one}.npz")) for one in ("calibration", "test"))
    labels, calibrator = test.pop("labels"), adats_jax.fit(**calibration, method="auto")
    with warnings.catch_warnings(action="ignore"):
        assert log_loss(labels, calibrator.predict_proba(**test)) < 1.005 * best_peer
