"""One score a row may be of class 1, of class 0, or of the predicted class."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax

import adats_jax
from adats_jax.files.loading import Reader
from adats_jax.files.roles import Names
from tests.files.five_rows import CONFIDENCE, LABELS, NAMES, PREDICTED, SAID, assert_known_scores, save

OF_0, OF_1 = SAID.T
TOLD = {
    "PyCaret": ({"y": LABELS, "prediction_label": PREDICTED, "prediction_score": CONFIDENCE}, ""),
    "PyCaret, flagged": (
        {"Purchase": NAMES[LABELS], "prediction_label": NAMES[PREDICTED], "prediction_score": CONFIDENCE},
        "--labels Purchase --probabilities prediction_score",
    ),
    "class 1 beside its prediction": ({"y": LABELS, "pred": PREDICTED, "prob": OF_1}, ""),
    "class 1 with a moved threshold": ({"y": LABELS, "pred": 1 * (OF_1 > 0.2), "prob": OF_1}, ""),
    "class 1 beside its duplicate": ({"y": LABELS, "y_pred": OF_1, "prob": OF_1}, ""),
    "confidence beside predictions and scores": (
        {"y": LABELS, "pred": PREDICTED, "y_pred": OF_1, "confidence": CONFIDENCE},
        "",
    ),
    "class 1 beside bands": ({"y": LABELS, "pred": ["low", "high", "mid", "high", "low"], "prob": OF_1}, ""),
    "class 0 by its name": ({"prob_good": OF_0, "y": LABELS}, "--probabilities prob_good --class-names good,poor"),
    "class 0 by the labels": ({"prob_good": OF_0, "y": NAMES[LABELS]}, "--probabilities prob_good"),
    "class 0 before the word": ({"Good Score": OF_0, "y": NAMES[LABELS]}, "--probabilities 'good score'"),
    "class 0 as no": ({"p_no": OF_0, "y": LABELS}, "--probabilities p_no"),
    "class 0 as p0": ({"p0": OF_0, "p1": OF_1, "y": LABELS}, "--probabilities p0"),
    "class 0 by a flag": ({"risk": OF_0, "y": LABELS}, "--probabilities risk --probability-of 0"),
    "the longer name": ({"prob_not_ok": OF_1, "y": LABELS}, "--probabilities prob_not_ok --class-names ok,not_ok"),
    "the first of 1 and 2": ({".pred_1": OF_0, "y": LABELS + 1}, "--probabilities .pred_1"),
    "the second of -1 and 1": ({"prob_1": OF_1, "y": 2 * LABELS - 1}, "--probabilities prob_1"),
    "class 1 as yes": ({"y": np.array(["No", "Yes"])[LABELS], "prob": OF_1}, ""),
    "a flag beside two predictions": (
        {"y": LABELS, "pred": LABELS, "y_pred": LABELS, "p": OF_1},
        "--probabilities p --probability-of 1",
    ),
    "a flag against the name": ({"prob_0": OF_1, "y": LABELS}, "--probabilities prob_0 --probability-of 1"),
}
# The name, or else the default, is refuted by the predicted classes or cannot apply.
MISNAMED = {
    "confidence": ({"true_label": LABELS, "predicted_class": PREDICTED, "probability": CONFIDENCE}, ""),
    "confidence of names": ({"truth": NAMES[LABELS], "Prediction": NAMES[PREDICTED], "prob": CONFIDENCE}, ""),
    "confidence of truth values": ({"y": LABELS > 0, "y_pred": PREDICTED * 1.0, "y_prob": CONFIDENCE}, ""),
    "confidence of classes from 1": ({"y": LABELS + 1, "pred": PREDICTED + 1, "prob": CONFIDENCE}, ""),
    "flagged confidence": ({"y": LABELS, "pred": PREDICTED, "score": CONFIDENCE}, "--probabilities score"),
    "PyCaret 2": ({"y": LABELS, "Label": PREDICTED, "Score": CONFIDENCE}, "--predicted Label --probabilities Score"),
    "class 1 under the wrong name": ({"y": LABELS, "pred": PREDICTED, "confidence": OF_1}, ""),
    "class 0 by its prediction": ({"y": LABELS, "pred": PREDICTED, "prob": OF_0}, ""),
    "a logit of class 0 by its prediction": ({"y": LABELS, "pred": PREDICTED, "logit": logit(OF_0)}, ""),
}
RIGHT_READING = dict.fromkeys(MISNAMED, "predicted") | {
    "class 1 under the wrong name": "1",
    "class 0 by its prediction": "0",
    "a logit of class 0 by its prediction": "0",
}
TOLD |= {
    case: (columns, f"{flags} --probability-of {RIGHT_READING[case]}") for case, (columns, flags) in MISNAMED.items()
}
HIGH = np.array([0.55, 0.95, 0.6, 0.9, 0.7])
OPEN = {
    "a high threshold, or confidence": ({"y": LABELS, "pred": PREDICTED, "prob": HIGH}, ""),
    "only one class is predicted": ({"y": LABELS, "pred": 0 * PREDICTED, "prob": HIGH}, ""),
    "an unknown name for the prediction": ({"y": LABELS, "answer": PREDICTED, "prob": CONFIDENCE}, ""),
    "a prediction as yes or no": (
        {"y": LABELS, "answer": np.array(["No", "Yes"])[PREDICTED], "prob": CONFIDENCE},
        "",
    ),
    "the name against the data": ({"y": LABELS, "pred": PREDICTED, "prob_0": OF_1}, ""),
    "classes with no order": ({"y": NAMES[LABELS], "prob": OF_1}, ""),
    "a rare class called confidence": ({"y": LABELS, "pred": 0 * LABELS, "confidence": OF_1 / 2}, ""),
    "a negation": ({"y": NAMES[LABELS], "prob_not_good": OF_1}, ""),
    "a number that may count models": ({"y": LABELS, "model_0": OF_1}, "--probabilities model_0"),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("case", TOLD)
def test_a_name_or_a_flag_tells_what_it_is_of(case, suffix, adats, tmp_path):
    columns, flags = TOLD[case]
    assert_known_scores(adats("evaluate", save(columns, tmp_path / f"a.{suffix}"), "--json", *shlex.split(flags)))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("case", MISNAMED)
def test_the_rows_refute_a_reading_and_never_choose_one(case, suffix, adats, tmp_path):
    columns, flags = MISNAMED[case]
    status, _, errors = adats("evaluate", save(columns, tmp_path / f"a.{suffix}"), *shlex.split(flags))
    assert status == 2
    assert f"(--probability-of {RIGHT_READING[case]})" in errors


@pytest.mark.parametrize("case", ["confidence", "confidence of names", "class 0 by its prediction", "PyCaret"])
def test_arrays_are_read_as_columns_are(case, adats, tmp_path):
    columns, flags = TOLD[case]
    assert_known_scores(adats("evaluate", save(columns, tmp_path / "a.npz"), "--json", *flags.split()))


@pytest.mark.parametrize("case", ["confidence", "confidence of names", "class 0 by its prediction", "PyCaret"])
@pytest.mark.parametrize("container", [np.array, pd.Series, np.ndarray.tolist])
def test_a_mapping_is_read_as_columns_are(case, container):
    columns = {name: container(values) for name, values in TOLD[case][0].items()}
    reader = Reader(Names(probability_of=RIGHT_READING.get(case)))
    outputs = reader.outputs(columns | {"features": pd.DataFrame({"age": np.arange(5.0)})})
    np.testing.assert_allclose(softmax(outputs.logits, axis=1), SAID, atol=1e-6)
    assert outputs.labels.tolist() == LABELS.tolist()
    assert outputs.features.ravel().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("case", OPEN)
def test_what_is_left_open_is_refused_with_a_flag_for_each_reading(case, adats, tmp_path):
    columns, flags = OPEN[case]
    command = "evaluate", save(columns, tmp_path / "a.csv"), "--json", *shlex.split(flags)
    status, _, errors = adats(*command)
    choices = re.findall(r"\((--probability-of [^)]+)\)", errors)
    assert status == 2
    assert len(choices) == 2
    first, second = (json.loads(adats(*command, *shlex.split(choice))[1]) for choice in choices)
    assert first["ece"] != pytest.approx(second["ece"]) or first["accuracy"] != second["accuracy"]


def test_the_summary_says_how_it_was_read(adats, tmp_path):
    path = save(TOLD["confidence"][0], tmp_path / "a.csv")
    account = "probabilities from probability, of each row's predicted class in predicted_class; labels from true_label"
    for command in (("evaluate", path), ("fit", path, "-o", "m.adats", "--method", "temperature")):
        assert account in " ".join(adats(*command, "--probability-of", "predicted", "--quiet")[1].split())


@pytest.mark.parametrize("case", ["confidence of names", "class 0 by a flag", "class 0 by the labels", "PyCaret 2"])
def test_a_calibrator_reads_later_rows_as_it_read_its_own(case, adats, tmp_path):
    columns, flags = TOLD[case]
    fit = "fit", save(columns, tmp_path / "a.csv"), "-o", "m.adats", "--method", "temperature"
    assert adats(*fit, *shlex.split(flags))[0] == 0
    expected = adats_jax.fit(probabilities=SAID, labels=LABELS, method="temperature").predict_proba(probabilities=SAID)
    for row in (0, 1):  # One row alone proves nothing.
        pd.DataFrame(columns)[row : row + 1].to_csv("later.csv")
        assert adats("apply", "m.adats", "later.csv", "-o", "out.npy")[0] == 0
        np.testing.assert_allclose(np.load("out.npy")[0], expected[row], atol=1e-5)


@pytest.mark.parametrize("fitted_on", [("prob_good", ""), ("prob", "--probability-of good")])
def test_later_scores_under_any_name_or_none_are_of_the_same_class(fitted_on, adats, tmp_path):
    name, flags = fitted_on
    path = save({"y": NAMES[LABELS], name: OF_0}, tmp_path / "a.csv")
    assert adats("fit", path, "-o", "m.adats", "--method", "temperature", *flags.split())[0] == 0
    calibrator = adats_jax.load("m.adats")
    expected = calibrator.predict_proba(probabilities=SAID)
    np.testing.assert_allclose(calibrator.predict_proba(probabilities=OF_0), expected, atol=1e-5)
    for columns, suffix in (({"Prob": OF_0}, "csv"), ({"probability": OF_0}, "npz"), ({"prob_poor": OF_1}, "csv")):
        assert adats("apply", "m.adats", save(columns, tmp_path / f"b.{suffix}"), "-o", "out.npy")[0] == 0
        np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-5)


def test_a_calibrator_of_confidences_refuses_them_without_their_classes(adats, tmp_path):
    adats("fit", save(TOLD["PyCaret"][0], tmp_path / "a.csv"), "-o", "m.adats", "--method", "temperature")
    assert "--predicted" in adats("apply", "m.adats", save({"prob": CONFIDENCE}, tmp_path / "b.csv"), "-o", "o.csv")[2]
    with pytest.raises(adats_jax.InputError, match="probabilities of both classes"):
        adats_jax.load("m.adats").predict_proba(probabilities=CONFIDENCE)


def test_many_confidences_with_no_predictions_are_not_taken_for_class_1(adats, tmp_path):
    path = save({"y": np.tile(LABELS, 400), "prob": np.tile(CONFIDENCE.clip(0.8), 400)}, tmp_path / "a.csv")
    assert "--probability-of predicted --predicted COLUMN" in adats("evaluate", path)[2]


def test_an_input_column_does_not_outrank_a_tools_own(adats, tmp_path):
    path = save(TOLD["PyCaret"][0] | {"prob_rain": OF_0}, tmp_path / "a.csv")
    assert "prob_rain and prediction_score could each be the probabilities" in adats("evaluate", path)[2]


def test_a_label_that_is_missing_in_r_is_named_and_can_be_ignored(adats, tmp_path):
    path = save({"y": [*LABELS, "NA"], "prob": [*OF_1, 0.5]}, tmp_path / "a.csv")
    assert "row 5 has the label 'NA'" in adats("evaluate", path)[2]
    assert_known_scores(adats("evaluate", path, "--json", "--ignore-label", "NA"))


@pytest.mark.parametrize("order", ["pred", "y", "prob"])
def test_the_evidence_may_come_late_in_a_sorted_file(order, adats, tmp_path, monkeypatch):
    monkeypatch.setattr("adats_jax.files.table_source._GLANCE_BYTES", 5000)
    rng = np.random.default_rng(0)
    of_1 = expit(rng.normal(size=3000))
    frame = pd.DataFrame({"y": 1 * (rng.random(3000) < of_1), "pred": 1 * (of_1 > 0.5)})
    for reading, scores in {"1": of_1, "0": 1 - of_1, "predicted": np.maximum(of_1, 1 - of_1)}.items():
        frame.assign(prob=scores).sort_values(order, ascending=False).to_csv("a.csv")
        status, _, errors = adats("evaluate", "a.csv")
        assert status == 0 if reading == "1" else f"(--probability-of {reading})" in errors
        nll = json.loads(adats("evaluate", "a.csv", "--json", "--probability-of", reading)[1])["nll"]
        assert nll == pytest.approx(adats_jax.evaluate(of_1, frame["y"])["nll"], rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "predicted", "confidence"),
    [
        ([0, 1, 2, 2, 0], [0, 1, 0, 2, 0], [0.9, 0.4, 0.7, 0.6, 0.5]),
        (list("abcca"), list("abaca"), CONFIDENCE),
        ([0, 1, 2, 1, 0], PREDICTED, CONFIDENCE),  # No row is predicted to be of the third class.
        (LABELS, [0, 1, 2, 1, 0], [0.45, 0.4, 0.7, 0.6, 0.9]),  # No row is of it.
        (LABELS, [0, 1, 1, 1, 1], [0.91, 0.95, 0.29, 0.63, 0.3]),  # PyCaret with a probability_threshold of 0.2.
    ],
)
def test_the_top_class_alone_is_scored_but_not_calibrated(labels, predicted, confidence, adats, tmp_path):
    path = save({"label": labels, "predicted": predicted, "confidence": confidence}, tmp_path / "a.csv")
    scores = json.loads(adats("evaluate", path, "--json")[1])
    assert scores["accuracy"] == pytest.approx(0.8)
    assert "nll" not in scores
    assert "only the confidence of each row's predicted class" in adats("fit", path, "-o", "m.adats")[2]


@pytest.mark.parametrize(
    ("labels", "predicted", "needs_flag"),
    [
        ([0, 1, 2, 2, 0], [0, 1, 0, 2, 0], False),
        ([0, 1, 2, 1, 0], PREDICTED, True),
        (LABELS, [0, 1, 2, 1, 0], True),
    ],
)
def test_a_probability_is_a_confidence_only_beside_predictions_of_many_classes(
    labels, predicted, needs_flag, adats, tmp_path
):
    path = save(
        {"label": labels, "predicted": predicted, "probability": [0.45, 0.4, 0.7, 0.6, 0.9]}, tmp_path / "a.csv"
    )
    assert ("--probability-of predicted" in adats("evaluate", path)[2]) == needs_flag
    flags = ["--probability-of", "predicted"] * needs_flag
    assert json.loads(adats("evaluate", path, "--json", *flags)[1])["accuracy"] == pytest.approx(0.8)


@pytest.mark.parametrize(("first_label", "first_prediction"), [(1, 0), (0, 1)])
def test_labels_and_predictions_that_count_differently_are_refused(first_label, first_prediction, adats, tmp_path):
    classes = np.arange(30) % 3
    columns = {"label": classes + first_label, "predicted": classes + first_prediction, "confidence": [0.4] * 30}
    errors = adats("evaluate", save(columns, tmp_path / "a.csv"))[2]
    assert f"labels count from {first_label}, and the predicted ones from {first_prediction}" in errors


def test_a_class_0_that_is_never_predicted_is_no_other_counting(adats, tmp_path):
    classes = np.arange(30) % 3
    path = save({"label": classes, "predicted": classes.clip(1), "confidence": [0.4] * 30}, tmp_path / "a.csv")
    assert json.loads(adats("evaluate", path, "--json")[1])["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"y": LABELS, "confidence": CONFIDENCE}, "", "name it with --predicted"),
        ({"y": LABELS, "prob": OF_1}, "--probability-of cat", "is 'cat', but the classes are 0, 1"),
        ({"y": LABELS, "p0": OF_0, "p1": OF_1}, "--probability-of 1", "is for one score a row"),
        ({"y": list("abcca"), "pred": list("abaca"), "prob_a": OF_0}, "", "not a class index"),
        ({"y": LABELS, "prob": OF_1}, "--predicted guess", "has no 'guess'"),
    ],
)
def test_a_reading_that_cannot_be_followed_is_an_error(columns, flags, message, adats, tmp_path):
    assert message in adats("evaluate", save(columns, tmp_path / "a.csv"), *flags.split())[2]


def test_a_series_is_read_by_its_name_too():
    for name, scores in ((".pred_good", OF_0), ("xgb_prob_good", OF_0), ("risk", OF_1)):
        assert adats_jax.evaluate(pd.Series(scores, name=name), LABELS, class_names=NAMES)["accuracy"] == pytest.approx(
            0.8
        )
    with pytest.raises(adats_jax.InputError, match=r"of class good .* or of class poor"):
        adats_jax.evaluate(pd.Series(OF_0, name="not_poor"), LABELS, class_names=NAMES)


@pytest.mark.parametrize("rows", [{"y": [1, 0, 1, 0, 1]}, {"y": np.arange(20_000) % 100 < 82}], ids=["few", "many"])
def test_high_scores_of_a_common_class_are_no_confidences_for_being_a_little_too_high(rows):
    assert Reader().outputs(pd.DataFrame(rows).assign(prob=0.9)).logits.argmax(axis=1).all()


def test_a_confidence_of_one_half_keeps_its_predicted_class():
    frame = pd.DataFrame({"y": LABELS, "pred": PREDICTED, "confidence": 0.5})
    assert Reader().outputs(frame).logits.argmax(axis=1).tolist() == PREDICTED.tolist()


@pytest.mark.parametrize(
    ("labels", "predicted", "accuracy"),
    [(list("aab"), list("cdc"), 0), ([0, 0, 1, 2, 1], [1, 1, 2, 2, 1], 0.4)],
)
def test_a_few_wrong_predictions_are_not_taken_for_another_spelling(labels, predicted, accuracy, adats, tmp_path):
    path = save({"label": labels, "predicted": predicted, "confidence": 0.4}, tmp_path / "a.csv")
    assert json.loads(adats("evaluate", path, "--json")[1])["accuracy"] == pytest.approx(accuracy)


def test_a_few_right_labels_beside_a_column_of_flags_are_not_taken_for_predictions():
    frame = pd.DataFrame({"label": [0, 1, 1], "prob": [0.1, 0.9, 0.8], "is_member": [1, 0, 1]})
    assert Reader().outputs(frame).labels.tolist() == [0, 1, 1]
