"""The paper's Algorithm 1: Adam on the cross-entropy minus the ELBO. Several seeds train at once, under `vmap`."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from adats_jax.numerics.softmax import centre
from adats_jax.paper.model import AdaTS, Example, Sizes, example_terms
from adats_jax.runtime import sharding
from adats_jax.runtime.progress import with_progress


class Training(NamedTuple):
    """The optimiser's settings. In the paper, `elbo_weight` is 1."""

    epochs: int
    learning_rate: float
    batch_size: int
    elbo_weight: float


@functools.cache
def _graph(sizes: Sizes) -> Any:
    """The model's structure without its weights, which `nnx.merge` fills in."""
    return nnx.graphdef(nnx.eval_shape(lambda: AdaTS(sizes, np.random.default_rng(0))))


def initial_state(sizes: Sizes, rng: np.random.Generator) -> tuple[Any, Any]:
    """Parameters and Adam's moments, on the host."""
    parameters = nnx.state(AdaTS(sizes, rng))
    moments = jax.eval_shape(optax.scale_by_adam().init, parameters)
    return parameters, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), moments)


def train_step(
    sizes: Sizes, state: Any, batch: Example, weight: Array, noise: Array, learning_rate: Array, elbo_weight: Array
) -> tuple[Any, Array]:
    """One Adam step on the batch's mean loss, which is the negative of equation 4.

    `weight` is how much each row counts, and is 0 for padding. Returns the new parameters and moments, and the batch's
    total ELBO and cross-entropy.
    """
    parameters, moments = state
    graph = _graph(sizes)
    batch = batch._replace(logits=jnp.asarray(centre(batch.logits)))

    def loss(parameters: Any) -> tuple[Array, Array]:
        model = nnx.merge(graph, parameters)
        terms = jax.vmap(functools.partial(example_terms, model))(batch, noise)
        totals = (jnp.stack(terms) * weight).sum(axis=1)
        elbo, cross_entropy = totals
        return (cross_entropy - elbo_weight * elbo) / jnp.count_nonzero(weight), totals

    with jax.default_matmul_precision("highest"):  # Accelerators would multiply in bfloat16 or TF32.
        gradients, totals = jax.grad(loss, has_aux=True)(parameters)
    updates, moments = optax.adam(learning_rate).update(gradients, (moments, optax.EmptyState()))
    return (optax.apply_updates(parameters, updates), moments[0]), totals


@functools.partial(jax.jit, static_argnames=("sizes", "mesh"), donate_argnames="state")
def train_epoch(
    sizes: Sizes,
    state: Any,
    rows: Example,
    order: Array,
    noise: Array,
    weight: Array,
    learning_rate: Array,
    elbo_weight: Array,
    mesh: Mesh | None,
    row_weights: Array | None = None,
) -> tuple[Any, Array]:
    """One pass over the rows for each seed's model. Returns the new states, and the mean ELBO and cross-entropy.

    `order` holds the row indices of each seed's batches. `rows` holds every seed's rows, one set after another, because
    a TPU would copy a stacked array to take one set out of it.
    """

    def one_seed(state: Any, order: Array, noise: Array) -> tuple[Any, Array]:
        def step(state: Any, draw: tuple[Array, Array, Array]) -> tuple[Any, Array]:
            indices, step_noise, step_weight = draw
            batch = jax.tree.map(lambda column: column[indices], rows)
            if mesh is not None:
                batch = jax.lax.with_sharding_constraint(batch, sharding.by_rows(mesh))
            if row_weights is not None:
                step_weight *= row_weights[indices]
            return train_step(sizes, state, batch, step_weight, step_noise, learning_rate, elbo_weight)

        state, totals = jax.lax.scan(step, state, (order, noise, weight))
        return state, totals.sum(axis=0) / weight.sum()

    if len(order) > 1:
        return jax.vmap(one_seed)(state, order, noise)
    # With one seed, drop the seed axis and put it back: unbatched matrix products are faster than batches of one.
    unbatched = jax.tree.map(lambda leaf: leaf[0], (state, order, noise))
    return jax.tree.map(lambda leaf: leaf[None], one_seed(*unbatched))


def train(
    sizes: Sizes, training: Training, rows: Example, row_weights: np.ndarray | None, seeds: list[int]
) -> tuple[Any, Float[np.ndarray, "seeds 2 epochs"]]:
    """One model for each seed. `rows` holds the rows of each, one set after another, and all sets are as long.

    Returns their parameters, stacked, and the mean ELBO and cross-entropy of each epoch.
    """
    count = len(rows.label) // len(seeds)
    steps = math.ceil(count / training.batch_size)
    mesh = sharding.local_mesh(count)
    if mesh is not None and training.batch_size % mesh.size:
        mesh = None

    generators = [np.random.default_rng(seed) for seed in seeds]
    states = [initial_state(sizes, rng) for rng in generators]
    state = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    state, rows = jax.device_put((state, rows), None if mesh is None else sharding.replicated(mesh))
    # The last batch is filled with rows of weight 0, so every row counts once an epoch.
    is_real_row = np.arange(steps * training.batch_size) < count
    weight = is_real_row.reshape(steps, -1).astype(np.float32)
    first_rows = count * np.arange(len(seeds), dtype=np.int32)[:, None, None]
    learning_rate = np.float32(training.learning_rate)
    elbo_weight = np.float32(training.elbo_weight)

    history = []
    for _ in with_progress(range(training.epochs), "Fitting adats-paper"):
        shuffled = [np.resize(rng.permutation(count), weight.shape) for rng in generators]
        order = first_rows + np.stack(shuffled).astype(np.int32)
        noise = np.stack([rng.standard_normal((*weight.shape, sizes.latent), np.float32) for rng in generators])
        state, means = train_epoch(
            sizes, state, rows, order, noise, weight, learning_rate, elbo_weight, mesh, row_weights
        )
        history.append(means)
        if len(history) > 1:  # Staying one epoch ahead keeps the queue short; a long one can deadlock CPU devices.
            history[-2].block_until_ready()
    parameters, _ = state
    return parameters, np.stack(jax.device_get(history), axis=-1)
