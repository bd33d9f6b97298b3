"""One step of training. The batch is sharded by rows and the state is replicated, so batch statistics are global."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from clu import metrics
from jax.sharding import Mesh
from jaxtyping import Array, Int

from adats_jax.experiment.backbones.backbone import Backbone, Variables
from adats_jax.experiment.datasets.augmentation import augment
from adats_jax.experiment.settings import TrainSettings
from adats_jax.experiment.training.losses import row_losses
from adats_jax.runtime.compilation import convolution_options
from adats_jax.runtime.sharding import by_rows, replicated

TrainMetrics: Any = metrics.Collection.create(loss=metrics.Average.from_output("loss"), accuracy=metrics.Accuracy)


def learning_rate(train: TrainSettings, last_step: int) -> optax.Schedule:
    """The learning rate at each step. The warm-up and the milestones are given as shares of the whole run."""
    warmup_steps = round(train.warmup * last_step)
    boundaries = jnp.asarray([round(milestone * last_step) for milestone in train.milestones], jnp.int32)
    cosine = optax.cosine_decay_schedule(1.0, max(1, last_step - warmup_steps))

    def rate(step: Any) -> Any:
        rise = jnp.minimum((step + 1) / (warmup_steps + 1), 1)
        if train.schedule == "cosine":
            fall = cosine(jnp.maximum(step - warmup_steps, 0))
        else:
            milestones_passed = (step >= boundaries).sum().astype(jnp.float32)
            fall = 0.1**milestones_passed
        return train.learning_rate * rise * fall

    return rate


def _is_matrix(parameters: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, parameters)


def make_optimiser(train: TrainSettings, last_step: int) -> optax.GradientTransformation:
    rate = learning_rate(train, last_step)
    clipping = [optax.clip_by_global_norm(train.clip_norm)] if train.clip_norm else []
    if train.optimiser == "adamw":  # As is usual with it, biases and the scales of normalisation do not decay.
        adamw = optax.adamw(rate, train.momentum, weight_decay=train.weight_decay, mask=_is_matrix)
        return optax.chain(*clipping, adamw)
    # PyTorch's SGD: the decay joins the gradient after any clipping, and falls on every parameter.
    return optax.chain(*clipping, optax.add_decayed_weights(train.weight_decay), optax.sgd(rate, train.momentum))


class TrainState(NamedTuple):
    step: Array
    seed: Array
    variables: Variables
    optimiser: Any


class Batches(NamedTuple):
    """The batches of one dispatch, stacked; or a whole resident set, and the `indices` of those batches in it.

    A resident set has each image as one flat row. A TPU would lay any other shape out again for every step.
    """

    images: Array
    labels: Array
    indices: Int[Array, "steps batch"] | None = None

    @property
    def steps(self) -> int:
        return len(self.labels if self.indices is None else self.indices)


def total_steps(rows: int, train: TrainSettings) -> int:
    return train.epochs * (rows // train.batch_size)


def initial_state(backbone: Backbone, train: TrainSettings, seed: Array) -> TrainState:
    variables = backbone.initialise(seed)
    optimiser = make_optimiser(train, last_step=1).init(variables.parameters)
    return TrainState(step=jnp.int32(0), seed=seed, variables=variables, optimiser=optimiser)


@functools.cache
def make_step(backbone: Backbone, train: TrainSettings, last_step: int, mesh: Mesh) -> Any:
    """The jitted steps of one dispatch, from (state, metrics, batches) to (state, metrics). Seeds share it."""

    def step(state: TrainState, running: Any, images: Array, labels: Array) -> tuple[TrainState, Any]:
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        # Without the barrier, XLA augments the images again for each of their uses.
        images = jax.lax.optimization_barrier(augment(images, key, train.crop_padding, train.flip))

        def mean_loss(parameters: Any) -> tuple[Array, tuple]:
            variables = state.variables._replace(parameters=parameters)
            network_key = jax.random.fold_in(key, 2**31)
            _, logits, statistics = backbone.apply(variables, images, training=True, key=network_key)
            losses = row_losses(train, logits, labels)
            return losses.mean(), (losses, logits, statistics)

        parameters = state.variables.parameters
        gradients, (losses, logits, statistics) = jax.grad(mean_loss, has_aux=True)(parameters)
        updates, optimiser = make_optimiser(train, last_step).update(gradients, state.optimiser, parameters)
        variables = Variables(optax.apply_updates(parameters, updates), statistics)  # type: ignore[arg-type]
        running = running.merge(TrainMetrics.single_from_model_output(loss=losses, logits=logits, labels=labels))
        return TrainState(state.step + 1, state.seed, variables, optimiser), running

    def steps(state: TrainState, running: Any, batches: Batches) -> tuple[TrainState, Any]:
        images, labels, indices = batches
        if indices is not None:
            images = images[indices].reshape(*indices.shape, *backbone.image_shape)
            labels = labels[indices]

        def scanned_step(carried: tuple, batch: tuple[Array, Array]) -> tuple[tuple, None]:
            state, running = carried
            images, labels = jax.lax.with_sharding_constraint(batch, by_rows(mesh))
            return step(state, running, images, labels), None

        if batches.steps == 1:  # On a CPU, convolutions inside even a one-step scan run ten times slower.
            carried, _ = scanned_step((state, running), (images[0], labels[0]))
        else:
            carried, _ = jax.lax.scan(scanned_step, (state, running), (images, labels))
        return carried

    return jax.jit(steps, donate_argnums=0, out_shardings=replicated(mesh), compiler_options=convolution_options(mesh))
