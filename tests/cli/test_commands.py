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
from tests.classifiers import fitted, outputs

CLEAN, TEST = outputs(), outputs(1, rows=300)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("calibration.npz", **CLEAN._asdict())
    np.savez("test.npz", **TEST._asdict())
    fitted("adats").save("model.adats")


def test_fit_apply_evaluate_and_export_agree_with_the_library(adats):
    expected = fitted("adats").predict_proba(TEST.logits, TEST.features)
    status, output, progress = adats("fit", "calibration.npz", "-o", "new/model.adats")
    assert (status, output) == (0, f"{fitted('adats').summary}\n") and "Fitting" in progress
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
    assert scores == pytest.approx({name: expected[name] for name in scores}) and "ece" in scores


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
        ("evaluate test.npz --bins 0", "bins must be"),
        ("compare calibration.npz test.npz --report test.npz", "would overwrite the input"),
        ("compare calibration.npz test.npz --target-accuracy 95", "a fraction"),
    ],
)
def test_bad_input_is_one_message_and_status_two(adats, tmp_path, arguments, message):
    (tmp_path / "link.npz").symlink_to("test.npz")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, output, errors = adats(*arguments.split(), "--quiet")
    assert (status, output, errors.count("\n")) == (2, "", 1) and message in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_late_bad_row_is_named_and_the_old_output_survives(adats, tmp_path, monkeypatch):
    monkeypatch.setattr("adats_jax.files.opening._CHUNK_VALUES", 1000)
    features = TEST.features.copy()
    features[250, 3] = np.nan
    np.savez("bad.npz", logits=TEST.logits, features=features)
    (tmp_path / "out.csv").write_text("earlier results")
    status, _, errors = adats("apply", "model.adats", "bad.npz", "-o", "out.csv")
    assert status == 2 and "row 250" in errors
    assert (tmp_path / "out.csv").read_text() == "earlier results" and not list(tmp_path.glob(".*"))


def test_apply_holds_only_a_chunk(adats, monkeypatch):
    monkeypatch.setattr("adats_jax.files.opening._CHUNK_VALUES", 2**15)
    np.savez_compressed("many.npz", logits=np.tile(CLEAN.logits, (100, 1)), features=np.tile(CLEAN.features, (100, 1)))
    adats("apply", "model.adats", "many.npz", "-o", "out.npz")
    tracemalloc.start()
    adats("apply", "model.adats", "many.npz", "-o", "out.npz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < np.load("out.npz")["probabilities"].nbytes


def test_help_and_the_library_import_nothing_heavy():
    script = """
import contextlib, sys, adats_jax.cli
with contextlib.suppress(SystemExit):
    adats_jax.cli.main(["fit", "--help"])
assert "jax" not in sys.modules
from adats_jax import *
assert not {"tensorflow", "tensorflow_datasets", "matplotlib", "orbax"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "adats-fused" in result.stdout, result.stderr
