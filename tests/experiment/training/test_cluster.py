import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from adats_jax.experiment import run_inputs
from adats_jax.experiment.training import cluster
from adats_jax.runtime.compilation import use_persistent_cache
from tests.classifiers import ROOT

LATE_PEER = """
import sys, time
from adats_jax.experiment.training import cluster

address, rank, marker = sys.argv[1], int(sys.argv[2]), sys.argv[3]
cluster.join(address, 2, rank)
if cluster.is_leader():
    time.sleep(2)
    open(marker, "w").write("41")
cluster.barrier("prepared")
print("gathered", cluster.gather([int(open(marker).read()) + rank]).ravel().tolist())
"""


@pytest.mark.processes
def test_a_process_waits_for_a_slow_leader_and_then_hears_from_all(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", LATE_PEER, address, str(rank), tmp_path / "data"] for rank in (0, 1)]
    processes = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        for process in processes:
            assert "gathered [41, 42]" in process.communicate(timeout=120)[0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("coordinator", [None, "127.0.0.1:1"])
@pytest.mark.parametrize(
    ("hosts", "visible", "expected"),
    [
        ("aabb", ["0,1"] * 4, ["0", "1", "0", "1"]),
        ("aba", [""] * 3, ["0", "all", "1"]),
        ("ab", ["0,1,2,3"] * 2, ["all", "all"]),
        ("aa", ["0,1", "2,3"], ["all", "all"]),
        ("aa", ["0", "0"], ["all", "all"]),
    ],
)
def test_processes_that_see_the_same_gpus_take_one_each_and_others_take_all(
    monkeypatch, coordinator, hosts, visible, expected
):
    monkeypatch.delenv("JAX_LOCAL_DEVICE_IDS", raising=False)
    monkeypatch.setattr(cluster, "_exchange", lambda *_: list(map(" ".join, zip(hosts, visible, strict=True))))
    monkeypatch.setattr(cluster.distributed.global_state, "num_processes", len(hosts))
    taken = []
    for process, host in enumerate(hosts):
        settings = {}
        local_rank = str(hosts[:process].count(host))

        def join_as_under_slurm(address=None, *_, local_rank=local_rank, **__):
            if address is None:
                jax.config.update("jax_cuda_visible_devices", local_rank)

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible[process])
        monkeypatch.setattr(cluster.socket, "gethostname", lambda host=host: host)
        monkeypatch.setattr(cluster.distributed.global_state, "process_id", process)
        monkeypatch.setattr(jax.distributed, "initialize", join_as_under_slurm)
        monkeypatch.setattr(jax.config, "update", settings.__setitem__)
        cluster.join(coordinator, len(hosts), process)
        taken.append(settings.get("jax_cuda_visible_devices", "all"))
    assert taken == expected


def test_a_host_that_shares_no_disk_prepares_its_own_data_once_the_leader_is_done(monkeypatch):
    host = threading.local()
    both = threading.Barrier(2, timeout=10)
    prepared = []

    class Source:
        def prepare(self):
            time.sleep(0.05 * host.is_leader)
            prepared.append("leader" if host.is_leader else "other")

    def prepare_on(is_leader):
        host.is_leader = is_leader
        run_inputs._prepare([Source()])

    monkeypatch.setattr(cluster, "is_leader", lambda: host.is_leader)
    monkeypatch.setattr(cluster, "barrier", lambda _: both.wait())
    with ThreadPoolExecutor(2) as hosts:
        list(hosts.map(prepare_on, [False, True]))
    assert prepared == ["leader", "other"]


def test_a_cluster_gets_no_compile_cache_of_its_own(monkeypatch):
    updates = []
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    monkeypatch.setattr(jax.config, "update", lambda name, _: updates.append(name))
    use_persistent_cache(is_alone=False)
    assert not updates
    use_persistent_cache()
    assert "jax_compilation_cache_dir" in updates
