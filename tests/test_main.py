"""The whole quickstart, in one process and in two."""

import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.classifiers import ROOT
from tests.experiment.runs import BEFORE_THE_REPORT, flags, rows_of

pytestmark = pytest.mark.processes
FIGURES = (
    "contributions softmax latents reliability interpolation temperature_by_class severity right_and_wrong rejection"
)
SHORTER = flags(calibrate__paper_epochs=3, evaluate__severities="1,5")
DIGITS = flags(train__epochs=10, evaluate__corruptions="synthetic_noise")


def run_quickstart(command, folder, config="quickstart", *arguments):
    environment = os.environ | {"PYTHON": sys.executable, "JAX_NUM_CPU_DEVICES": "2"}
    result = subprocess.run(
        [*command, f"--config={config}", *SHORTER, *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr
    return folder / "runs" / config, result.stdout


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """As on a machine that has no TensorFlow."""
    script = "import sys; sys.modules.update(tensorflow=None, tensorflow_datasets=None); import adats_jax.main as m"
    return run_quickstart([sys.executable, "-c", f"{script}; sys.exit(m.main())"], tmp_path_factory.mktemp("alone"))


def test_the_report_has_every_table_and_figure(alone):
    workdir, printed = alone
    page = (workdir / "report.html").read_text()
    for name in FIGURES.split():
        assert f'id="{name}"' in page
        assert (workdir / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (workdir / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert {path.suffix for path in workdir.glob("tables/table2_corruption.*")} == {".csv", ".md", ".tex"}
    assert all(text in printed for text in ("Table 1", "Table 2", "not CIFAR-C", "adats+adapted", "Verdict: Use auto"))
    assert "Table 5" in page
    assert "Table 5" not in printed
    rows = rows_of(workdir)
    clean = {row["method"]: row for row in rows if row["dataset"] == "glyphs"}
    assert clean["none"]["rows"] == 4000
    assert clean["none"]["accuracy"] == clean["adats"]["accuracy"] > 0.6
    assert clean["none"]["ece"] > 2 * clean["adats"]["ece"]
    assert {row["severity"] for row in rows} == {None, 1, 5}


@pytest.mark.external
def test_the_report_opens_offline_in_a_browser(alone):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, problems = browser.new_context(offline=True).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto((alone[0] / "report.html").as_uri())
        assert requests == [page.url]
        assert not problems
        assert page.locator("h2").all_inner_texts() == ["Verdict", "In plain words", "Tables", "Figures", "Details"]
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 500).length") == 11
        lead = page.locator("#before_and_after img").bounding_box()
        assert lead["y"] + lead["height"] < page.viewport_size["height"]
        assert page.evaluate(
            "[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)"
        )
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_tensorboard_has_speed_and_both_terms_of_the_loss(alone):
    logs = [EventAccumulator(str(path)).Reload() for path in alone[0].glob("backbones/*/tensorboard/**/events.*")]
    scalars = {tag: log.Scalars(tag) for log in logs for tag in log.Tags()["scalars"]}
    assert scalars["images_per_second"][-1].value > 0
    assert {"flops_per_second", "cross_entropy"} < set(scalars)
    assert [event.step for event in scalars["elbo"]] == [1, 2, 3]


def test_two_processes_match_one(tmp_path, tmp_path_factory):
    """On digits: in a longer run, rounding can flip a ReLU, and the two then drift apart."""
    command = [sys.executable, "-m", "adats_jax.main"]
    alone = run_quickstart(command, tmp_path_factory.mktemp("one"), "digits", *DIGITS, BEFORE_THE_REPORT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    workdir, printed = run_quickstart(
        [ROOT / "launch/local.sh", "--processes=2", f"--port={port}", "--"], tmp_path, "digits", *DIGITS
    )
    assert printed.count("Table 1") == 1
    for name in ("labels", "logits", "features"):
        pairs = zip(
            *(sorted(run.glob(f"backbones/*/features/*/{name}.npy")) for run in (workdir, alone[0])), strict=True
        )
        for ours, theirs in pairs:
            np.testing.assert_allclose(np.load(ours), np.load(theirs), atol=1e-4)
    for ours, theirs in zip(rows_of(workdir), rows_of(alone[0]), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)


CRASHING_NETWORK = """
import jax
from examples.own_research.models import SmallNet

class Net(SmallNet):
    def __call__(self, images):
        if jax.process_index() == 1 and len(images) > 3:  # Past the check of the contract.
            raise ZeroDivisionError("a fault on one host")
        return super().__call__(images)
"""


def test_a_crash_in_one_process_ends_it_with_its_traceback(tmp_path):
    """Left to JAX, it would wait 300 s for the other and then abort, which a launcher takes for preemption."""
    (tmp_path / "crashing.py").write_text(CRASHING_NETWORK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    result = subprocess.run(
        [ROOT / "launch/local.sh", f"--port={port}", "--", "--config=digits", "--config.model.name=crashing:Net"],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 1
    assert "Traceback" in result.stderr
    assert "a fault on one host" in result.stderr
