"""The paper's networks and loss (its equations 3 and 4), written for one example."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from adats_jax.numerics.softmax import scale
from adats_jax.paper.gaussian import Gaussian

FLOOR = 1e-3  # Of each scale, and of the temperature, as in the authors' release.


class Sizes(NamedTuple):
    features: int
    classes: int
    latent: int
    hidden: tuple[int, ...]  # Of the encoder, and of the decoder.
    head_hidden: tuple[int, ...]


class Example(NamedTuple):
    logits: Float[Array, "*batch classes"]
    features: Float[Array, "*batch width"]
    label: Int[Array, "*batch"]


def _positive(value: Array) -> Array:
    return jax.nn.softplus(value) + FLOOR


def _initial_weights(inputs: int, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """PyTorch's default, with which the paper's settings were chosen. NumPy draws it without compiling."""
    return (2 * rng.random(shape, np.float32) - 1) * np.float32(inputs**-0.5)


def _linear(inputs: int, outputs: int, rng: np.random.Generator) -> nnx.Linear:
    def initialise(key: Array, shape: Sequence[int], dtype: Any = None) -> Any:
        return _initial_weights(inputs, shape, rng)

    return nnx.Linear(inputs, outputs, kernel_init=initialise, bias_init=initialise, rngs=nnx.Rngs(0))  # type: ignore[arg-type]


class MLP(nnx.Module):
    """Linear layers with ELU between them."""

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator) -> None:
        self.layers = nnx.List([_linear(inputs, outputs, rng) for inputs, outputs in itertools.pairwise(sizes)])

    def __call__(self, values: Array) -> Array:
        *hidden, last = self.layers
        for layer in hidden:
            values = jax.nn.elu(layer(values))
        return last(values)


class Encoder(nnx.Module):
    """q(z | features)."""

    def __init__(self, sizes: Sizes, rng: np.random.Generator) -> None:
        self.body = MLP((sizes.features, *sizes.hidden), rng)
        self.mean = _linear(sizes.hidden[-1], sizes.latent, rng)
        self.scale = _linear(sizes.hidden[-1], sizes.latent, rng)

    def __call__(self, features: Float[Array, " width"]) -> Gaussian:
        hidden = jax.nn.softplus(self.body(features))
        return Gaussian(self.mean(hidden), _positive(self.scale(hidden)))


class ClassPriors(nnx.Module):
    """p(z | k) for every class k. They start as linear maps of the one-hot class would, as the authors' do."""

    def __init__(self, classes: int, latent: int, rng: np.random.Generator) -> None:
        self.mean = nnx.Param(_initial_weights(classes, (classes, latent), rng))
        self.scale = nnx.Param(_initial_weights(classes, (classes, latent), rng))

    def __call__(self) -> Gaussian:
        return Gaussian(self.mean[...], _positive(self.scale[...]))


class TemperatureModel(nnx.Module):
    """The parts that prediction needs."""

    def __init__(self, sizes: Sizes, rng: np.random.Generator) -> None:
        self.encoder = Encoder(sizes, rng)
        self.priors = ClassPriors(sizes.classes, sizes.latent, rng)
        self.head = MLP((sizes.classes, *sizes.head_hidden, 1), rng)

    def temperature(self, latent: Float[Array, " latent"]) -> Float[Array, ""]:
        return _positive(self.head(self.priors().log_density(latent))).sum()


class AdaTS(nnx.Module):
    def __init__(self, sizes: Sizes, rng: np.random.Generator) -> None:
        self.predictor = TemperatureModel(sizes, rng)
        self.decoder = MLP((sizes.latent, *sizes.hidden, sizes.features), rng)

    def log_likelihood(self, features: Float[Array, " width"], latent: Float[Array, " latent"]) -> Float[Array, ""]:
        """log p(features | z): Laplace with scale 1."""
        return -(jnp.abs(features - self.decoder(latent)) + math.log(2)).sum()


def example_terms(model: AdaTS, example: Example, noise: Float[Array, " latent"]) -> tuple[Array, Array]:
    """The ELBO, and the cross-entropy of the scaled logits. Training minimises the second less the first."""
    posterior = model.predictor.encoder(example.features)
    latent = posterior.sample(noise)
    priors = model.predictor.priors()
    is_label = jax.nn.one_hot(example.label, len(priors.mean))  # The gradient of an index is a loop on a TPU.
    prior = Gaussian(is_label @ priors.mean, is_label @ priors.scale)
    elbo = model.log_likelihood(example.features, latent) - posterior.kl(prior)

    scaled = scale(example.logits, model.predictor.temperature(latent))
    cross_entropy = jax.nn.logsumexp(scaled) - jnp.where(is_label > 0, scaled, 0).sum()
    return elbo, cross_entropy
