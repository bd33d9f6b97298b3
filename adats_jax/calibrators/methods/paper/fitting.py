"""`adats-paper`: the paper's Algorithm 1."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from adats_jax.calibrators.methods.paper.model import LATENT, AdaTS, Example, Predictor, example_terms
from adats_jax.calibrators.scaling import Features, Logits, Scaler, Scaling, weights_record
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.errors import InputError
from adats_jax.numerics.softmax import centre
from adats_jax.runtime import sharding
from adats_jax.runtime.progress import with_progress

_USUAL_FEATURE_SIZE = 30.0  # Above a network's activations, so that the paper's own features are never rescaled.
_LARGEST_FEATURE = 1e15  # Past this, the weights that undo their size are too small for float32.


@weights_record
class PaperScaler(Scaler, kind="paper"):
    """The encoder, priors and head, by their dotted paths. The decoder serves only in training."""

    weights: dict[str, Array]

    @property
    def uses_features(self) -> bool:
        return True

    def _sizes(self, network: str) -> list[int]:
        """Read from the weights, so that a saved file does not depend on today's defaults."""
        kernels = [self.weights[name] for name in sorted(self.weights) if name.startswith(network) and "kernel" in name]
        return [kernels[0].shape[0], *(kernel.shape[1] for kernel in kernels)]

    def _predictor(self) -> Predictor:
        sizes = self._sizes("encoder.body."), self._sizes("head.")
        graph, state = nnx.split(nnx.eval_shape(lambda: Predictor(*sizes, np.random.default_rng(0))))
        filled = {path: self.weights[_dotted(path)] for path, _ in nnx.to_flat_state(state)}
        return nnx.merge(graph, nnx.from_flat_state(filled))

    def latents(self, features: Features) -> Array:
        return self._predictor().encoder(jnp.asarray(features)).mean

    def __call__(self, logits: Logits, features: Features, key: Array | None = None) -> Scaling:
        predictor = self._predictor()
        with jax.default_matmul_precision("highest"):
            posterior = predictor.encoder(jnp.asarray(features))
            latent = posterior.mean
            if key is not None:
                latent = posterior.sample(jax.vmap(lambda row_key: jax.random.normal(row_key, (LATENT,)))(key))
            return Scaling(jax.vmap(predictor.temperature)(latent))


def _dotted(path: tuple) -> str:
    return ".".join(map(str, path))


@functools.cache
def _graph(width: int, classes: int) -> Any:
    return nnx.graphdef(nnx.eval_shape(lambda: AdaTS(width, classes, np.random.default_rng(0))))


def initial_state(width: int, classes: int, rng: np.random.Generator) -> tuple[Any, Any]:
    """Parameters and Adam's moments, on the host."""
    parameters = nnx.state(AdaTS(width, classes, rng))
    moments = jax.eval_shape(optax.scale_by_adam().init, parameters)
    return parameters, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), moments)


def train_step(state: Any, batch: Example, weight: Array, noise: Array, learning_rate: Array) -> tuple[Any, Array]:
    """One Adam step on the weighted mean loss. Also returns the summed ELBO and cross-entropy."""
    parameters, moments = state
    graph = _graph(batch.features.shape[1], batch.logits.shape[1])
    batch = batch._replace(logits=jnp.asarray(centre(batch.logits)))

    def loss(parameters: Any) -> tuple[Array, Array]:
        terms = jax.vmap(functools.partial(example_terms, nnx.merge(graph, parameters)))(batch, noise)
        elbo, cross_entropy = totals = (jnp.stack(terms) * weight).sum(axis=1)
        return (cross_entropy - elbo) / jnp.count_nonzero(weight), totals

    with jax.default_matmul_precision("highest"):  # Accelerators would multiply in bfloat16 or TF32.
        gradients, totals = jax.grad(loss, has_aux=True)(parameters)
    updates, moments = optax.adam(learning_rate).update(gradients, (moments, optax.EmptyState()))
    return (optax.apply_updates(parameters, updates), moments[0]), totals


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="state")
def train_epoch(
    state: Any,
    rows: Example,
    order: Array,
    noise: Array,
    weight: Array,
    learning_rate: Array,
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
            return train_step(
                state,
                batch,
                step_weight * (1 if row_weights is None else row_weights[indices]),
                step_noise,
                learning_rate,
            )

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


def _fit_together(tasks: list[Task], epochs: int, learning_rate: float, batch_size: int) -> list[Fitted]:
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
    states = [initial_state(sets[0].feature_width, sets[0].num_classes, rng) for rng in generators]
    state = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    state, rows = jax.device_put((state, rows), None if mesh is None else sharding.replicated(mesh))
    # The last batch is filled with rows of weight 0, so every row counts once an epoch.
    weight = (np.arange(steps * batch_size) < count).reshape(steps, batch_size).astype(np.float32)
    row_weights = None
    if any(outputs.weights is not None for outputs in sets):
        row_weights = np.concatenate([outputs.row_weights / outputs.row_weights.mean() for outputs in sets])
    history = []
    for _ in with_progress(range(epochs), "Fitting adats-paper"):
        order = np.stack([np.resize(rng.permutation(count), weight.shape) for rng in generators]).astype(np.int32)
        order += count * np.arange(len(sets), dtype=np.int32)[:, None, None]
        noise = np.stack([rng.standard_normal((*weight.shape, LATENT), np.float32) for rng in generators])
        state, means = train_epoch(state, rows, order, noise, weight, np.float32(learning_rate), mesh, row_weights)
        history.append(means)
        if len(history) > 1:  # Staying one epoch ahead keeps the queue short; a long one can deadlock CPU devices.
            history[-2].block_until_ready()
    curves, predictors = np.stack(jax.device_get(history), axis=-1), jax.device_get(state[0]["predictor"])
    if not np.isfinite(curves).all():
        raise InputError(f"adats-paper diverged at learning_rate={learning_rate}; lower it, or use the method adats")
    fitted = []
    for index, task in enumerate(tasks):
        weights = {_dotted(path): value[...][index] for path, value in nnx.to_flat_state(predictors)}
        weights["encoder.body.layers.0.kernel"] = weights["encoder.body.layers.0.kernel"] * shrinkage[index][:, None]
        elbo, cross_entropy = map(tuple, curves[index].tolist())
        fitted.append(task.fitted(PaperScaler(weights), elbo=elbo, cross_entropy=cross_entropy))
    return fitted


def fit_paper(tasks: list[Task], epochs: int, learning_rate: float, batch_size: int) -> list[Fitted]:
    shapes = {(task.rows.clean.logits.shape, task.rows.clean.feature_width) for task in tasks}
    groups = [tasks] if len(shapes) == 1 else [[task] for task in tasks]
    return [fitted for group in groups for fitted in _fit_together(group, epochs, learning_rate, batch_size)]
