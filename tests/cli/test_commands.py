import io
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import softmax

import adats_jax
from tests.classifiers import fitted, multilabel, outputs, shifted

CLEAN, TEST = outputs(), outputs(1, rows=300)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("calibration.npz", **CLEAN._asdict())
    np.savez("test.npz", **TEST._asdict())
    fitted("adats").save("model.adats")


def test_fit_apply_evaluate_and_export_agree_with_the_library(adats):
    expected = fitted("auto").predict_proba(TEST.logits, TEST.features)
    status, output, progress = adats("fit", "calibration.npz", "-o", "new/model.adats")
    assert (status, output) == (0, f"{fitted('auto').summary}\n")
    assert "Fitting" in progress
    np.savez("unlabelled.npz", logits=TEST.logits, features=TEST.features)
    readers = {"p.npz": lambda path: np.load(path)["probabilities"], "p.npy": np.load, "p.csv": pd.read_csv}
    for name, read in readers.items():
        assert adats("apply", "new/model.adats", "unlabelled.npz", "-o", name)[:2] == (0, "")
        np.testing.assert_array_equal(np.asarray(read(name), np.float32), expected)
    _, output, _ = adats("evaluate", "test.npz", "--calibrator", "new/model.adats", "--json", "--bins", 10)
    assert json.loads(output) == adats_jax.evaluate(expected, TEST.labels, bins=10)
    assert adats("export", "new/model.adats", "-o", "model.onnx")[0] == 0
    served = onnxruntime.InferenceSession("model.onnx").run(None, {"logits": TEST.logits, "features": TEST.features})
    np.testing.assert_allclose(served[0], expected, atol=1e-5)


def test_evaluate_reads_probabilities_and_top_class_predictions(adats):
    probabilities = softmax(TEST.logits, axis=1)
    expected = adats_jax.evaluate(probabilities, TEST.labels)
    np.savez("p.npz", probs=probabilities, y=TEST.labels)
    assert json.loads(adats("evaluate", "p.npz", "--json")[1]) == expected
    top = {
        "True Label": TEST.labels,
        "pred_label": probabilities.argmax(axis=1) * 1.0,
        "confidence": probabilities.max(axis=1),
    }
    pd.DataFrame(top).to_csv("top.csv", sep=";", decimal=",")
    scores = json.loads(adats("evaluate", "top.csv", "--json")[1])
    assert scores == pytest.approx({name: expected[name] for name in scores})
    assert "ece" in scores


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit missing.npz -o m.adats", "missing.npz: No such file"),
        ("fit calibration.npz -o m.adats --method platt", "the methods are"),
        ("fit calibration.npz -o m.adats --augmented test.npz", "augmented_logits have shape"),
        ("fit calibration.npz -o ./calibration.npz", "would overwrite the input"),
        ("fit calibration.npz -o test.npz/m.adats", "cannot be written"),
        ("apply model.adats test.npz -o link.npz", "would overwrite the input"),
        ("apply model.adats test.npz -o out.xlsx", "must end in"),
        ("apply test.npz model.adats -o out.npz", "not a calibrator"),
        ("export model.adats -o model.adats", "would overwrite the input"),
        ("apply model.adats test.npz -o out.npy --novelty", "only the probabilities"),
        ("apply model.adats test.npz -o out.csv --keep id", "no 'id' to keep"),
        ("fit calibration.npz -o m.adats --epochs 3", "no option 'epochs'"),
        ("fit calibration.npz -o m.adats --groups ward", "no 'ward' for the groups"),
        ("monitor model.adats test.npz --class-shares half", "must be 'same' or shares"),
        ("evaluate test.npz --bins 0", "bins must be"),
        ("compare calibration.npz test.npz --report test.npz", "would overwrite the input"),
        ("compare calibration.npz test.npz --target-accuracy 95", "a fraction"),
    ],
)
def test_bad_input_is_one_message_and_status_two(adats, tmp_path, arguments, message):
    (tmp_path / "link.npz").symlink_to("test.npz")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, output, errors = adats(*arguments.split(), "--quiet")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_late_bad_row_is_named_and_the_old_output_survives(adats, tmp_path, monkeypatch):
    monkeypatch.setattr("adats_jax.files.array_source._CHUNK_VALUES", 1000)
    features = TEST.features.copy()
    features[250, 3] = np.nan
    np.savez("bad.npz", logits=TEST.logits, features=features)
    (tmp_path / "out.csv").write_text("earlier results")
    status, _, errors = adats("apply", "model.adats", "bad.npz", "-o", "out.csv")
    assert status == 2
    assert "row 250" in errors
    assert (tmp_path / "out.csv").read_text() == "earlier results"
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_apply_holds_only_a_chunk(adats, monkeypatch):
    monkeypatch.setattr("adats_jax.files.array_source._CHUNK_VALUES", 2**15)
    np.savez_compressed("many.npz", logits=np.tile(CLEAN.logits, (400, 1)), features=np.tile(CLEAN.features, (400, 1)))
    adats("apply", "model.adats", "many.npz", "-o", "out.npz")
    tracemalloc.start()
    adats("apply", "model.adats", "many.npz", "-o", "out.npz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < np.load("out.npz")["probabilities"].nbytes


@pytest.mark.slow
def test_help_and_the_library_import_nothing_heavy():
    script = """
import contextlib, sys, adats_jax.cli
with contextlib.suppress(SystemExit):
    adats_jax.cli.main(["fit", "--help"])
assert "jax" not in sys.modules
import adats_jax.cli.commands
assert not {"scipy.linalg", "scipy.sparse"} & set(sys.modules)
from adats_jax import *
assert not {"tensorflow", "tensorflow_datasets", "matplotlib", "orbax"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "auto" in result.stdout, result.stderr


def frame(rows):
    scores, features = pd.DataFrame(rows.logits).add_prefix("logit_"), pd.DataFrame(rows.features).add_prefix("emb_")
    return scores.join(features).assign(id=[f"{row:04}" for row in range(len(scores))])


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.npz"])
def test_apply_reads_standard_input_and_writes_decisions_and_kept_columns(adats, monkeypatch, name):
    monkeypatch.setattr("adats_jax.files.table_source._PIECE_BYTES", 20_000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(frame(TEST).to_csv().encode())))
    flags = ["--keep", "id", "--coverage", "0.9", "--accuracy", "0.85", "--novelty"]
    assert adats("apply", "model.adats", "-", "-o", name, *flags)[0] == 0
    out = (
        np.load(name)
        if name.endswith("npz")
        else pd.read_csv(name, dtype={"id": str})
        if name.endswith("csv")
        else pd.read_parquet(name)
    )
    calibrator, rows = fitted("adats"), (TEST.logits, TEST.features)
    assert list(out["id"]) == list(frame(TEST).id)
    np.testing.assert_allclose(out["novelty"], calibrator.novelty(*rows), atol=1e-3)
    np.testing.assert_array_equal(out["accepted"], calibrator.accept(*rows, accuracy=0.85))
    sets = out["prediction_set"] if name.endswith("npz") else out.filter(like="in_set_")
    np.testing.assert_array_equal(sets, calibrator.predict_set(*rows, coverage=0.9))


def test_a_kept_cell_is_never_a_formula(adats, tmp_path):
    frame(TEST)[:2].assign(id=["=1+1", "-3"]).to_parquet("rows.parquet")
    assert adats("apply", "model.adats", "rows.parquet", "-o", "out.csv", "--keep", "id")[0] == 0
    assert list(pd.read_csv("out.csv", dtype=str).id) == ["'=1+1", "-3"]


@pytest.mark.parametrize(
    ("text", "status"),
    [("logit_0,logit_1\n0,1\n,\n0,2\n", 2), ("logit\n3\n\n-2\n", 2), ("logit_0,logit_1\n0,1\n\n0,2\n,\n", 0)],
)
def test_outputs_never_shift_against_inputs(adats, tmp_path, text, status):
    adats_jax.fit(CLEAN.logits[:, :2], CLEAN.labels == 1, method="temperature").save("two.adats")
    (tmp_path / "rows.csv").write_text(text)
    found, _, errors = adats("apply", "two.adats", "rows.csv", "-o", "out.csv")
    assert found == status
    assert "line 3" in errors if status else len(pd.read_csv("out.csv")) == 2


def test_a_tables_own_columns_are_found_again_and_shown(adats):
    table = (
        frame(CLEAN)
        .rename(columns={"emb_7": "age"})
        .assign(label=CLEAN.labels, town=np.array(["a", "b", "", "b"])[CLEAN.labels])
    )
    table.assign(ward=np.arange(1000) // 2, cost=2).to_csv("rows.csv")
    flags = ["--features", "town,age", "--groups", "ward", "--weights", "cost", "--method", "auto"]
    assert adats("fit", "rows.csv", "-o", "own.adats", *flags)[0] == 0
    table.iloc[:, ::-1].to_parquet("rows.parquet")
    assert json.loads(adats("evaluate", "rows.parquet", "--calibrator", "own.adats", "--json")[1])["accuracy"] > 0.85
    assert all(text in adats("show", "own.adats")[1] for text in ("2, needed: town, age", "Categories of town: a, b"))
    table.rename(columns={"age": "years"}).to_csv("renamed.csv")
    assert "missing: age" in adats("apply", "own.adats", "renamed.csv", "-o", "out.csv")[2]


def test_a_methods_options_are_flags(adats):
    assert adats("fit", "calibration.npz", "-o", "m.adats", "--method", "temperature-ece", "--bins", 200)[0] == 0
    assert adats_jax.load("m.adats").summary == adats_jax.fit(*CLEAN, method="temperature-ece", bins=200).summary


def test_multilabel_columns_are_matched_by_name(adats):
    rows, names = multilabel(), ["joy", "fear", "awe", "pity"]
    scores, labels = (pd.DataFrame(array, columns=names) for array in rows[:2])
    scores.add_prefix("logit_").join(labels.iloc[:, ::-1].add_prefix("label_")).to_csv("rows.csv")
    assert adats("fit", "rows.csv", "-o", "m.adats", "--multilabel", "--method", "auto")[0] == 0
    calibrated = adats_jax.fit(*rows[:2], method="auto", multilabel=True).predict_proba(rows.logits)
    expected = adats_jax.evaluate(calibrated, rows.labels, multilabel=True)
    assert json.loads(adats("evaluate", "rows.csv", "--calibrator", "m.adats", "--json")[1]) == pytest.approx(
        expected, abs=1e-4
    )
    assert adats("apply", "m.adats", "rows.csv", "-o", "out.csv")[0] == 0
    np.testing.assert_allclose(pd.read_csv("out.csv")["prob_awe"], calibrated[:, 2], atol=1e-4)


def test_monitor_and_adapt(adats, tmp_path):
    moved = shifted(TEST)
    frame(moved).assign(label=pd.Series(TEST.labels[:100], dtype="Int64")).to_csv("<b>.csv")
    assert adats("monitor", "model.adats", "test.npz", "--fail-on-drift")[0] == 0
    status, output, _ = adats(
        "monitor", "model.adats", "test.npz", "--json", "<b>.csv", "--fail-on-drift", "--report", "r.html"
    )
    assert status == 3
    assert [one["kind"] for one in json.loads(output)] == ["none", "inputs"]
    assert 'id="drift"' in (page := (tmp_path / "r.html").read_text())
    assert "<b>" not in page
    status, output, _ = adats("adapt", "model.adats", "<b>.csv", "-o", "new.adats", "--labels", "label")
    expected = fitted("adats").adapt(
        moved.logits, moved.features, labels=np.where(np.arange(300) < 100, TEST.labels, -100)
    )
    assert status == 0
    assert "using 100 labels" in output
    np.testing.assert_allclose(
        *(one.temperature(*TEST[::2]) for one in (adats_jax.load("new.adats"), expected)), rtol=2e-3
    )


@pytest.mark.parametrize("name", ["clips.csv", "clips.npz"])
def test_monitor_and_adapt_read_groups_and_weights_across_chunks(adats, monkeypatch, name):
    monkeypatch.setattr("adats_jax.files.array_source._CHUNK_VALUES", 1000)
    extra = {"clip": np.array([f"clip {row % 25}" for row in range(300)]), "cost": 1.0 + np.arange(300) // 50}
    frame(TEST).assign(**extra).to_csv("clips.csv")
    np.savez("clips.npz", **TEST._asdict(), **extra)
    flags = "--groups", "clip", "--weights", "cost"
    status, output, _ = adats("monitor", "model.adats", name, "--json", *flags)
    expected = fitted("adats").monitor(*TEST[::2], groups=extra["clip"], sample_weight=extra["cost"])
    assert status == 0
    assert json.loads(output)[0]["accuracy_interval"] == pytest.approx(expected.accuracy_interval)
    assert np.diff(expected.accuracy_interval) > 2 * np.diff(fitted("adats").monitor(*TEST[::2]).accuracy_interval)
    assert adats("adapt", "model.adats", name, "-o", "new.adats", *flags)[0] == 0
    status, _, errors = adats("monitor", "model.adats", name, "--groups", "patient")
    assert status == 2
    assert "has no 'patient' for the groups" in errors


def test_fit_stores_single_rows_only_if_asked(adats, tmp_path):
    for name, flags in {"whole.adats": ["--store-features"], "small.adats": []}.items():
        assert adats("fit", "calibration.npz", "--method", "temperature", "-o", name, *flags)[0] == 0
    assert (tmp_path / "whole.adats").stat().st_size - (
        tmp_path / "small.adats"
    ).stat().st_size > 4 * 700 * 12  # Means of half the rows remain.
