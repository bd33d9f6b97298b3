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

HEARTBEAT_SECONDS = 10.0  # Well within a bucket's limit of one write a second to an object.
_MISSED_BEATS = 4  # One slow write must not make a live run look dead.


def _in_use(workdir: epath.Path) -> InputError:
    return InputError(f"another run is using {workdir}; wait for it, or give this one its own --workdir")


@contextlib.contextmanager
def _file_lock(workdir: epath.Path) -> Iterator[None]:
    """Lock a local workdir. The operating system releases the lock when its process dies."""
    is_new = not workdir.exists()
    path = workdir / ".lock"
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(os.fspath(path)).acquire(blocking=False)
    except filelock.Timeout as error:
        raise _in_use(workdir) from error
    with held:
        try:
            yield
        finally:
            if is_new and remote.children(workdir) == [path]:  # A run that was refused leaves nothing behind.
                workdir.rmtree()


@contextlib.contextmanager
def _lease(workdir: epath.Path) -> Iterator[None]:
    """Lock a workdir in a bucket, by an object that its holder keeps rewriting. If that stops, the holder is dead.

    Each write names the generation that it replaces, so of two runs only one can succeed.
    No clocks are compared, since hosts may disagree about the time.
    """
    store = remote.bucket_client()
    path = os.fspath(workdir / ".lease")
    holder = uuid.uuid4().hex.encode()
    released = threading.Event()

    def generation() -> int:
        return int(store.info(path)["generation"]) if remote.exists(workdir / ".lease") else 0

    def renew() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # A passing fault, of whatever type, costs one beat.
                current = generation()
                if not current or store.cat_file(path) != holder:
                    os.write(2, f"error: another run has taken over {workdir}\n".encode())
                    os.kill(os.getpid(), signal.SIGKILL)  # Saving now would write into that run's files.
                store.pipe_file(path, holder, if_generation_match=current)

    found = generation()
    if found:
        for _ in range(_MISSED_BEATS):
            time.sleep(HEARTBEAT_SECONDS)
            if generation() not in (found, 0):
                raise _in_use(workdir)
    try:
        replaced = found if generation() else 0  # A generation of 0 means that there is no such object.
        store.pipe_file(path, holder, if_generation_match=replaced)
    except OSError:
        if not generation():
            raise
        if store.cat_file(path) != holder:
            raise _in_use(workdir) from None
    heartbeat = threading.Thread(target=renew, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        released.set()
        heartbeat.join()
        with contextlib.suppress(Exception):  # A lease that stays behind only delays the next run.
            if store.cat_file(path) == holder:
                store.rm_file(path)


@contextlib.contextmanager
def hold_workdir(workdir: epath.Path) -> Iterator[None]:
    lock = _lease if remote.is_remote(workdir) else _file_lock
    with lock(workdir) if cluster.is_leader() else contextlib.nullcontext():
        cluster.barrier("locked")
        yield
