"""One rule says which class is positive, wherever a binary score, a flag or a cost depends on it."""

import json
import warnings

import numpy as np
import onnx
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
def test_yes_is_positive_and_otherwise_a_rare_class(rare, common, expected, rare_first):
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
    assert flagged[IS_FRAUD].mean() >= 0.9
    assert flagged[IS_FRAUD].mean() > flagged[~IS_FRAUD].mean() + 0.1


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
    assert scores["positive_class"] == "fraud"
    assert scores["average_precision"] == pytest.approx(PRECISION, abs=1e-4)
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
    assert worst["class"] == "fraud"
    assert worst["coverage"] < 0.3
    assert worst["coverage_per_class"] > 0.9
    page = (tmp_path / "report.html").read_text()
    assert "With per_class" in page
    assert f"{worst['coverage']:.0%} for its worst class, fraud" in page


def reviews(seed, share=0.5):
    rng = np.random.default_rng(seed)
    of_dog = expit(rng.normal(1.2 * np.log(share / (1 - share)), 1, 400))
    return pd.DataFrame({"cat": 1 - of_dog, "dog": of_dog}), np.where(rng.random(400) < of_dog, "dog", "cat")


@pytest.mark.parametrize(("share", "allowed"), [(0.5, {None}), (0.33, {None, "dog"}), (0.67, {None, "cat"})])
def test_the_positive_class_never_changes_between_refits(share, allowed):
    draws = [reviews(seed, share) for seed in range(20)]
    found = {adats_jax.fit(probabilities=said, labels=labels, method="temperature").positive for said, labels in draws}
    assert found == allowed


@pytest.mark.slow
def test_without_a_positive_class_a_call_that_needs_one_asks(adats, tmp_path):
    scores, labels = reviews(0)
    calibrator = adats_jax.fit(probabilities=scores, labels=labels, method="temperature")
    calibrator.save(tmp_path / "model.adats")
    with pytest.raises(adats_jax.InputError, match="say which to flag with positive="):
        adats_jax.load(tmp_path / "model.adats").flag(probabilities=scores, recall=0.8)
    assert calibrator.flag(probabilities=scores, recall=0.8, positive="cat")[labels == "cat"].mean() >= 0.8

    of_either = adats_jax.evaluate(scores, labels, by=np.zeros(400))
    for found in (of_either, of_either["segments"][0]):
        assert not found.keys() & {"positive_class", "average_precision", "observed_to_expected"}
    assert of_either["auroc"] == pytest.approx(adats_jax.evaluate(scores, labels, positive="cat")["auroc"])
    scores.add_prefix("prob_").assign(label=labels).to_csv(tmp_path / "a.csv")
    assert "(--positive)" in adats("evaluate", tmp_path / "a.csv")[1]


@pytest.mark.slow
def test_a_comparison_and_scikit_learn_do_without_a_positive_class(tmp_path):
    scores, labels = reviews(0)
    comparison = adats_jax.compare({"probabilities": scores, "labels": labels}, report=tmp_path / "report.html")
    assert "positive_class" not in comparison.rows[0]
    assert "Neither class is positive" in (tmp_path / "report.html").read_text()
    assert AdaTSClassifier(LogisticRegression()).fit(scores, labels).calibrators_[0].positive is None


@pytest.mark.parametrize("columns", ["prob_negative,prob_positive", "negative_score,positive_score", "m_no,m_yes"])
def test_a_word_beside_the_class_names_hides_no_positive_class(columns, adats, tmp_path):
    scores, labels = reviews(0, share=0.8)
    scores.set_axis(columns.split(","), axis=1).assign(label=1 * (labels == "dog")).to_csv(tmp_path / "a.csv")
    found = json.loads(adats("evaluate", tmp_path / "a.csv", "--probabilities", columns, "--json")[1])
    assert found["positive_class"] in ("positive", "m_yes")


def test_every_output_about_the_positive_class_names_it(adats, files, calibrator, tmp_path):
    assert "The positive class is fraud." in str(calibrator.summary)
    assert adats_jax.evaluate([[0.8, 0.2], [0.3, 0.7]], [0, 1], positive=0)["positive_class"] == 0
    calibrator.save(tmp_path / "model.adats")
    output = adats("apply", tmp_path / "model.adats", files[1], "-o", tmp_path / "out.csv", "--recall", 0.8)[1]
    assert "those of class fraud" in output
    calibrator.export_onnx(tmp_path / "model.onnx", recall=0.8, positive="ok")
    properties = {one.key: one.value for one in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(properties["flagged_class"]) == "ok"


def test_a_lone_score_is_never_read_as_the_opposite_class(adats, calibrator, tmp_path):
    warnings.filterwarnings("ignore", ".*lacks the calibrator")
    risk = NEW_SCORES["prob_fraud"]
    calibrator.save(model := tmp_path / "model.adats")
    risk.rename("probability").to_csv(later := tmp_path / "later.csv")
    command = "apply", model, later, "-o", tmp_path / "out.npy"
    assert "(--probability-of fraud)" in adats(*command)[2]
    assert not (tmp_path / "out.npy").exists()
    assert adats(*command, "--probability-of", "fraud")[0] == 0
    expected = calibrator.predict_proba(probabilities=NEW_SCORES)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
    np.testing.assert_allclose(calibrator.predict_proba(probabilities=risk), expected, atol=1e-5)
    with pytest.raises(adats_jax.InputError, match="the positive class is the first"):
        calibrator.predict_proba(probabilities=risk.to_numpy())


@pytest.mark.parametrize("stated", [{"probabilities": SCORES["prob_fraud"]}, {"probability_of": "fraud"}])
def test_a_fit_on_a_lone_score_remembers_its_class(stated):
    rows = {"probabilities": SCORES["prob_fraud"].to_numpy(), "labels": LABELS, "class_names": ["fraud", "ok"]}
    with pytest.raises(adats_jax.InputError, match="probability_of="):
        adats_jax.fit(**rows)
    risk = NEW_SCORES["prob_fraud"].to_numpy()
    later = adats_jax.fit(**rows | stated, method="temperature").predict_proba(probabilities=risk)
    assert np.corrcoef(later[:, 0], risk)[0, 1] > 0.99


@pytest.mark.parametrize("rows", [5, 1500])
def test_truth_values_are_refused_where_the_positive_class_is_first(rows, calibrator, adats, tmp_path):
    tracker = adats_jax.Tracker(calibrator, path=tmp_path / "tracked")
    tracker.observe(probabilities=NEW_SCORES, ids=range(4000), period=1)
    for labels in (IS_FRAUD[:rows], [*IS_FRAUD[: rows - 1].tolist(), None]):
        with pytest.raises(adats_jax.InputError, match="True may mean fraud"):
            tracker.label(range(rows), labels)
    pd.DataFrame({"id": range(rows), "is_fraud": IS_FRAUD[:rows]}).to_csv(tmp_path / "late.csv")
    command = "track", tmp_path / "tracked", "--outcomes", tmp_path / "late.csv", "--labels", "is_fraud"
    assert "(--label-names ok,fraud)" in adats(*command)[2]
    assert tracker.history()[0]["labelled"] == 0

    assert adats(*command, "--label-names", "ok,fraud")[0] == 0
    by_name = adats_jax.Tracker(calibrator)
    by_name.observe(probabilities=NEW_SCORES, ids=range(4000), period=1)
    by_name.label(range(rows), NEW_LABELS[:rows])
    assert tracker.history()[0]["accuracy"] == by_name.history()[0]["accuracy"]


def test_truth_values_are_refused_by_a_fit_and_a_monitor_too(calibrator):
    with pytest.raises(adats_jax.InputError, match="True may mean fraud"):
        calibrator.monitor(probabilities=NEW_SCORES, labels=IS_FRAUD)
    with pytest.raises(adats_jax.InputError, match="True may mean fraud"):
        adats_jax.fit(probabilities=NEW_SCORES[:5], labels=IS_FRAUD[:5], positive="fraud")
    in_order = adats_jax.evaluate(NEW_SCORES[["prob_ok", "prob_fraud"]], IS_FRAUD)
    assert in_order["average_precision"] == pytest.approx(PRECISION, abs=1e-4)
