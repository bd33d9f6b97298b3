"""One run at a time in a workdir."""

import contextlib
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from adats_jax.errors import InputError
from adats_jax.experiment import remote
from adats_jax.experiment.training import cluster

HEARTBEAT_SECONDS = 10.0
_MISSED_BEATS = 4


def _in_use(workdir: epath.Path) -> InputError:
    return InputError(f"another run is using {workdir}; wait for it, or give this one its own --workdir")


@contextlib.contextmanager
def _file_lock(workdir: epath.Path) -> Iterator[None]:
    """The operating system releases this when its process dies."""
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(os.fspath(workdir / ".lock")).acquire(blocking=False)
    except filelock.Timeout as error:
        raise _in_use(workdir) from error
    with held:
        yield


@contextlib.contextmanager
def _lease(workdir: epath.Path) -> Iterator[None]:
    """An object that its holder keeps rewriting. One that stops changing was left by a dead run.

    No clocks are compared, since hosts may disagree about the time.
    """
    path, holder, released = workdir / ".lease", uuid.uuid4().hex, threading.Event()

    def read() -> str:
        return path.read_text() if remote.exists(path) else ""

    def renew() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # A passing fault costs one beat.
                if not read().startswith(holder):
                    os.write(2, f"error: another run has taken over {workdir}\n".encode())
                    os.kill(os.getpid(), signal.SIGKILL)  # Saving now would write into that run's files.
                path.write_text(f"{holder} {uuid.uuid4().hex}")

    found = read()
    for _ in range(_MISSED_BEATS if found else 0):
        time.sleep(HEARTBEAT_SECONDS)
        if read() not in (found, ""):
            raise _in_use(workdir)
    path.write_text(holder)
    time.sleep(HEARTBEAT_SECONDS / 4)  # Of two runs that start together, the later writer wins.
    if read() != holder:
        raise _in_use(workdir)
    heartbeat = threading.Thread(target=renew, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        released.set()
        heartbeat.join()
        if read().startswith(holder):
            path.unlink()


@contextlib.contextmanager
def hold_workdir(workdir: epath.Path) -> Iterator[None]:
    lock = _lease if remote.is_remote(workdir) else _file_lock
    with lock(workdir) if cluster.is_leader() else contextlib.nullcontext():
        cluster.barrier("locked")
        yield
