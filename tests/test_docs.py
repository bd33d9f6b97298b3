"""The examples in the docstrings, the README and the guides, and the links between the pages."""

import ast
import doctest
import inspect
import re
import shlex
import sys
import types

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
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_a_classifier_and_an_image(folder):
    backbone = Backbone(ModelSettings("resnet14", width=4), (8, 8, 3), 2, input_size=8)
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.01, np.float32), backbone.shapes())
    rows = outputs(1)
    calibrator = adats_jax.fit(rows.logits[:, :2], np.int32(rows.labels == 1), method="temperature")
    write_classifier(as_path(folder / "runs/finetune/classifier"), backbone, variables, ("cat", "dog"), calibrator)
    Image.new("RGB", (20, 10)).save(folder / "new.jpg")


def run_doctests(documented, names):
    tests = doctest.DocTestFinder().find(documented, extraglobs=names)
    results = [doctest.DocTestRunner().run(test) for test in tests]
    assert sum(result.attempted for result in results)
    assert not any(result.failed for result in results)


def test_the_example_of_fit_works():
    run_doctests(adats_jax.fit, {})


@pytest.mark.slow
@pytest.mark.parametrize("documented", [*PUBLIC, pytest.param(adats_jax.torch.collect, marks=pytest.mark.external)])
def test_each_public_name_has_examples_that_work(documented, tmp_path):
    if documented is adats_jax.experiment.load_classifier:
        write_a_classifier_and_an_image(tmp_path)
    run_doctests(documented, outputs(1)._asdict() | {"calibrator": fitted("adats")})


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


def code_blocks(page, language):
    return [code for kind, code in CODE_BLOCK.findall((ROOT / page).read_text()) if kind == language]


def run_python(page):
    """Run a page's Python from top to bottom, and give the names that it defines."""
    example = types.ModuleType("example")
    exec("".join(code_blocks(page, "python")), vars(example))
    return example


def run_commands(page, adats):
    """Run a page's `adats` commands, on the files that its Python wrote."""
    lines = "".join(code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("adats ")]
    assert commands
    for command in commands:
        status, _, errors = adats(*command)
        assert status == 0, errors


@pytest.mark.slow
def test_the_readme_lowers_the_calibration_error():
    readme = run_python("README.md")
    before = adats_jax.evaluate(readme.raw[1200:], readme.y[1200:])
    after = adats_jax.evaluate(readme.calibrated, readme.y[1200:])
    assert after["ece"] < 0.5 * before["ece"]


def test_the_guide_to_calibrating_lowers_the_nll():
    guide = run_python("docs/guides/calibrate.md")
    assert guide.after["nll"] < 0.9 * guide.before["nll"]


@pytest.mark.slow
def test_the_guide_to_calibrating_writes_a_report(adats, tmp_path):
    run_python("docs/guides/calibrate.md")
    run_commands("docs/guides/calibrate.md", adats)
    assert (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_the_guide_to_decisions_halves_the_cost_and_meets_its_targets(adats):
    guide = run_python("docs/guides/decide.md")
    is_fraud = guide.later["label"].to_numpy() == "fraud"
    costs = np.array([guide.costs["ok"], guide.costs["fraud"]])
    uncalibrated = (guide.later[["prob_ok", "prob_fraud"]].to_numpy() @ costs).argmin(axis=1)
    truth = is_fraud.astype(int)
    assert costs[truth, guide.actions].mean() < 0.5 * costs[truth, uncalibrated].mean()
    assert guide.scores["observed_to_expected"] == pytest.approx(1, abs=0.15)
    assert guide.scores["segments"]["phone"]["is_off"]
    assert guide.flagged[is_fraud].mean() > 0.8
    assert 1 - is_fraud[guide.answered].mean() > 0.99
    assert guide.short_lists[is_fraud, guide.calibrator.class_names.index("fraud")].mean() > 0.9
    run_commands("docs/guides/decide.md", adats)


@pytest.mark.slow
def test_the_guide_to_production_finds_the_drift_and_learns_from_labels(adats):
    guide = run_python("docs/guides/production.md")
    frozen, adapted, tracked = (
        adats_jax.evaluate(calibrator.predict_proba(**guide.noisy), guide.labels)["nll"]
        for calibrator in (guide.calibrator, guide.adapted, guide.tracked)
    )
    np.testing.assert_allclose(guide.probabilities, guide.served, atol=1e-5)
    assert guide.flagged[guide.y[3000:5000] == 2].mean() > 0.8
    assert guide.drift.kind == "inputs"
    assert adapted == frozen
    assert tracked < 0.9 * frozen
    *_, before, after = guide.tracker.history()
    assert (before["model"], before["drift"], after["model"], after["drift"]) == (0, "inputs", 1, "none")
    run_commands("docs/guides/production.md", adats)
    assert adats_jax.Tracker.open("tracked").history()[-1]["labelled"] == 200


@pytest.mark.slow
def test_the_guide_to_the_paper_raises_the_elbo():
    guide = run_python("docs/guides/paper.md")
    assert guide.calibrator.summary.elbo[-1] > guide.calibrator.summary.elbo[0]
    assert guide.temperatures.shape == guide.labels.shape


@pytest.mark.slow
def test_the_guide_to_methods_compares_saves_and_ships_one(adats, tmp_path, monkeypatch):
    page = "docs/guides/add-a-method.md"
    guide = run_python(page)
    assert "probe" in {row["method"] for row in guide.comparison.rows}
    assert adats_jax.load("margin.adats").method == "margin"
    assert (tmp_path / "figures/reliability.pdf").exists()

    # Do as a contributor would: make the last block a module of the package, and add its entry.
    shipped = types.ModuleType(f"{methods.__name__}.warmer")
    exec(code_blocks(page, "python")[-1], vars(shipped))
    monkeypatch.setitem(sys.modules, shipped.__name__, shipped)
    methods.METHODS.update(eval("{" + code_blocks(page, "text")[0] + "}", vars(methods)))
    np.savez("calibration.npz", **guide.calibration)
    run_commands(page, adats)
    warmer = adats_jax.load("warmer.adats")
    assert warmer.temperature(guide.test["logits"]) == pytest.approx(1.5 * warmer.summary.temperature)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_each_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken


def test_each_page_is_in_the_navigation_of_the_site():
    docs = ROOT / "docs"
    listed = re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text(), re.M)
    assert {docs / page for page in listed} == set(docs.rglob("*.md"))


def test_each_page_that_the_code_names_exists():
    missing = []
    for folder in ("adats_jax", "benchmarks", "configs", "examples"):
        for source in (ROOT / folder).rglob("*.py"):
            pages = re.findall(r"(?<!JAX's )docs/[\w/-]+\.md", source.read_text())
            missing += [f"{source.relative_to(ROOT)}: {page}" for page in pages if not (ROOT / page).exists()]
    assert not missing


def defined_names(tree, prefix=""):
    for node in tree.body:
        if isinstance(node, ast.Assign):
            yield prefix + ast.unparse(node.targets[0])
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield prefix + node.name
            yield from defined_names(node, f"{prefix}{node.name}.")


def test_the_map_of_the_paper_names_code_that_exists():
    rows = re.findall(r"\]\((adats_jax/\S+\.py)\) \| (.*) \|", (ROOT / "README.md").read_text())
    assert rows
    for path, names in rows:
        defined = set(defined_names(ast.parse((ROOT / path).read_text())))
        assert set(re.findall(r"`(.*?)`", names)) <= defined, path


def test_the_api_reference_has_each_public_name():
    listed = {name for page in PAGES for name in re.findall(r"^::: (\S+)", prose(page), re.M)}
    for module in (adats_jax, adats_jax.experiment, adats_jax.sklearn):
        assert {f"{module.__name__}.{name}" for name in module.__all__} <= listed
