"""The small network, and the training loop, that the cross-fitted VAE and head share.

These are plain pytrees and not NNX modules: importing and walking NNX would cost a large share of a
fit that takes a few seconds, and of a prediction that takes a fraction of a millisecond.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from adats_jax.calibrators.scaling import matmul, weights_record

_Parameters = TypeVar("_Parameters")


@weights_record
class Hidden:
    """One hidden layer. Its output starts at zero, so adding it to a model changes nothing at first."""

    inner: Float[Array, "inputs hidden"]
    bias: Float[Array, " hidden"]
    outer: Float[Array, "hidden outputs"]

    def __call__(self, values: Array, activation: Callable[[Array], Array] = jnp.tanh) -> Array:
        return matmul(activation(matmul(values, self.inner) + self.bias), self.outer)

    def squared_size(self, inner_weight: float = 1.0) -> Array:
        return inner_weight * jnp.square(self.inner).sum() + jnp.square(self.outer).sum()


def new_hidden(inputs: int, hidden: int, outputs: int, rng: np.random.Generator) -> Hidden:
    inner = rng.standard_normal((inputs, hidden), np.float32) / np.float32(np.sqrt(inputs))
    return Hidden(inner, 0.5 * rng.standard_normal(hidden, np.float32), zeros(hidden, outputs))  # type: ignore[arg-type]


def zeros(*shape: int) -> Any:
    return np.zeros(shape, np.float32)


def minimise(loss: Callable[[_Parameters, Any], Array], start: _Parameters, draws: Any, rate: float) -> _Parameters:
    """Adam with a cosine decay, one step for each entry of `draws`."""
    optimiser = optax.flatten(optax.adam(optax.cosine_decay_schedule(rate, len(jax.tree.leaves(draws)[0]))))

    def step(state: tuple, draw: Any) -> tuple[tuple, None]:
        parameters, moments = state
        updates, moments = optimiser.update(jax.grad(loss)(parameters, draw), moments)
        return (optax.apply_updates(parameters, updates), moments), None

    return jax.lax.scan(step, (start, optimiser.init(start)), draws)[0][0]  # type: ignore[arg-type]


def draw_batches(pool: np.ndarray, steps: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Batches that go through shuffled copies of `pool`, so that rows count equally."""
    passes = -(-steps * size // len(pool))
    order = np.concatenate([rng.permutation(pool) for _ in range(passes)])
    return order[: steps * size].reshape(steps, size).astype(np.int32)
