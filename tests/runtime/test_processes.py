"""Signals, forks, pipes and full disks, in processes of their own."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.classifiers import fitted, outputs

pytestmark = pytest.mark.processes
ADATS = [sys.executable, "-m", "adats_jax.cli"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    np.savez("test.npz", **outputs()._asdict())
    fitted("adats").save("model.adats")


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


FORKING = """
import multiprocessing, numpy, adats_jax
from jax._src import xla_bridge
calibrator, rows = adats_jax.load("model.adats"), dict(numpy.load("test.npz"))
arrays = [numpy.tile(rows[name], (40, 1)) for name in ("logits", "features")]  # Enough rows for threads.

def in_a_forked_worker(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function)
"""


def test_forked_workers_do_all_that_their_parent_did_and_none_of_it_starts_jax(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    script = """
def work():
    refit = adats_jax.fit(**rows)
    adapted = refit.adapt(*(one[:1000][rows["labels"] < 2] for one in arrays))
    answers = [calibrator.predict_proba(*arrays), calibrator.predict_set(*arrays), adapted.predict_proba(*arrays)]
    answers += [calibrator.flag(*arrays, recall=0.8, positive=1), calibrator.novelty(*arrays)]
    return [*answers, calibrator.monitor(*arrays).accuracy]

expected = work()
assert not xla_bridge.backends_are_initialized()
adats_jax.evaluate(expected[0][:1000], rows["labels"])  # This does start it.
numpy.testing.assert_equal(in_a_forked_worker(work), expected)
"""
    result = run(sys.executable, "-c", FORKING + script)
    assert result.returncode == 0, result.stderr


def test_a_thread_that_outlives_the_main_one_predicts_a_large_batch(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    script = """
import threading
threading.Thread(target=lambda: threading.main_thread().join() or print(len(calibrator.predict_proba(*arrays)))).start()
"""
    result = run(sys.executable, "-c", FORKING + script)
    assert result.stdout == "40000\n", result.stderr


def test_the_papers_method_can_be_loaded_before_a_fork_and_says_what_to_do_if_it_was_also_used():
    fitted("adats-paper").save("model.adats")
    script = """
def work():
    return calibrator.predict_proba(*(one[:5] for one in arrays))

numpy.testing.assert_equal(in_a_forked_worker(work), work())
print("They agree.")
in_a_forked_worker(work)
"""
    result = run(sys.executable, "-c", FORKING + script)
    assert result.stdout == "They agree.\n", result.stderr
    assert "start workers with 'spawn'" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_apply_leaves_no_partial_file_for_long(tmp_path, number):
    np.savez("many.npz", **{name: np.tile(array, (1000, 1)) for name, array in outputs()._asdict().items()})
    process, deadline = (
        subprocess.Popen([*ADATS, "apply", "model.adats", "many.npz", "-o", "out.csv"]),
        time.time() + 60,
    )
    while not any(path.stat().st_size for path in tmp_path.glob(".*.partial")) and time.time() < deadline:
        time.sleep(0.01)
    process.send_signal(number)
    assert process.wait(60) == (143 if number == signal.SIGTERM else -9)
    assert not (tmp_path / "out.csv").exists()
    if number == signal.SIGKILL:
        assert list(tmp_path.glob(".*.partial"))
        assert run(*ADATS, "apply", "model.adats", "test.npz", "-o", "out.csv").returncode == 0
    assert not list(tmp_path.glob(".*.partial"))


def test_a_compile_cache_that_was_cut_short_heals(tmp_path):
    command = [*ADATS, "evaluate", "test.npz", "--calibrator", "model.adats", "--quiet"]
    expected, entries = run(*command).stdout, list(tmp_path.glob("cache/**/*-cache"))
    for entry in entries:
        os.truncate(entry, 20)
    result = run(*command)
    assert entries
    assert result.stdout == expected
    assert "warning" not in result.stderr
    # A program near the cache's shortest compile time may be stored by one run and not by the next.
    sizes = [entry.stat().st_size for entry in entries if entry.exists()]
    assert sizes
    assert min(sizes) > 20


def test_a_closed_pipe_is_quiet():
    assert run("bash", "-c", '"$@" | true', "-", *ADATS, "evaluate", "test.npz", "--quiet").stderr == ""


def test_a_failed_write_names_its_file():
    result = run("bash", "-c", 'ulimit -f 8; "$@"', "-", *ADATS, "apply", "model.adats", "test.npz", "-o", "big.csv")
    assert result.returncode == 1
    assert "big.csv: File too large" in result.stderr
