"""TensorBoard scalars and profiler traces. They are written locally, and copied to a remote folder."""

import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

import jax
from etils import epath
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from adats_jax.experiment import remote
from adats_jax.experiment.training import cluster


class Logs:
    """Writes TensorBoard's files on the leader, and does nothing on other processes.

    The writers of clu and TensorBoard are not used, because they would import TensorFlow.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._local = folder
        self._writer = None
        self._tracing = False
        if cluster.is_leader():
            if remote.is_remote(folder):
                self._temporary = tempfile.TemporaryDirectory(prefix="adats-")
                self._local = epath.Path(self._temporary.name)
            self._local.mkdir(parents=True, exist_ok=True)
            path = Path(self._local) / f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
            self._writer = RecordWriter(path.open("wb", buffering=0))
            self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._writer is not None:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
            event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
            self._writer.write(event.SerializeToString())

    def trace(self, wanted: bool) -> None:
        if self._writer is None or wanted == self._tracing:
            return
        if wanted:
            jax.profiler.start_trace(str(self._local))
        else:
            jax.profiler.stop_trace()
        self._tracing = wanted

    def flush(self) -> None:
        if self._local != self._folder:
            remote.copy_folder(self._local, self._folder)

    def close(self) -> None:
        self.trace(False)
        self.flush()
        if self._writer is not None:
            self._writer.close()
