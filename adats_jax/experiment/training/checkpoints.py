"""Orbax checkpoints, written in the background by the leader alone.

The state is replicated, so one process holds all of it, and a checkpoint fits any number of devices.
Orbax's CheckpointManager is not used: it takes a half-uploaded step for a whole one, since it knows nothing of our
marker, and it cannot make that marker part of its commit.
"""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from adats_jax.errors import RunError, check_version
from adats_jax.experiment import remote
from adats_jax.experiment.training import cluster

MARKER = "checkpoint.json"
VERSION = 1
_KEPT = 2  # If the newest is damaged, the one before it remains.


def _checkpointer() -> ocp.Checkpointer:
    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0}, barrier_sync_key_prefix="leader")
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def whole_steps(backbone_folder: epath.Path) -> list[int]:
    """The steps whose checkpoints are complete, oldest first."""
    folders = remote.children(backbone_folder / "checkpoints")
    return [int(path.name) for path in folders if path.name.isdigit() and remote.exists(path / MARKER)]


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


class Checkpoints:
    def __init__(self, backbone_folder: epath.Path) -> None:
        self._backbone = backbone_folder
        self._folder = backbone_folder / "checkpoints"
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def _path(self, step: int) -> epath.Path:
        return self._folder / f"{step:09}"

    def describe_last(self) -> str:
        steps = whole_steps(self._backbone)
        return f"The last good checkpoint is {self._path(steps[-1])}." if steps else "No checkpoint was saved yet."

    def _write(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        try:
            with remote.publishing(self._path(step), MARKER) as staging, _checkpointer() as checkpointer:
                checkpointer.save(staging / "state", arrays)
                marker = {"format": "adats-checkpoint", "version": VERSION, "step": step}
                (staging / MARKER).write_text(json.dumps(marker))
            kept = {self._path(step).name for step in whole_steps(self._backbone)[-_KEPT:]}
            for path in remote.children(self._folder):
                if path.name not in kept and path.is_dir():
                    remote.remove_folder(path, MARKER)
        except Exception as error:  # Orbax reports a full disk as a ValueError.
            cause = "the disk is full" if "No space left" in str(error) else str(error).split(" [")[0][:300]
            raise RunError(
                f"the checkpoint of step {step} could not be written: {cause}. {self.describe_last()}"
            ) from error

    def save(self, step: int, host_state: Any) -> None:
        self.wait()
        self._writing = self._writer.submit(self._write, step, _by_name(host_state))

    def wait(self, block: bool = True) -> None:
        """Wait for the last write, and raise its error, if any. Without `block`, one that is still running is left."""
        if self._writing is not None and (block or self._writing.done()):
            writing = self._writing
            self._writing = None
            writing.result()

    def _read(self, step: int, template: Any) -> Any:
        with remote.local_copy(self._path(step)) as folder, _checkpointer() as checkpointer:
            check_version(json.loads((folder / MARKER).read_text())["version"], VERSION, self._path(step))
            try:
                arrays = checkpointer.restore(folder / "state")
            except (OSError, ValueError) as error:
                raise RunError(f"{self._path(step)} is damaged; delete it to go on from an earlier one") from error
        leaves = [np.asarray(arrays[name], leaf.dtype) for name, leaf in _by_name(template).items()]
        return jax.tree.unflatten(jax.tree.structure(template), leaves)

    def restore(self, template: Any) -> Any:
        """The parts of the newest checkpoint that `template` has, on every process, or None."""
        step = cluster.ask_leader(lambda: max(whole_steps(self._backbone), default=-1))
        if step < 0:
            return None
        if cluster.is_leader():
            return cluster.from_leader(self._read(step, template))
        return cluster.from_leader(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), template))
