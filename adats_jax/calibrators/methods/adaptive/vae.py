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
from adats_jax.calibrators.methods.adaptive.layers import Hidden, draw_batches, minimise, new_hidden, zeros
from adats_jax.calibrators.methods.adaptive.projection import length
from adats_jax.calibrators.scaling import matmul, member, weights_record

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
    prior = Gaussian(vae.class_means[label], jnp.exp(vae.log_prior_scale))
    return likelihood.log_density(whitened) - posterior.kl(prior)


def _class_gaussians(components: np.ndarray, labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The whitening of the pooled within-class covariance, and the class means after it."""
    rows, width = components.shape
    groups = np.split(
        components[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels, minlength=classes))[:-1]
    )
    # Half a row at the origin shrinks the mean of a rare class, and gives one to a class with no rows.
    means = np.stack([group.sum(axis=0) / (len(group) + 0.5) for group in groups])
    residuals = components - means[labels]
    covariance = (residuals.T @ residuals).astype(np.float64) / rows
    shrinkage = max(_MIN_SHRINKAGE, width / (width + rows))
    covariance = (1 - shrinkage) * covariance + (shrinkage * np.trace(covariance) / width + 1e-8) * np.eye(width)
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)
    return whitening, means @ whitening


@jax.jit
def _fit_folds(start: _Vae, class_means: Array, whitened: Array, labels: Array, noise: Array) -> _Vae:
    """The batches are drawn beforehand, so one compiled program serves any number of rows."""

    def loss(vae: _Vae, batch: tuple[Array, Array, Array]) -> Array:
        return -jax.vmap(example_elbo, (None, 0, 0, 0))(vae, *batch).mean()

    def fit_fold(means: Array, *batches: Array) -> _Vae:
        return minimise(loss, start._replace(class_means=means), (*batches, noise), _RATE)

    return jax.vmap(fit_fold)(class_means, whitened, labels)


def fit_encoders(
    components: np.ndarray, labels: np.ndarray, classes: int, pools: list[np.ndarray], rng: np.random.Generator
) -> list[Encoder]:
    """One encoder for each pool of row indices."""
    width, prior_variance = components.shape[1], 1 - _NOISE_VARIANCE
    start = _Vae(
        new_hidden(width, _HIDDEN, width, rng),
        new_hidden(width, _HIDDEN, width, rng),
        zeros(width) + np.float32(0.5 * np.log(_NOISE_VARIANCE * prior_variance)),
        zeros(width) + np.float32(0.5 * np.log(prior_variance)),
        zeros(classes, width),
    )
    whitenings, means = zip(*(_class_gaussians(components[pool], labels[pool], classes) for pool in pools), strict=True)
    batches = np.stack([draw_batches(pool, _STEPS, _BATCH, rng) for pool in pools])
    whitened = components[batches.reshape(len(pools), -1)] @ np.stack(whitenings)
    noise = rng.standard_normal((_STEPS, _BATCH, width), np.float32)
    fitted = _fit_folds(start, np.stack(means), whitened.reshape(*batches.shape, width), labels[batches], noise)
    fitted, encoders = jax.device_get(fitted), []
    for index, whitening in enumerate(whitenings):
        vae = member(fitted, index)
        inverse_scale = np.exp(-vae.log_prior_scale)
        encoders.append(Encoder(whitening, vae.encoder, inverse_scale, (vae.class_means * inverse_scale).T))
    return encoders
