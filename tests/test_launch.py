"""The launchers, against stand-in programs that record their arguments."""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest

from tests.classifiers import ROOT

AWKWARD = '--config.data.name=it\'s "a" $(touch oops) `b`; &\\ *'
JOB = ["--workdir=gs://bucket/run", AWKWARD]
PLACE = ["--name=pod", "--zone=a-zone", "--project=a-project"]
STAND_IN = """#!{python} -S
import json, os, pathlib, sys
folder, name = pathlib.Path(sys.argv[0]).parent, pathlib.Path(sys.argv[0]).name
with open(folder / "calls", "a") as calls:
    print(json.dumps([name, *sys.argv[1:]]), file=calls)
def srun(tasks, time_limit=False):
    import signal, time
    if time_limit:  # Slurm signals the batch script, and the tasks run on until they are told to stop.
        os.kill(os.getppid(), signal.SIGUSR1)
        while "scancel" not in (folder / "calls").read_text():
            time.sleep(0.01)
    # --kill-on-bad-exit stops the tasks that still run. A signal outranks an exit code, then the highest wins.
    codes = [143 if code == "running" else code for code in tasks]
    return 128 - min(codes) if min(codes) < 0 else max(codes)
script = json.loads((folder / "script").read_text())
for phrase, replies in script.items():
    if phrase in " ".join([name, *sys.argv[1:]]):
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        (folder / "script").write_text(json.dumps(script))
        if isinstance(reply, dict):
            sys.exit(srun(**reply))
        sys.exit(reply if reply == "NOT_FOUND" or isinstance(reply, int) else print(reply))
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        for name in ("gcloud", "sbatch", "srun", "scontrol", "scancel", "ssh-add", "python"):
            (folder / name).write_text(STAND_IN.format(python=sys.executable))
            (folder / name).chmod(0o755)
        (folder / ".ssh").mkdir()
        (folder / ".ssh" / "google_compute_engine.pub").write_text("ssh-rsa KEY me")

    def run(self, script, *arguments, replies=None, **variables):
        (self.folder / "script").write_text(json.dumps(replies or {}))
        (self.folder / "calls").write_text("")
        variables |= {"PATH": f"{self.folder}:{os.environ['PATH']}", "PYTHON": "python", "HOME": str(self.folder)}
        environment = os.environ | variables | {"ADATS_POLL_SECONDS": "0"}
        command = ["bash", ROOT / "launch" / script, *arguments]
        return subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, timeout=60)

    def calls(self, phrase=""):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if phrase in " ".join(call)]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_preempted_spot_tpu_is_replaced_and_deleted_at_the_end(machine):
    states = ["NOT_FOUND", "WAITING_FOR_RESOURCES", "ACTIVE", "ACTIVE", "SUSPENDED", "SUSPENDED", "NOT_FOUND", "ACTIVE"]
    jobs = [
        "job absent",
        "job running\njob running",
        "job absent",
        "job exited 0\njob running",
        "job exited 0\njob exited 0",
    ]
    replies = {"describe": states, "tpu_worker.sh status": jobs, "ssh-add": ["ssh-rsa KEY agent"]}
    result = machine.run("tpu.sh", "run", *PLACE, "--type", "v6e-16", "--spot", "--", *JOB, replies=replies)
    assert result.returncode == 0
    assert "billed" not in result.stderr
    steps = [call[4] for call in machine.calls("gcloud") if call[4] in ("create", "scp", "delete")]
    assert steps == ["create", "scp", "delete"] * 2
    wanted = {"--spot", "--node-id=pod", "--accelerator-type=v6e-16", "--runtime-version=v2-alpha-tpuv6e"}
    assert wanted < set(machine.calls("create")[0])
    start = machine.calls("tpu_worker.sh start")[0]
    assert "--worker=all" in start
    assert shlex.split(start[-1].removeprefix("--command="))[3:] == JOB


def workers(*states):
    return "\n".join(f"job {state}" if isinstance(state, str) else f"job exited {state}" for state in states)


@pytest.mark.slow
@pytest.mark.parametrize("ended", [[2], [1, "running"], [134, 134], [139, 134], [0, 137]])
def test_a_failed_job_shows_its_log_and_is_not_started_again(machine, ended):
    replies = {"describe": ["ACTIVE"], "sh status": [workers(0), workers(*ended)], "tail -n": ["Traceback: the cause"]}
    result = machine.run("tpu.sh", "run", *PLACE, "--", *JOB, replies=replies)
    assert result.returncode == 1
    assert len(machine.calls("tpu_worker.sh start")) == 1
    assert machine.calls("delete")
    assert "Traceback: the cause" in result.stderr


def test_the_other_workers_of_a_kept_tpu_are_stopped_after_a_crash(machine):
    replies = {"describe": ["ACTIVE"], "sh status": [workers("absent"), workers(1, "running")]}
    assert machine.run("tpu.sh", "run", *PLACE, "--keep", "--", *JOB, replies=replies).returncode == 1
    assert machine.calls("tpu_worker.sh stop")
    assert not machine.calls("delete")


@pytest.mark.slow
@pytest.mark.parametrize("ended", [[143, 134], ["absent", 134], ["absent", 1]])
@pytest.mark.parametrize("seen_first", [[], [workers("running", 134)]])
def test_workers_that_fail_for_want_of_a_stopped_one_are_started_again(machine, ended, seen_first):
    polls = [workers("absent"), *seen_first, *[workers(*ended)] * (1 + len(seen_first)), workers(0, 0)]
    result = machine.run("tpu.sh", "run", *PLACE, "--", *JOB, replies={"describe": ["ACTIVE"], "sh status": polls})
    assert result.returncode == 0
    assert len(machine.calls("tpu_worker.sh start")) == 2


@pytest.mark.parametrize(
    ("command", "replies"),
    [
        (["create"], {}),
        (["start"], {"scp": [1]}),
        (["logs"], {}),
        (["stop"], {}),
        (["delete"], {"delete": [1]}),
        (["run", "--keep"], {"tpu_worker.sh status": ["job absent", "job exited 0"]}),
        (["run"], {"tpu_worker.sh status": ["job absent", "job exited 0"], "delete": [1]}),
    ],
)
def test_a_tpu_that_may_remain_is_never_hidden(machine, command, replies):
    result = machine.run("tpu.sh", *command, *PLACE, "--", *JOB, replies=replies | {"describe": ["ACTIVE"]})
    assert "billed" in result.stderr
    assert "tpu.sh delete --name=pod" in result.stderr


def test_a_job_without_a_bucket_is_refused_before_a_tpu_is_made(machine):
    result = machine.run("tpu.sh", "run", *PLACE, "--", "--config=cifar100")
    assert result.returncode == 2
    assert "gs://" in result.stderr
    assert not machine.calls()


@pytest.mark.parametrize(
    "command", [["tpu.sh", "start", *PLACE], ["slurm.sh", "--nodes=2"], ["local.sh", "--processes=1"]]
)
def test_a_dry_run_runs_nothing_and_prints_the_exact_command(machine, command):
    printed = machine.run(*command, "--dry-run", "--", *JOB).stdout.splitlines()[-1].removesuffix(" &")
    assert not machine.calls()
    assert machine.run(*command, "--", *JOB).returncode == 0
    called = machine.calls()[-1]
    assert shlex.split(printed)[-len(called) :] == called
    assert not (machine.folder / "oops").exists()


def test_a_worker_keeps_its_job_after_the_shell_ends_and_stops_it_with_sigterm(machine):
    python = machine.folder / "adats-job" / "venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\nexec sleep 30\n')
    python.chmod(0o755)
    assert machine.run("tpu_worker.sh", "start", *JOB).returncode == 0
    log, deadline = machine.folder / "adats-job" / "log", time.monotonic() + 20
    while AWKWARD not in log.read_text() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert log.read_text().splitlines() == ["-m", "adats_jax.main", "--distributed", *JOB]
    assert machine.run("tpu_worker.sh", "status").stdout == "job running\n"
    machine.run("tpu_worker.sh", "stop")
    assert machine.run("tpu_worker.sh", "status").stdout == "job exited 143\n"


def test_a_sweep_is_an_array_and_a_gathering_job(machine):
    machine.run(
        "slurm.sh", "--sweep", "--gpus", "4", "--", *JOB, replies={"--list": ["0\n1\n2"], "sbatch": ["77;cluster"]}
    )
    array, gather = machine.calls("sbatch")
    assert {"--array=0-2", "--gpus-per-node=4", "--ntasks-per-node=4", "--ntasks=4"} < set(array)
    assert array[-2:] == JOB
    assert "--dependency=afterany:77" in gather
    assert gather[-1] == "--gather"


@pytest.mark.parametrize(
    ("tasks", "time_limit", "status", "requeued"),
    [
        ([0, 0], False, 0, False),
        ([2, "running"], False, 143, False),
        ([-9, "running"], False, 137, False),
        ([143, 143], True, 143, True),
        ([143, -6], True, 134, True),
        ([0, 0], True, 0, False),
    ],
)
def test_a_slurm_job_is_requeued_only_at_its_time_limit(machine, tasks, time_limit, status, requeued):
    slurm = {"SLURM_JOB_ID": "79", "SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "2", "SLURM_NTASKS": "8"}
    replies = {"srun": [{"tasks": tasks, "time_limit": time_limit}]}
    result = machine.run("slurm_job.sbatch", "python", *JOB, replies=replies, **slurm)
    assert result.returncode == status
    assert machine.calls("scontrol") == [["scontrol", "requeue", "77_2"]] * requeued
    assert machine.calls("srun")[0][-4:] == [*JOB, "--job=2", "--distributed"]


def test_slurm_tasks_join_up_without_slurm_ntasks(machine):
    machine.run("slurm_job.sbatch", "python", SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="2", SLURM_NTASKS_PER_NODE="4")
    assert {"--ntasks=8", "--distributed"} < set(machine.calls("srun")[0])


def test_a_pod_is_not_queued_for_without_the_key_in_the_agent(machine):
    result = machine.run("tpu.sh", "run", *PLACE, "--type=v4-32", "--", *JOB, replies={"ssh-add": [1]})
    assert result.returncode == 2
    assert "ssh-add" in result.stderr
    assert not machine.calls("gcloud")


@pytest.mark.slow
@pytest.mark.parametrize(("silent_polls", "status"), [(8, 0), (60, 1)])
def test_unanswered_polls_never_delete_a_tpu(machine, silent_polls, status):
    polls = ["job running", *[255] * silent_polls, "job exited 0"]
    result = machine.run("tpu.sh", "run", *PLACE, "--", *JOB, replies={"describe": ["ACTIVE"], "sh status": polls})
    assert result.returncode == status
    assert bool(machine.calls("delete")) == (status == 0)


def test_the_local_launcher_reports_a_failed_process(machine):
    assert machine.run("local.sh", "--processes=1", replies={"--process_id=0": [2]}).returncode == 2


def test_a_tpu_that_the_cloud_tpu_api_lacks_is_refused_before_any_call(machine):
    result = machine.run("tpu.sh", "create", *PLACE, "--type=tpu7x-8", "--runtime=any")
    assert "Compute Engine or GKE" in result.stderr
    assert not machine.calls()
