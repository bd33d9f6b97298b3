import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.experiment.runs import BEFORE_THE_REPORT, SMALL, flags, rows_of, run

pytestmark = pytest.mark.processes
EVERY_STEP = flags(run__checkpoint_seconds=0)


def interrupted(workdir, signal_name, pattern, *arguments, devices=4):
    command = [sys.executable, Path(__file__).with_name("interrupted.py"), signal_name, pattern, f"--workdir={workdir}"]
    command.append("--config=digits")
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.run([*command, *SMALL, *arguments], env=environment, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    assert run(workdir) == 0
    return rows_of(workdir)


def test_a_kill_in_each_stage_changes_no_result(unbroken, tmp_path):
    moments = {
        "train": "open */.000000007.partial/checkpoint.json",  # The checkpoint has its arrays, and no marker.
        "extract": "open */.digits-*.partial/manifest.json",
        "calibrate": "os.rename */temperature-ece-*.adats",
        "evaluate": "os.rename */scores/digits_synthetic*",
        "report": "os.rename */report.html",
    }
    logs = {}
    for stage, pattern in moments.items():
        result = interrupted(tmp_path, "SIGKILL", pattern, *EVERY_STEP)
        assert result.returncode == -signal.SIGKILL, result.stderr
        logs[stage] = result.stderr
    assert "Resuming from step 6" in logs["extract"]
    assert "extract: 2 of 3 to do" in logs["calibrate"]
    assert "calibrate: 1 of 2 to do" in logs["evaluate"]
    assert "evaluate: 1 of 2 to do" in logs["report"]
    assert not (tmp_path / "report.html").exists()
    assert run(tmp_path, "--stages=train,extract,calibrate,evaluate,report") == 0
    assert rows_of(tmp_path) == unbroken
    assert (tmp_path / "report.html").exists()


def test_sigterm_saves_and_the_run_resumes_on_other_devices(unbroken, tmp_path, capsys):
    arguments = BEFORE_THE_REPORT, *EVERY_STEP
    result = interrupted(tmp_path, "SIGTERM", "open */.000000003.partial/checkpoint.json", *arguments, devices=1)
    assert result.returncode == 143
    assert "the same command resumes" in result.stderr
    saved = max(int(path.parent.name) for path in tmp_path.glob("backbones/*/checkpoints/*/checkpoint.json"))
    assert 3 < saved < 24
    assert run(tmp_path) == 0
    assert f"Resuming from step {saved}." in capsys.readouterr().err
    assert rows_of(tmp_path)[1]["nll"] == pytest.approx(unbroken[1]["nll"], rel=1e-3)
