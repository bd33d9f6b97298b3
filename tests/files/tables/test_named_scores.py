"""Scores whose classes are named in each row: from a language model's API, or from a zero-shot pipeline."""

import copy
import json
import pickle
import types

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from sklearn.model_selection import train_test_split

import adats_jax
from adats_jax.files.loading import Reader
from tests.classifiers import SHARED, needs_shared, outputs

LOGITS, LABELS, _ = outputs(rows=400)
NAMES = np.array(["art", "food", "sport", "travel"])
SAID = softmax(np.float64(LOGITS), axis=1)
RANKED = np.argsort(-SAID, axis=1)


def top_few(logits, names, count):
    logs = log_softmax(np.float64(logits), axis=1)
    return [{str(names[one]): row[one] for one in np.argsort(-row)[:count]} for row in logs]


def spread(row, options="ABCD"):
    return np.exp(adats_jax.from_top_logprobs([row], list(options))["logits"][0]).tolist()


def test_spellings_of_an_option_add_up_and_the_leftover_is_spread():
    listed = {"A": 0.4, " A": 0.2, "b)": 0.1, "ĠB": 0.1, "The": 0.1}
    logs = {token: np.log(mass) for token, mass in listed.items()}
    records = [{"token": token, "logprob": value, "bytes": [1]} for token, value in logs.items()]
    for row in (logs, records, [types.SimpleNamespace(**one) for one in records], list(logs.items())):
        assert spread(row) == pytest.approx([0.6, 0.2, 0.05, 0.05])
    assert spread({"A": np.log(0.3), "B": np.log(0.01), "C": -9999.0}) == pytest.approx([0.3, 0.01, 0, 0.01], abs=1e-7)
    assert spread({"a": np.log(0.7), " A": np.log(0.2)}, "aA") == pytest.approx([0.7, 0.2])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"A": 0.7, "B": 0.3}], ["A", "B"], "row 0 .* give log-probabilities"),
        ([{"A": -0.1}, {}], ["A", "B"], "row 1 .* lists no token"),
        ([{"A": "high"}], ["A", "B"], "not a number"),
        ([{"pos": -0.1}] * 2, ["positive", "negative"], "each must be a single token"),
        ({"A": -0.1}, ["A", "B"], "put a single row in a list"),
        ([{"A": -0.1}], "AB", "list of two or more"),
    ],
)
def test_rows_that_are_no_top_log_probabilities_say_why(rows, options, message):
    with pytest.raises(adats_jax.InputError, match=message):
        adats_jax.from_top_logprobs(rows, options)


def test_the_options_name_the_classes_in_any_order():
    rows = top_few(LOGITS, NAMES, 4)
    calibrator = adats_jax.fit(**adats_jax.from_top_logprobs(rows, NAMES), labels=NAMES[LABELS], method="temperature")
    expected = adats_jax.fit(LOGITS, LABELS, method="temperature").predict_proba(LOGITS)
    said = calibrator.predict_proba(**adats_jax.from_top_logprobs(rows, NAMES[::-1]))
    np.testing.assert_allclose(said, expected, atol=1e-4)


def test_a_filler_counts_as_minus_infinity_and_points_to_the_better_way(tmp_path):
    def cut(filler):
        return np.where(np.sort(LOGITS)[:, -2:-1] <= LOGITS, log_softmax(LOGITS, axis=1), filler)

    with pytest.warns(adats_jax.CalibrationWarning, match="-9999.*from_top_logprobs"):
        adats_jax.fit(cut(-9999), LABELS, method="temperature").save(tmp_path / "filled.adats")
    with pytest.warns(adats_jax.CalibrationWarning):
        expected = adats_jax.fit(cut(-np.inf), LABELS, method="temperature").predict_proba(cut(-np.inf))
    np.testing.assert_allclose(adats_jax.load(tmp_path / "filled.adats").predict_proba(cut(-9999)), expected, atol=1e-6)


@needs_shared
@pytest.mark.slow
def test_the_top_five_of_a_hundred_classes_calibrate_nearly_as_all_do():
    seen, new = (np.load(SHARED / "outputs/cifar100-convnet" / f"{name}.npz") for name in ("calibration", "test"))
    rows, later = (
        adats_jax.from_top_logprobs(top_few(one["logits"], range(100), 5), range(100)) for one in (seen, new)
    )
    said = adats_jax.fit(**rows, labels=seen["labels"], method="temperature").predict_proba(**later)
    assert adats_jax.evaluate(said, new["labels"])["ece"] == pytest.approx(0.02, abs=0.003)


def pipeline_rows(shape):
    for order, said, label in zip(RANKED, SAID, NAMES[LABELS].tolist(), strict=True):
        names, scores = NAMES[order].tolist(), said[order].tolist()
        pairs = list(zip(names, scores, strict=True))
        yield {"sequence": 'Some "text", here', "target": label} | {
            "lists": {"labels": names, "scores": scores},
            "records": {"scores": [{"label": name, "score": score} for name, score in pairs]},
            "mapping": {"probabilities": dict(pairs)},
            "top": {"top_logprobs": {f" {name}": np.log(score) for name, score in pairs}},
            "tokens": {"top_logprobs": [{"token": name, "logprob": np.log(score)} for name, score in pairs]},
        }[shape]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("shape", ["lists", "records", "mapping", "top", "tokens"])
def test_classes_sorted_in_each_row_are_read_by_name(shape, tmp_path):
    frame = pd.DataFrame(pipeline_rows(shape))
    frame.map(lambda cell: json.loads(json.dumps(cell))).to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    lines = write_lines(tmp_path / "a.jsonl", pipeline_rows(shape))
    for data in (lines, tmp_path / "a.csv", tmp_path / "a.parquet", frame):
        read = Reader().outputs(data)
        assert read.class_names == tuple(NAMES)
        assert read.labels.tolist() == LABELS.tolist()
        np.testing.assert_allclose(softmax(read.logits, axis=1), SAID, atol=1e-5)


@pytest.mark.parametrize("shape", ["lists", "tokens"])
def test_the_command_fits_and_applies_them(shape, adats, tmp_path):
    seen = write_lines(tmp_path / "seen.jsonl", pipeline_rows(shape))
    new = write_lines(tmp_path / "new.jsonl", ({**row, "target": None} for row in pipeline_rows(shape)))
    assert json.loads(adats("evaluate", seen, "--json")[1])["accuracy"] == pytest.approx(
        np.mean(RANKED[:, 0] == LABELS)
    )
    assert adats("fit", seen, "-o", tmp_path / "m.adats", "--method", "temperature")[0] == 0
    assert adats("apply", tmp_path / "m.adats", new, "-o", tmp_path / "out.csv")[0] == 0
    expected = adats_jax.fit(LOGITS, LABELS, method="temperature").predict_proba(LOGITS)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")[[f"prob_{one}" for one in NAMES]], expected, atol=2e-3)


def test_a_row_with_other_classes_is_named(tmp_path):
    rows = list(pipeline_rows("lists"))
    rows[7]["labels"][rows[7]["labels"].index("art")] = "music"
    with pytest.raises(adats_jax.InputError, match=r"row 7: .*missing: art; not known: music"):
        Reader().outputs(write_lines(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize("classes", [1, 4])
def test_one_filler_does_not_ruin_a_fit_and_another_outlier_gives_a_warning(classes):
    logits, labels = (LOGITS, LABELS) if classes > 1 else (LOGITS[:, :1] - LOGITS[:, 1:].max(1)[:, None], LABELS == 0)
    clean, row = adats_jax.fit(logits, labels, method="temperature").summary.temperature, np.argmax(LABELS == 0)
    logits = logits.copy()
    logits[row, 0] = -9999
    with pytest.warns(adats_jax.CalibrationWarning, match="filler"):
        assert adats_jax.fit(logits, labels, method="temperature").summary.temperature < 1.2 * clean
    logits[row, 0] = -5000.5
    with pytest.warns(adats_jax.CalibrationWarning, match="a few such rows decide the temperature"):
        adats_jax.fit(logits, labels, method="temperature")


def test_the_names_follow_copies_and_choices_of_rows_only():
    logits = adats_jax.from_top_logprobs(top_few(LOGITS, NAMES, 4), NAMES[::-1])["logits"]
    calibrator = adats_jax.fit(LOGITS, LABELS, method="temperature", class_names=NAMES)
    same = logits.copy(), copy.deepcopy(logits), pickle.loads(pickle.dumps(logits)), logits[:9, :]
    for rows in (*same, train_test_split(logits, shuffle=False)[0], logits[0], logits[:, ::-1]):
        np.testing.assert_allclose(
            calibrator.predict_proba(rows).ravel()[:4], calibrator.predict_proba(LOGITS[0]), atol=1e-5
        )
    of_two = adats_jax.from_top_logprobs([{"A": -0.1, "B": -3}], ["A", "B"])["logits"][0]
    assert adats_jax.fit([[2.0, 0]] * 4, [0, 0, 0, 1], method="temperature").predict_proba(of_two).shape == (2,)


def test_a_refusal_and_an_option_that_is_never_listed_give_warnings():
    with pytest.warns(adats_jax.CalibrationWarning, match="under 1% of the mass in 1 rows, first in row 1"):
        adats_jax.from_top_logprobs([{"A": -0.1}, {"Sorry": -0.001, "A": -12}], ["A", "B"])
    with pytest.warns(adats_jax.CalibrationWarning, match="no row lists unsure"):
        adats_jax.from_top_logprobs([{"yes": -0.5, "no": -2, "uns": -2}] * 60, ["yes", "no", "unsure"])


def test_labels_that_are_numbers_need_the_order_of_the_classes(tmp_path):
    rows = [
        {"scores": [row["scores"]], "label": 3 - int(at)}
        for row, at in zip(pipeline_rows("records"), LABELS, strict=True)
    ]
    with pytest.raises(adats_jax.InputError, match="in the order that the labels count them"):
        Reader().outputs(path := write_lines(tmp_path / "a.jsonl", rows))
    read = Reader(class_names=tuple(NAMES[::-1])).outputs(path)
    np.testing.assert_allclose(
        softmax(read.logits, axis=1)[range(400), read.labels], SAID[range(400), LABELS], atol=1e-5
    )
    rows = [
        {"labels": [1, 0], "scores": [0.9, 0.1], "target": 1},
        {"labels": [0, 1], "scores": [0.8, 0.2], "target": 0},
    ]
    assert Reader().outputs(write_lines(path, rows)).logits.argmax(axis=1).tolist() == [1, 0]
