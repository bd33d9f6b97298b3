"""Checks against other people's software. `.ci/run` installs it and runs these with `-m external`."""

import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest

import adats_jax
from adats_jax.files.loading import Reader
from tests.classifiers import ROOT, fitted, outputs

pytestmark = pytest.mark.external


def test_torch_tensors_with_gradients_and_in_bfloat16():
    import torch

    logits, labels, features = map(torch.tensor, outputs())
    calibrator = adats_jax.fit(logits.requires_grad_() * 1, labels, features=list(features.requires_grad_()))
    assert calibrator.summary == fitted("auto").summary
    expected = calibrator.predict_proba(logits.bfloat16().float().detach().numpy(), features)
    np.testing.assert_array_equal(calibrator.predict_proba(logits.bfloat16(), features), expected)


def test_the_line_that_converts_a_torch_pickle_works(tmp_path):
    import torch

    torch.save({name: torch.tensor(array) for name, array in outputs()._asdict().items()}, tmp_path / "it's.pt")
    with pytest.raises(ValueError, match="is a pickle") as error:
        Reader().outputs(tmp_path / "it's.pt")
    exec(str(error.value).splitlines()[-1])
    np.testing.assert_array_equal(Reader().outputs(tmp_path / "it's.npz").labels, outputs().labels)


def test_the_hugging_face_example_serves_from_tokens_to_sets(tmp_path):
    result = subprocess.run(
        [sys.executable, ROOT / "examples/hugging_face.py", tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "positive" in result.stdout, result.stderr
    readers = [node for node in onnx.load(tmp_path / "calibrated.onnx").graph.node if "adats/" in node.output[0]]
    taken = {name for node in readers for name in node.input if "adats/" not in name}
    assert len(taken) == 2  # The classifier's logits, and the input of its last layer.


def test_the_language_model_example_answers_most_questions_and_hands_over_the_rest(tmp_path):
    counts = runpy.run_path(str(ROOT / "examples/multiple_choice.py"))["main"](tmp_path / "answers.jsonl")
    assert 50 < counts["answered"] < 100
    assert counts["right"] / counts["answered"] > 0.9 > counts["alone"]
    assert Reader().outputs(tmp_path / "answers.jsonl").logits.shape == (320, 4)


@pytest.mark.parametrize("temperature", [1, 2.5, 6])
def test_smooth_ece_is_relplots(temperature):
    import relplot
    from scipy.special import softmax

    logits, labels, _ = outputs(rows=5000)
    probabilities = softmax(logits.astype(float) / temperature, axis=1)
    rows = probabilities.max(axis=1), 1.0 * (probabilities.argmax(axis=1) == labels)
    ours = adats_jax.evaluate(probabilities, labels)["smooth_ece"]
    # relplot rounds the width up to a multiple of 1 / 1024, so the score is compared at one and the same width.
    assert ours == pytest.approx(relplot.metrics.smooth_ece(*rows, ours), rel=0.02)
    assert ours == pytest.approx(relplot.smECE(*rows), rel=0.02, abs=1 / 1024)
