"""TensorBoard scalars and profiler traces. They are written locally, and copied to a remote folder."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping

import jax
from etils import epath

from adats_jax.errors import RunError
from adats_jax.experiment import remote
from adats_jax.experiment.extras import tensorflow
from adats_jax.experiment.training import cluster


class Logs:
    """Does nothing except on the leader."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = self._local = folder
        self._writer = None
        self._tracing = False
        if cluster.is_leader():
            tensorflow()
            from clu import metric_writers

            if remote.is_remote(folder):
                self._temporary = tempfile.TemporaryDirectory(prefix="adats-")
                self._local = epath.Path(self._temporary.name)
            with self._reporting_failure():
                self._writer = metric_writers.SummaryWriter(str(self._local))

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except tensorflow().errors.OpError as error:
            raise RunError(f"the logs in {self._local} could not be written: {error.message}") from error

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._writer is not None:
            with self._reporting_failure():
                self._writer.write_scalars(step, scalars)

    def trace(self, wanted: bool) -> None:
        if self._writer is None or wanted == self._tracing:
            return
        if wanted:
            jax.profiler.start_trace(str(self._local))
        else:
            jax.profiler.stop_trace()
        self._tracing = wanted

    def flush(self) -> None:
        if self._writer is None:
            return
        with self._reporting_failure():
            self._writer.flush()
        if self._local != self._folder:
            remote.copy_folder(self._local, self._folder)

    def close(self) -> None:
        self.trace(False)
        self.flush()
        if self._writer is not None:
            self._writer.close()
