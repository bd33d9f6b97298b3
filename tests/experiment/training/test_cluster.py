import jax
import pytest

from adats_jax.experiment import run_inputs
from adats_jax.experiment.training import cluster
from adats_jax.runtime.compilation import use_persistent_cache


def test_joining_runs_a_collective_and_long_waits_use_none(monkeypatch):
    events = []
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: events.append("joined"))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(cluster.multihost_utils, "process_allgather", lambda _: events.append("collective"))
    monkeypatch.setattr(
        cluster.multihost, "get_barrier_sync_fn", lambda: lambda key, timeout_ms: events.append(timeout_ms > 3_600_000)
    )
    monkeypatch.setattr(cluster, "_exchange", lambda place, *_: [place, "another host"])
    cluster.join("127.0.0.1:1", 2, 0)
    cluster.barrier("prepared")
    assert events == ["joined", "collective", True]


@pytest.mark.parametrize(
    ("hosts", "expected"), [("aabb", ["0", "1", "0", "1"]), ("aba", ["0", None, "1"]), ("ab", [None, None])]
)
def test_processes_on_one_host_take_a_gpu_each(monkeypatch, hosts, expected):
    for process, host in enumerate(hosts):
        settings = {}

        def exchange(place, *_, host=host):
            return [place if other == host else other for other in hosts]

        monkeypatch.setattr(cluster, "_exchange", exchange)
        monkeypatch.setattr(jax.config, "update", settings.__setitem__)
        cluster._share_gpus(process, len(hosts))
        assert settings.get("jax_cuda_visible_devices") == expected[process]


def test_a_host_that_shares_no_disk_prepares_its_own_copy_after_the_leader(monkeypatch):
    events = []

    class Source:
        def prepare(self):
            events.append("prepare")

    monkeypatch.setattr(cluster, "is_leader", lambda: False)
    monkeypatch.setattr(cluster, "barrier", lambda _: events.append("wait"))
    run_inputs._prepare([Source()])
    assert events == ["wait", "prepare", "wait"]


def test_a_cluster_gets_no_compile_cache_of_its_own(monkeypatch):
    updates = []
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    monkeypatch.setattr(jax.config, "update", lambda name, _: updates.append(name))
    use_persistent_cache(is_alone=False)
    assert not updates
    use_persistent_cache()
    assert "jax_compilation_cache_dir" in updates
