"""The examples in the docstrings, and the code of the guide."""

import doctest
import inspect
import re

import jax
import numpy as np
import pytest
from PIL import Image

import adats_jax
import adats_jax.experiment
import adats_jax.sklearn
import adats_jax.torch
from adats_jax.calibrators import methods, scaling
from adats_jax.calibrators.summary import Summary
from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.classifier import write_classifier
from adats_jax.experiment.remote import as_path
from adats_jax.experiment.settings import ModelSettings
from tests.classifiers import ROOT, fitted, outputs

MODULES = adats_jax, adats_jax.metrics, adats_jax.experiment, adats_jax.sklearn
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__]
PUBLIC += [methods.Method, scaling.Scaler, scaling.Scaling, scaling.weights_record, Summary]
PUBLIC = [one for one in PUBLIC if callable(one) and not (inspect.isclass(one) and issubclass(one, Exception))]


def write_a_classifier_and_an_image(folder):
    backbone = Backbone(ModelSettings("resnet14", width=4), (8, 8, 3), 2, input_size=8)
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.01, np.float32), backbone.shapes())
    rows = outputs(1)
    calibrator = adats_jax.fit(rows.logits[:, :2], np.int32(rows.labels == 1), method="temperature")
    write_classifier(as_path(folder / "runs/finetune/classifier"), backbone, variables, ("cat", "dog"), calibrator)
    Image.new("RGB", (20, 10)).save(folder / "new.jpg")


@pytest.mark.slow
@pytest.mark.parametrize("documented", [*PUBLIC, pytest.param(adats_jax.torch.collect, marks=pytest.mark.external)])
def test_each_public_name_has_examples_that_work(documented, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if documented is adats_jax.experiment.load_classifier:
        write_a_classifier_and_an_image(tmp_path)
    names = outputs(1)._asdict() | {"calibrator": fitted("adats")}
    tests = doctest.DocTestFinder().find(documented, extraglobs=names)
    results = [doctest.DocTestRunner().run(test) for test in tests]
    assert sum(result.attempted for result in results) and not any(result.failed for result in results)


def test_each_public_call_describes_its_arguments():
    calls = [one for one in (*PUBLIC, adats_jax.torch.collect) if inspect.isfunction(one)]
    for kind in (adats_jax.Calibrator, adats_jax.Tracker, adats_jax.sklearn.AdaTSClassifier):
        calls += [one for name, one in vars(kind).items() if inspect.isfunction(one) and not name.startswith("_")]
    for call in calls:
        assert ">>>" in call.__doc__, call
        for name, parameter in inspect.signature(call).parameters.items():
            assert name == "self" or (f"{name}: " in call.__doc__ and "Any" not in str(parameter.annotation)[:12]), (
                call,
                name,
            )


@pytest.mark.slow
def test_the_guide_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.S)), names)
    assert names["after"]["nll"] < 0.9 * names["before"]["nll"] and names["drift"].kind == "inputs"
    frozen, adapted, tracked = (
        adats_jax.evaluate(one.predict_proba(**names["noisy"]), names["y"][5500:])["nll"]
        for one in (names["calibrator"], names["adapted"], names["tracker"].calibrator)
    )
    assert adapted == frozen and "its probabilities stay" in str(names["adapted"].summary)
    assert tracked < 0.9 * frozen
    is_fraud = names["later"]["label"].to_numpy() == "fraud"
    costs = np.array([names["costs"]["ok"], names["costs"]["fraud"]])
    as_it_came = (names["later"][["prob_ok", "prob_fraud"]].to_numpy() @ costs).argmin(axis=1)
    assert names["paid"] < 0.5 * costs[is_fraud.astype(int), as_it_came].mean()
    assert names["scores"]["segments"]["phone"]["is_off"] and names["caught"][is_fraud].mean() > 0.8
