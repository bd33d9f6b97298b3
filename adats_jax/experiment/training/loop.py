"""The training loop. Steps are queued without waiting; the host reads the metrics every couple of seconds."""

import collections
import contextlib
import functools
import logging
import math
import time
from typing import Any

import jax
import numpy as np
from etils import epath

from adats_jax.errors import RunError
from adats_jax.experiment.backbones.backbone import Backbone, Variables
from adats_jax.experiment.datasets.images import ImageSet
from adats_jax.experiment.settings import RunSettings, TrainSettings
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.checkpoints import Checkpoints
from adats_jax.experiment.training.cluster import progress_bar
from adats_jax.experiment.training.feed import dispatches, training_batches
from adats_jax.experiment.training.logs import Logs
from adats_jax.experiment.training.probe import with_probed_head
from adats_jax.experiment.training.step import TrainMetrics, TrainState, initial_state, make_step, total_steps
from adats_jax.runtime.preemption import stop_when_safe
from adats_jax.runtime.sharding import replicated

ACCELERATOR_STEPS = 8  # The steps in one dispatch. They share the time that the host takes to send it.
# At a "look", the host reads the metrics and the clock, and checks for a signal. This is often enough to save before
# a preemption.
_SECONDS_BETWEEN_LOOKS = 2.0
_STEPS_BEFORE_TRACE = 3  # A profile starts after these, so that it holds no compiling.
_DISPATCHES_QUEUED = 24  # Plenty to keep a device busy. Past 32, XLA's collectives among CPU devices can deadlock.
_logger = logging.getLogger(__name__)


def steps_per_dispatch(run: RunSettings) -> int:
    """How many steps to send to the devices in one call.

    On an accelerator a step lasts milliseconds, about what the host needs to hand over its arrays, so it gets several.
    """
    if run.profile_steps:
        return 1
    return run.steps_per_dispatch or (1 if jax.default_backend() == "cpu" else ACCELERATOR_STEPS)


def _first_state(
    backbone: Backbone, images: ImageSet, train: TrainSettings, seed: int, initial: Variables | None
) -> TrainState:
    # Made on one device, because the draws must not depend on the mesh.
    state = jax.device_get(jax.jit(functools.partial(initial_state, backbone, train))(np.uint32(seed)))
    if initial is None:
        return state
    variables = Variables(state.variables.parameters | initial.parameters, initial.batch_statistics)
    if train.probe_head:
        variables = with_probed_head(backbone, variables, images, train.batch_size)
    return state._replace(variables=variables)


def _means(running: Any) -> dict[str, float]:
    host = cluster.to_host(running)
    return {
        "loss": float(host.loss.total / host.loss.count),
        "accuracy": float(host.accuracy.total / host.accuracy.count),
    }


def _diverged(step: int, checkpoints: Checkpoints) -> RunError:
    checkpoints.wait()
    return RunError(
        f"training diverged: the loss or the weights were NaN or infinite by step {step}. "
        f"Lower config.train.learning_rate. {checkpoints.describe_last()}"
    )


def train_backbone(
    backbone: Backbone,
    images: ImageSet,
    train: TrainSettings,
    run: RunSettings,
    seed: int,
    folder: epath.Path,
    initial: Variables | None = None,
) -> None:
    """Train to the last step, from the newest checkpoint in `folder` if it has one.

    Otherwise it starts from the `initial` weights, and from random ones for whatever those lack.
    """
    mesh = cluster.mesh()
    steps_per_epoch = len(images) // train.batch_size
    total = total_steps(len(images), train)
    checkpoints = Checkpoints(folder)
    template = jax.eval_shape(functools.partial(initial_state, backbone, train), np.uint32(seed))
    state = checkpoints.restore(template)
    if state is None:
        state = _first_state(backbone, images, train, seed, initial)
    else:
        _logger.info("Resuming from step %d.", state.step)
    state = cluster.replicate(state, mesh)
    start = int(cluster.to_host(state.step))
    take_step = make_step(backbone, train, total, mesh)
    flops = backbone.training_flops
    no_metrics = jax.jit(TrainMetrics.empty, out_shardings=replicated(mesh))()
    running = no_metrics
    runs = dispatches(range(start, total), steps_per_dispatch(run))
    feed = training_batches(images, train.batch_size, seed, runs, mesh, run.resident_megabytes * 10**6)
    traced = range(start + _STEPS_BEFORE_TRACE, start + _STEPS_BEFORE_TRACE + run.profile_steps)

    with (
        contextlib.closing(Logs(folder / "tensorboard")) as logs,
        progress_bar(desc=f"{backbone.label}, seed {seed}", initial=start, total=total, unit="step") as bar,
        stop_when_safe() as stop_requested,
    ):
        last_look = start
        next_look = start + 1
        looked_at = saved_at = time.monotonic()
        queued: collections.deque[Any] = collections.deque(maxlen=_DISPATCHES_QUEUED)
        step = start
        for batches in feed:
            state, running = take_step(state, running, batches)
            step += batches.steps
            queued.append(running)
            if len(queued) == _DISPATCHES_QUEUED:
                jax.block_until_ready(queued[0])
            if traced and step in (traced.start, traced.stop):
                jax.block_until_ready(running)
                logs.trace(step in traced)
            if step < next_look and step < total:
                continue

            means = _means(running)
            running = no_metrics
            now = time.monotonic()
            if not math.isfinite(means["loss"]):
                raise _diverged(step, checkpoints)
            steps_per_second = (step - last_look) / (now - looked_at)
            rate = steps_per_second * train.batch_size
            speed = {"images_per_second": rate, "flops_per_second": rate * flops}
            logs.write(step, means | speed | {"epoch": step / steps_per_epoch})
            bar.set_postfix_str(
                f"loss {means['loss']:.3f}, {rate:,.0f} images/s, {rate * flops / 1e9:,.0f} GFLOP/s", refresh=False
            )
            bar.update(step - last_look)

            # Every process must look, save and stop at the same step, so the leader's clock decides.
            is_due = now - saved_at >= run.checkpoint_seconds
            steps_to_look = max(1, int(min(_SECONDS_BETWEEN_LOOKS, run.checkpoint_seconds) * steps_per_second))
            votes = cluster.gather([stop_requested.is_set(), is_due, steps_to_look])
            stopping = bool(votes[:, 0].any())  # A signal to any process stops them all.
            _, is_due_on_leader, leaders_steps_to_look = votes[0]
            checkpoints.wait(block=False)
            if stopping or is_due_on_leader or step == total:
                _save(step, state, checkpoints)
                logs.flush()
                saved_at = time.monotonic()
            if stopping:
                stop_requested.set()
                break
            last_look = step
            looked_at = now
            next_look = step + int(leaders_steps_to_look)
        checkpoints.wait()
        cluster.barrier("saved")


def _save(step: int, state: TrainState, checkpoints: Checkpoints) -> None:
    if cluster.is_leader():
        host_state = cluster.to_host(state)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(host_state)):
            raise _diverged(step, checkpoints)
        checkpoints.save(step, host_state)


def trained_variables(backbone: Backbone, folder: epath.Path) -> Variables:
    restored = Checkpoints(folder).restore({"variables": backbone.shapes()})
    if restored is None:
        raise RunError(f"the checkpoints in {folder} are gone; delete that folder to train again")
    return restored["variables"]
