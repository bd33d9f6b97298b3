"""One step of SGD. The batch is sharded by rows and the state is replicated, so batch statistics are global."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from clu import metrics
from jax.sharding import Mesh
from jaxtyping import Array

from adats_jax.experiment.backbones.backbone import Backbone, Variables
from adats_jax.experiment.datasets.augmentation import augment
from adats_jax.experiment.settings import TrainSettings
from adats_jax.runtime.compilation import convolution_options
from adats_jax.runtime.sharding import by_rows, replicated

TrainMetrics: Any = metrics.Collection.create(loss=metrics.Average.from_output("loss"), accuracy=metrics.Accuracy)


class TrainState(NamedTuple):
    step: Array
    seed: Array
    variables: Variables
    optimiser: Any


class Batch(NamedTuple):
    """The batch itself, or a whole resident set and the `indices` of the batch in it."""

    images: Array
    labels: Array
    indices: Array | None = None


def brier_loss(logits: Array, labels: Array) -> Array:
    return jnp.square(jax.nn.softmax(logits) - jax.nn.one_hot(labels, logits.shape[-1])).sum(axis=-1)


_LOSSES: dict[str, Callable[[Array, Array], Any]] = {
    "cross_entropy": optax.softmax_cross_entropy_with_integer_labels,
    "brier": brier_loss,
}


def learning_rate(train: TrainSettings, total_steps: int) -> optax.Schedule:
    """Divided by 10 at each milestone, which is a share of the whole run."""
    boundaries = jnp.asarray([round(milestone * total_steps) for milestone in train.milestones], jnp.int32)
    return lambda step: train.learning_rate * 0.1 ** (step >= boundaries).sum().astype(jnp.float32)


def _optimiser(train: TrainSettings, total_steps: int) -> optax.GradientTransformation:
    """PyTorch's SGD: the decay is part of the gradient, and falls on every parameter."""
    sgd = optax.sgd(learning_rate(train, total_steps), train.momentum)
    return optax.chain(optax.add_decayed_weights(train.weight_decay), sgd)


def initial_state(backbone: Backbone, train: TrainSettings, seed: Array) -> TrainState:
    variables = backbone.initialise(seed)
    return TrainState(jnp.int32(0), seed, variables, _optimiser(train, 1).init(variables.parameters))


@functools.cache
def make_step(backbone: Backbone, train: TrainSettings, total_steps: int, mesh: Mesh) -> Any:
    """The jitted step, from (state, metrics, batch) to (state, metrics). Seeds share it."""

    def step(state: TrainState, running: Any, batch: Batch) -> tuple[TrainState, Any]:
        images, labels, indices = batch
        if indices is not None:
            images, labels = images[indices], labels[indices]
        images, labels = jax.lax.with_sharding_constraint((images, labels), by_rows(mesh))
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        images = augment(images, key, train.crop_padding, train.flip)

        def mean_loss(parameters: Any) -> tuple[Array, tuple]:
            _, logits, statistics = backbone.apply(state.variables._replace(parameters=parameters), images, True)
            losses = _LOSSES[train.loss](logits, labels)
            return losses.mean(), (losses, logits, statistics)

        parameters = state.variables.parameters
        gradients, (losses, logits, statistics) = jax.grad(mean_loss, has_aux=True)(parameters)
        updates, optimiser = _optimiser(train, total_steps).update(gradients, state.optimiser, parameters)
        variables = Variables(optax.apply_updates(parameters, updates), statistics)  # type: ignore[arg-type]
        running = running.merge(TrainMetrics.single_from_model_output(loss=losses, logits=logits, labels=labels))
        return TrainState(state.step + 1, state.seed, variables, optimiser), running

    return jax.jit(step, donate_argnums=0, out_shardings=replicated(mesh), compiler_options=convolution_options(mesh))
