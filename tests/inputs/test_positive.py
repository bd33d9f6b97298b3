"""One rule says which class is positive, wherever a binary score, a flag or a cost depends on it."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

import adats_jax
from adats_jax.sklearn import AdaTSClassifier

pytestmark = pytest.mark.filterwarnings("error::adats_jax.CalibrationWarning")


def payments(seed):
    """About 5% are fraud, which comes first in alphabetical order."""
    rng = np.random.default_rng(seed)
    risk = expit(rng.normal(-3.4, 1, 4000))
    labels = np.where(rng.random(4000) < risk, "fraud", "ok")
    return pd.DataFrame({"prob_fraud": risk, "prob_ok": 1 - risk}), labels


(SCORES, LABELS), (NEW_SCORES, NEW_LABELS) = payments(0), payments(1)
IS_FRAUD = NEW_LABELS == "fraud"
PRECISION = average_precision_score(IS_FRAUD, NEW_SCORES["prob_fraud"])


@pytest.fixture(scope="module")
def calibrator():
    return adats_jax.fit(probabilities=SCORES, labels=LABELS)


@pytest.fixture
def files(tmp_path):
    SCORES.assign(label=LABELS).to_csv(tmp_path / "seen.csv", index=False)
    NEW_SCORES.assign(label=NEW_LABELS).to_csv(tmp_path / "new.csv", index=False)
    return tmp_path / "seen.csv", tmp_path / "new.csv"


@pytest.mark.parametrize(
    ("rare", "common", "expected"),
    [
        ("fraud", "ok", "fraud"),
        ("spam", "ham", "spam"),
        ("no", "yes", "yes"),
        ("False", "True", "True"),
        ("0", "1", "1"),
        ("negative", "positive", "positive"),
    ],
)
@pytest.mark.parametrize("rare_first", [True, False])
def test_yes_is_positive_and_otherwise_the_rarer_class(rare, common, expected, rare_first):
    names = [rare, common] if rare_first else [common, rare]
    scores = SCORES.to_numpy()[:, :: 1 if rare_first else -1]
    labels = np.where(LABELS == "fraud", rare, common)
    assert adats_jax.evaluate(scores, labels, class_names=names)["positive_class"] == expected
    calibrator = adats_jax.fit(probabilities=scores, labels=labels, class_names=names, method="temperature")
    assert calibrator.positive == expected


def test_the_binary_scores_are_of_fraud_overall_and_in_segments():
    scores = adats_jax.evaluate(NEW_SCORES, NEW_LABELS, by=np.zeros(4000))
    (segment,) = scores["segments"].values()
    assert [scores["average_precision"], segment["average_precision"]] == pytest.approx([PRECISION] * 2, abs=1e-4)
    assert adats_jax.evaluate(NEW_SCORES, NEW_LABELS, positive="ok")["average_precision"] > 0.97


def test_a_saved_calibrator_flags_fraud(calibrator, tmp_path):
    calibrator.save(tmp_path / "model.adats")
    flagged = adats_jax.load(tmp_path / "model.adats").flag(probabilities=NEW_SCORES, recall=0.9)
    assert flagged[IS_FRAUD].mean() >= 0.9 and flagged[IS_FRAUD].mean() > flagged[~IS_FRAUD].mean() + 0.1


def test_a_class_that_was_named_is_remembered_and_an_unknown_one_refused():
    assert adats_jax.fit(probabilities=SCORES, labels=LABELS, positive="ok", method="temperature").positive == "ok"
    with pytest.raises(adats_jax.InputError, match="positive is 'theft', but the classes are"):
        adats_jax.fit(probabilities=SCORES, labels=LABELS, positive="theft")


@pytest.mark.slow
def test_the_scikit_learn_classifier_follows_the_rule():
    inputs = np.log(SCORES[["prob_fraud"]].to_numpy())
    for positive, column in ((None, 0), ("ok", 1)):
        model = AdaTSClassifier(LogisticRegression(), positive=positive).fit(inputs, LABELS)
        assert model.calibrators_[0].positive == column


def test_a_tracker_judges_segments_by_fraud(calibrator):
    tracker = adats_jax.Tracker(calibrator)
    is_web = np.arange(4000) % 2 == 0
    tracker.observe(probabilities=NEW_SCORES, ids=np.arange(4000), period=1, by=np.where(is_web, "web", "shop"))
    tracker.label(np.arange(4000), np.where(is_web & (np.arange(4000) < 800), "fraud", NEW_LABELS))
    assert "class fraud has a rate of 2" in tracker.history()[-1]["segments"]["web"]["finding"]


def test_costs_are_matched_by_name(calibrator):
    by_name = calibrator.decide(probabilities=NEW_SCORES, costs={"ok": [0, 10], "fraud": [50, 0]})
    np.testing.assert_array_equal(by_name, calibrator.predict_proba(probabilities=NEW_SCORES)[:, 0] > 1 / 6)
    assert 0 < by_name.mean() < 0.1


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"ok": [0, 10]}, "fraud"),
        ({"ok": [0, 10], "theft": [50, 0]}, "theft"),
        ({"ok": [0, 10], "fraud": [50, 0, 5]}, "differ in length"),
        ({"ok": {"pass": 0}, "fraud": {"pass": 50}}, "actions have no names"),
    ],
)
def test_costs_that_do_not_match_the_classes_say_why(calibrator, costs, message):
    with pytest.raises(adats_jax.InputError, match=message):
        calibrator.decide(probabilities=NEW_SCORES, costs=costs)


def test_the_command_names_the_class_and_takes_costs_by_name(adats, files, calibrator, tmp_path):
    model, decided = tmp_path / "model.adats", tmp_path / "decided.npz"
    assert adats("fit", files[0], "-o", model)[0] == 0
    assert "Positive class: fraud" in " ".join(adats("show", model)[1].split())
    assert "The positive class is fraud" in adats("evaluate", files[1], "--calibrator", model)[1]
    scores = json.loads(adats("evaluate", files[1], "--json")[1])
    assert scores["positive_class"] == "fraud" and scores["average_precision"] == pytest.approx(PRECISION, abs=1e-4)
    expected = calibrator.decide(probabilities=NEW_SCORES, costs=[[50, 0], [0, 10]])
    for costs in ("ok=0,10;fraud=50,0", '{"ok": [0, 10], "fraud": [50, 0]}'):
        assert adats("apply", model, files[1], "-o", decided, "--costs", costs)[0] == 0
        np.testing.assert_array_equal(np.load(decided)["action"], expected)
    for costs in ("ok=0,10;50,0", '{"ok": [0, 10], "fraud": [50, 0], "ok": [0, 1]}'):
        assert "each class once" in adats("apply", model, files[1], "-o", decided, "--costs", costs)[2]


@pytest.mark.slow
def test_a_report_is_of_fraud_and_shows_how_seldom_its_sets_cover_it(files, tmp_path):
    comparison = adats_jax.compare(*files, report=tmp_path / "report.html")
    uncalibrated, worst = comparison.rows[0], comparison.coverage[0]
    assert uncalibrated["positive_class"] == "fraud"
    assert uncalibrated["average_precision"] == pytest.approx(PRECISION, abs=1e-4)
    assert worst["class"] == "fraud" and worst["coverage"] < 0.3 and worst["coverage_per_class"] > 0.9
    page = (tmp_path / "report.html").read_text()
    assert "With per_class" in page and f"{worst['coverage']:.0%} for its worst class, fraud" in page
