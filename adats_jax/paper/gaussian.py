"""The diagonal Gaussians of the VAE: its posterior and class priors."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Gaussian(NamedTuple):
    """A Gaussian with a diagonal covariance. `scale` is the standard deviation on each axis."""

    mean: Float[Array, "*batch latent"]
    scale: Float[Array, "*batch latent"]

    def sample(self, noise: Float[Array, "*batch latent"]) -> Float[Array, "*batch latent"]:
        """The reparameterisation trick: turn standard normal `noise` into a draw that gradients pass through."""
        return self.mean + self.scale * noise

    def log_density(self, point: Float[Array, "*batch latent"]) -> Float[Array, "*batch"]:
        standard = (point - self.mean) / self.scale
        return -(0.5 * standard**2 + jnp.log(self.scale) + 0.5 * math.log(2 * math.pi)).sum(axis=-1)

    def kl(self, other: "Gaussian") -> Float[Array, "*batch"]:
        """KL(self || other), in closed form."""
        ratio = self.scale / other.scale
        shift = (self.mean - other.mean) / other.scale
        return (0.5 * (ratio**2 + shift**2 - 1) - jnp.log(ratio)).sum(axis=-1)
