import json
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from gcsfs.retry import HttpError

from adats_jax import InputError
from adats_jax.experiment import lock
from adats_jax.experiment.datasets.splits import open_source
from adats_jax.experiment.lock import hold_workdir
from adats_jax.experiment.remote import as_path, copy_folder
from tests.experiment.object_store import ObjectStore
from tests.experiment.runs import rows_of, run


@pytest.mark.slow
def test_a_run_in_a_bucket_survives_broken_uploads_and_matches_a_local_one(bucket, tmp_path, monkeypatch, capsys):
    for broken in ("000000004/checkpoint.json", "logits.npy"):

        def refuse(path, broken=broken):
            if path.endswith(broken):
                raise HttpError({"code": 503, "message": "the upload broke"})

        with monkeypatch.context() as patch:
            patch.setattr(ObjectStore, "before_upload", staticmethod(refuse))
            assert run("gs://bucket/run", run__checkpoint_seconds=0 if "json" in broken else 100) != 0
    assert "Resuming from step 3." in capsys.readouterr().err
    assert not any(name.endswith("manifest.json") for name in bucket)
    assert run("gs://bucket/run", "--stages=train,extract,calibrate,evaluate,report") == 0
    assert run(tmp_path / "local") == 0
    assert json.loads(bucket["bucket/run/results.json"])["rows"] == rows_of(tmp_path / "local")
    assert "bucket/run/report.html" in bucket
    assert any("/tensorboard/events" in name for name in bucket)


@pytest.mark.slow
def test_a_dataset_prepared_into_a_bucket_serves_a_new_host(bucket, downloads, tmp_path):
    source = open_source("cifar10_1/v6", "gs://bucket/tfds")
    source.prepare()
    expected = source.load("test", (32, 32, 3))
    assert list(bucket)[-1].endswith("dataset_info.json")
    downloads.clear()
    shutil.rmtree(tmp_path / "cache" / "adats-jax" / "tfds")
    source = open_source("cifar10_1/v6", "gs://bucket/tfds")
    source.prepare()
    np.testing.assert_array_equal(source.load("test", (32, 32, 3)).pixels, expected.pixels)


def test_a_live_lease_is_respected_and_a_dead_one_is_taken(bucket):
    workdir = as_path("gs://bucket/run")
    bucket["bucket/run/.lease"] = b"left by a killed run"
    with hold_workdir(workdir), pytest.raises(InputError, match="another run is using"), hold_workdir(workdir):
        pass
    assert not bucket


def test_a_holder_that_is_late_by_two_beats_is_still_alive(bucket, monkeypatch):
    waits = []

    def wait_a_beat(seconds):
        waits.append(seconds)
        if len(waits) == 3:
            ObjectStore().pipe_file("bucket/run/.lease", b"the holder")

    ObjectStore().pipe_file("bucket/run/.lease", b"the holder")
    monkeypatch.setattr(lock, "time", SimpleNamespace(sleep=wait_a_beat))
    with pytest.raises(InputError, match="another run is using"), hold_workdir(as_path("gs://bucket/run")):
        pass


def test_the_lease_outlives_an_http_error(bucket, monkeypatch):
    workdir, faults = as_path("gs://bucket/run"), [HttpError({"code": 503, "message": "try later"})]

    def fail_once(path):
        if faults:
            raise faults.pop()

    with hold_workdir(workdir):
        monkeypatch.setattr(ObjectStore, "before_upload", staticmethod(fail_once))
        while faults:
            time.sleep(0.01)
        with pytest.raises(InputError, match="another run is using"), hold_workdir(workdir):
            pass


def test_of_two_runs_that_start_together_the_later_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(ObjectStore, "before_upload", staticmethod(lambda path: bucket.setdefault(path, b"a rival")))
    with pytest.raises(InputError, match="another run is using"), hold_workdir(as_path("gs://bucket/run")):
        pass
    assert bucket == {"bucket/run/.lease": b"a rival"}


def test_placeholder_objects_are_not_taken_for_files(bucket, tmp_path):
    bucket.update({"bucket/set/": b"", "bucket/set/part/": b"", "bucket/set/part/rows": b"1"})
    copy_folder(as_path("gs://bucket/set"), as_path(tmp_path / "set"))
    assert [path.name for path in (tmp_path / "set").rglob("*")] == ["part", "rows"]
