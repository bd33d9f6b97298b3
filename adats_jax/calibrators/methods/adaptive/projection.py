"""Features as a few principal components of their direction. No label is used, so all folds share it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from adats_jax.calibrators.scaling import Features, matmul, weights_record
from adats_jax.runtime.sharding import padded_length

_MAX_COMPONENTS = 256
_ROWS_PER_COMPONENT = 8  # With fewer, components fit the calibration rows and miss new ones.
_SAMPLE_ROWS = 8192
_POWER_ITERATIONS = 2


def length(vectors: Array) -> Array:
    return jnp.sqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + 1e-12)


@weights_record
class Projection:
    mean: Float[Array, " width"]
    inverse_scale: Float[Array, " width"]
    basis: Float[Array, "width components"]

    def __call__(self, features: Features) -> tuple[Float[Array, "rows components"], Float[Array, "rows 1"]]:
        """The components of each row's direction, and the log of the length that was divided out."""
        centred = jnp.clip((features - self.mean) * self.inverse_scale, -1e6, 1e6)
        size = length(centred)
        return matmul(centred, self.basis) / size, jnp.log(size)


def _principal_axes(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Singular values and right singular vectors of a tall matrix, largest first."""
    wide = vectors.astype(np.float64)
    variances, axes = np.linalg.eigh(wide.T @ wide)
    return np.sqrt(np.maximum(variances[::-1], 0)).astype(np.float32), axes[:, ::-1].astype(np.float32)


def _principal_directions(directions: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Subspace iteration. It runs on the host: the sample is bounded, and compiling would cost more than the work."""
    for _ in range(_POWER_ITERATIONS):
        basis = directions.T @ (directions @ basis)
        sizes, axes = _principal_axes(basis)
        basis = basis @ (axes * np.where(sizes > 1e-6 * sizes[0], 1 / np.maximum(sizes, 1e-30), 0))
    return basis @ _principal_axes(directions @ basis)[1]


def fit_projection(features: np.ndarray, rng: np.random.Generator) -> Projection:
    rows, width = features.shape
    sample = features if rows <= _SAMPLE_ROWS else features[np.sort(rng.choice(rows, _SAMPLE_ROWS, replace=False))]
    mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    centred = sample - mean
    spread = np.sqrt(np.einsum("rw,rw->w", centred, centred, dtype=np.float64) / len(sample))
    alive = spread > 1e-6 * np.abs(mean)
    # Ordinary columns keep their relative sizes, which carry information; only outsized ones are tamed.
    usual = 2 * np.median(spread[alive]) if alive.any() else 1
    inverse_scale = np.where(alive, 1 / np.maximum(spread, usual), 0).astype(np.float32)
    centred *= inverse_scale
    count = min(_MAX_COMPONENTS, width, padded_length(rows) // _ROWS_PER_COMPONENT)
    centred /= np.sqrt(np.einsum("rw,rw->r", centred, centred) + 1e-12)[:, None]
    if count == width:
        basis = _principal_axes(centred)[1]
    else:
        basis = _principal_directions(centred, rng.standard_normal((width, count), np.float32))
    return jax.device_put(Projection(mean, inverse_scale, basis))  # type: ignore[arg-type]
