"""`adats-paper`: the paper's Algorithm 1."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array

from adats_jax.calibrators.best_temperature import best_temperature
from adats_jax.calibrators.methods.paper.model import AdaTS, Example, Sizes, example_terms
from adats_jax.calibrators.methods.paper.scaler import PaperScaler, dotted
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.errors import InputError
from adats_jax.numerics.softmax import centre, scale
from adats_jax.runtime import sharding
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.progress import with_progress

_USUAL_FEATURE_SIZE = 30.0  # Above a network's activations, so that the paper's own features are never rescaled.
_LARGEST_FEATURE = 1e15  # Past this, the weights that undo their size are too small for float32.


class Training(NamedTuple):
    epochs: int
    learning_rate: float
    batch_size: int
    elbo_weight: float


@functools.cache
def _graph(sizes: Sizes) -> Any:
    return nnx.graphdef(nnx.eval_shape(lambda: AdaTS(sizes, np.random.default_rng(0))))


def initial_state(sizes: Sizes, rng: np.random.Generator) -> tuple[Any, Any]:
    """Parameters and Adam's moments, on the host."""
    parameters = nnx.state(AdaTS(sizes, rng))
    moments = jax.eval_shape(optax.scale_by_adam().init, parameters)
    return parameters, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), moments)


def train_step(
    sizes: Sizes, state: Any, batch: Example, weight: Array, noise: Array, learning_rate: Array, elbo_weight: Array
) -> tuple[Any, Array]:
    """One Adam step on the weighted mean loss. Also returns the summed ELBO and cross-entropy."""
    parameters, moments = state
    graph = _graph(sizes)
    batch = batch._replace(logits=jnp.asarray(centre(batch.logits)))

    def loss(parameters: Any) -> tuple[Array, Array]:
        terms = jax.vmap(functools.partial(example_terms, nnx.merge(graph, parameters)))(batch, noise)
        elbo, cross_entropy = totals = (jnp.stack(terms) * weight).sum(axis=1)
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
    """`rows` holds every member's rows, one after another: a TPU would copy a stacked set to take one out."""

    def one_member(state: Any, order: Array, noise: Array) -> tuple[Any, Array]:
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
        return jax.vmap(one_member)(state, order, noise)
    # Unbatched matrix products are faster than batches of one.
    return jax.tree.map(lambda leaf: leaf[None], one_member(*jax.tree.map(lambda leaf: leaf[0], (state, order, noise))))


def _feature_shrinkage(features: np.ndarray) -> np.ndarray:
    """Ones, except for columns far larger than a network's activations, on which Adam would diverge."""
    size = np.sqrt(np.einsum("rw,rw->w", features, features, dtype=np.float64) / len(features))
    return np.where(size > _USUAL_FEATURE_SIZE, 1 / np.maximum(size, 1), 1).astype(np.float32)


def _fit_together(tasks: list[Task], sizes: Sizes, training: Training) -> list[Fitted]:
    epochs, learning_rate, batch_size, elbo_weight = training
    sets: list[Any] = [task.rows.clean for task in tasks]
    count, steps = len(sets[0]), math.ceil(len(sets[0]) / batch_size)
    if max(np.abs(outputs.features).max() for outputs in sets) > _LARGEST_FEATURE:
        raise InputError(f"adats-paper takes features up to {_LARGEST_FEATURE:g}; scale them down, or use adats")
    shrinkage = [_feature_shrinkage(outputs.features) for outputs in sets]
    mesh = sharding.local_mesh(count)
    mesh = mesh if mesh is not None and batch_size % mesh.size == 0 else None
    rows = Example(
        np.concatenate([outputs.logits for outputs in sets]),  # type: ignore[arg-type]
        np.concatenate([outputs.features * shrink for outputs, shrink in zip(sets, shrinkage, strict=True)]),  # type: ignore[arg-type]
        np.concatenate([outputs.labels for outputs in sets]),  # type: ignore[arg-type]
    )
    generators = [np.random.default_rng(task.seed) for task in tasks]
    states = [initial_state(sizes, rng) for rng in generators]
    state = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    state, rows = jax.device_put((state, rows), None if mesh is None else sharding.replicated(mesh))
    # The last batch is filled with rows of weight 0, so every row counts once an epoch.
    weight = (np.arange(steps * batch_size) < count).reshape(steps, batch_size).astype(np.float32)
    row_weights = None
    if any(outputs.weights is not None for outputs in sets):
        row_weights = np.concatenate([outputs.row_weights / outputs.row_weights.mean() for outputs in sets])
    rates = np.float32(learning_rate), np.float32(elbo_weight)
    history = []
    for _ in with_progress(range(epochs), "Fitting adats-paper"):
        order = np.stack([np.resize(rng.permutation(count), weight.shape) for rng in generators]).astype(np.int32)
        order += count * np.arange(len(sets), dtype=np.int32)[:, None, None]
        noise = np.stack([rng.standard_normal((*weight.shape, sizes.latent), np.float32) for rng in generators])
        state, means = train_epoch(sizes, state, rows, order, noise, weight, *rates, mesh, row_weights)
        history.append(means)
        if len(history) > 1:  # Staying one epoch ahead keeps the queue short; a long one can deadlock CPU devices.
            history[-2].block_until_ready()
    curves, predictors = np.stack(jax.device_get(history), axis=-1), jax.device_get(state[0]["predictor"])
    if not np.isfinite(curves).all():
        raise InputError(f"adats-paper diverged at learning_rate={learning_rate}; lower it, or use the method adats")
    fitted = []
    for index, task in enumerate(tasks):
        weights = {dotted(path): value[...][index] for path, value in nnx.to_flat_state(predictors)}
        weights["encoder.body.layers.0.kernel"] = weights["encoder.body.layers.0.kernel"] * shrinkage[index][:, None]
        elbo, cross_entropy = map(tuple, curves[index].tolist())
        fitted.append(task.fitted(PaperScaler(weights), elbo=elbo, cross_entropy=cross_entropy))
    return fitted


def _rescaled(fitted: Fitted, task: Task) -> Fitted:
    """With the one factor on all temperatures that minimises the NLL of the calibration rows.

    Adam's last steps shake the mean temperature, and little else. This takes that noise out.
    """
    scaler, rows = cast(PaperScaler, fitted.scaler), task.rows.clean
    assert rows.features is not None
    temperatures = map_rows(Partial(PaperScaler.temperatures, scaler), rows.features)
    scaled = np.asarray(scale(centre(rows.logits), temperatures))
    factor = best_temperature(dataclasses.replace(rows, logits=scaled))
    return fitted._replace(scaler=dataclasses.replace(scaler, temperature_factor=factor))


def fit_paper(
    tasks: list[Task],
    latent: int,
    hidden: tuple[int, ...],
    head_hidden: tuple[int, ...],
    rescale: bool,
    **training: Any,
) -> list[Fitted]:
    shapes = {(task.rows.clean.logits.shape, task.rows.clean.feature_width) for task in tasks}
    fitted = []
    for group in [tasks] if len(shapes) == 1 else [[task] for task in tasks]:
        rows: Any = group[0].rows.clean
        sizes = Sizes(rows.feature_width, rows.num_classes, latent, hidden, head_hidden)
        fitted += _fit_together(group, sizes, Training(**training))
    return list(map(_rescaled, fitted, tasks)) if rescale else fitted
