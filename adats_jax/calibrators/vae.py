"""The class-conditional VAE of `adats`: one per fold, started in closed form and trained on the ELBO.

The components are whitened by the fold's shrunk within-class covariance. There, class Gaussians with unit
variance are the best linear model, so the VAE starts as that model and hidden layers learn what it misses.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from adats_jax.calibrators.gaussian import Gaussian
from adats_jax.calibrators.layers import Hidden, draw_batches, minimise, new_hidden, zeros
from adats_jax.calibrators.projection import length
from adats_jax.calibrators.scaling import matmul, weights_record
from adats_jax.sharding import place_rows

_HIDDEN = 32
_STEPS = 40
_BATCH = 128
_RATE = 4e-3
_NOISE_VARIANCE = 0.25  # Of the decoder's Gaussian; the priors hold the rest of the unit variance.
_MIN_SHRINKAGE = 0.1


class Evidence(NamedTuple):
    """What the VAE makes of each row, class by class."""

    likelihood: Float[Array, "rows classes"]  # log p(z | k), up to a constant for the row
    alignment: Float[Array, "rows classes"]  # the cosine between z and the class's mean
    squared_length: Float[Array, "rows 1"]


@weights_record
class Encoder:
    """The posterior mean and the class priors, in units of the priors' shared scale."""

    whitening: Float[Array, "components components"]
    residual: Hidden
    inverse_scale: Float[Array, " components"]
    class_means: Float[Array, "components classes"]

    def latents(self, components: Array) -> Array:
        whitened = matmul(components, self.whitening)
        return (whitened + self.residual(whitened)) * self.inverse_scale

    def evidence(self, components: Array) -> Evidence:
        # Expanding the square avoids an array of rows by classes by latents.
        latents = self.latents(components)
        overlap = matmul(latents, self.class_means)
        mean_size = jnp.square(self.class_means).sum(axis=0)
        size = length(latents)
        return Evidence(overlap - 0.5 * mean_size, overlap / (size * jnp.sqrt(mean_size + 1e-6)), size**2)


def mean_evidence(encoders: Encoder, components: Array) -> Evidence:
    each = jax.vmap(lambda encoder: encoder.evidence(components))(encoders)
    return Evidence(*(part.mean(axis=0) for part in each))


class _Vae(NamedTuple):
    encoder: Hidden
    decoder: Hidden
    log_posterior_scale: Float[Array, " components"]
    log_prior_scale: Float[Array, " components"]
    class_means: Float[Array, "classes components"]


def example_elbo(vae: _Vae, whitened: Array, label: Array, noise: Array) -> Array:
    posterior = Gaussian(whitened + vae.encoder(whitened), jnp.exp(vae.log_posterior_scale))
    latent = posterior.sample(noise)
    likelihood = Gaussian(latent + vae.decoder(latent), jnp.float32(_NOISE_VARIANCE**0.5))
    return likelihood.log_density(whitened) - posterior.kl(
        Gaussian(vae.class_means[label], jnp.exp(vae.log_prior_scale))
    )


def _class_gaussians(components: Array, labels: Array, weight: Array, classes: int) -> tuple[Array, Array]:
    """The whitening of the pooled within-class covariance, and the class means before it."""
    width = components.shape[1]
    counts = jax.ops.segment_sum(weight, labels, classes)
    means = jax.ops.segment_sum(components * weight[:, None], labels, classes) / (counts[:, None] + 0.5)
    residuals = (components - means[labels]) * weight[:, None]
    covariance = matmul(residuals.T, residuals) / weight.sum()
    shrinkage = jnp.maximum(_MIN_SHRINKAGE, width / (width + weight.sum()))
    identity = jnp.eye(width)
    covariance = (1 - shrinkage) * covariance + (shrinkage * jnp.trace(covariance) / width + 1e-8) * identity
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(covariance), identity, lower=True).T, means


@jax.jit
def _fit_folds(start: _Vae, components: Array, labels: Array, weights: Array, batches: Array, noise: Array) -> Encoder:
    def fit_fold(weight: Array, fold_batches: Array) -> Encoder:
        whitening, means = _class_gaussians(components, labels, weight, len(start.class_means))

        def loss(vae: _Vae, draw: tuple[Array, Array]) -> Array:
            rows, step_noise = draw
            whitened = matmul(components[rows], whitening)
            return -jax.vmap(example_elbo, (None, 0, 0, 0))(vae, whitened, labels[rows], step_noise).mean()

        vae = minimise(loss, start._replace(class_means=matmul(means, whitening)), (fold_batches, noise), _RATE)
        inverse_scale = jnp.exp(-vae.log_prior_scale)
        return Encoder(whitening, vae.encoder, inverse_scale, (vae.class_means * inverse_scale).T)

    return jax.vmap(fit_fold, (1, 0))(weights, batches)


def fit_encoders(
    components: np.ndarray, labels: np.ndarray, classes: int, training: np.ndarray, rng: np.random.Generator
) -> Encoder:
    """One encoder for each column of `training`, which marks the rows that the fold may learn from."""
    width = components.shape[1]
    prior_variance = 1 - _NOISE_VARIANCE
    start = _Vae(
        new_hidden(width, _HIDDEN, width, rng),
        new_hidden(width, _HIDDEN, width, rng),
        zeros(width) + np.float32(0.5 * np.log(_NOISE_VARIANCE * prior_variance)),
        zeros(width) + np.float32(0.5 * np.log(prior_variance)),
        zeros(classes, width),
    )
    batches = np.stack([draw_batches(np.flatnonzero(column), _STEPS, _BATCH, rng) for column in training.T])
    noise = rng.standard_normal((_STEPS, _BATCH, width), np.float32)
    placed, _ = place_rows((components, labels, training.astype(np.float32)))
    return jax.device_get(_fit_folds(start, *placed, batches, noise))
