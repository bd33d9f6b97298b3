"""The paper's networks and loss (its equations 3 and 4), written for one example.

In the paper's notation, Phi(x) is `features`, s is `logits`, y is `label` and z is `latent`.
"""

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

FLOOR = 1e-3  # The smallest standard deviation and the smallest temperature, as in the authors' release.


class Sizes(NamedTuple):
    """The widths of the model's inputs and layers."""

    features: int
    classes: int
    latent: int
    hidden: tuple[int, ...]  # The hidden layers of the encoder, and also of the decoder.
    head_hidden: tuple[int, ...]  # The hidden layers of the temperature network.


class Example(NamedTuple):
    """What the frozen classifier gave for one input, with its true class; or a batch of those."""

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
    """The approximate posterior of equation 3: q(z | Phi(x))."""

    def __init__(self, sizes: Sizes, rng: np.random.Generator) -> None:
        self.body = MLP((sizes.features, *sizes.hidden), rng)
        self.mean = _linear(sizes.hidden[-1], sizes.latent, rng)
        self.scale = _linear(sizes.hidden[-1], sizes.latent, rng)

    def __call__(self, features: Float[Array, " width"]) -> Gaussian:
        hidden = jax.nn.softplus(self.body(features))
        return Gaussian(self.mean(hidden), _positive(self.scale(hidden)))


class ClassPriors(nnx.Module):
    """The conditional prior of equation 3: a Gaussian p(z | y) for each class y.

    The means and scales are initialised as a linear layer on the one-hot class would be, as in the authors' release.
    """

    def __init__(self, classes: int, latent: int, rng: np.random.Generator) -> None:
        self.mean = nnx.Param(_initial_weights(classes, (classes, latent), rng))
        self.scale = nnx.Param(_initial_weights(classes, (classes, latent), rng))  # Before `_positive`.

    def __call__(self) -> Gaussian:
        return Gaussian(self.mean[...], _positive(self.scale[...]))


class TemperatureModel(nnx.Module):
    """The parts that prediction needs: the encoder, the class priors and the temperature network (`head`)."""

    def __init__(self, sizes: Sizes, rng: np.random.Generator) -> None:
        self.encoder = Encoder(sizes, rng)
        self.priors = ClassPriors(sizes.classes, sizes.latent, rng)
        self.head = MLP((sizes.classes, *sizes.head_hidden, 1), rng)

    def temperature(self, latent: Float[Array, " latent"]) -> Float[Array, ""]:
        """The temperature of equation 4: T = g(q~), where q~ holds log p(z | y) for every class y."""
        class_log_densities = self.priors().log_density(latent)
        return _positive(self.head(class_log_densities)).sum()  # The sum only drops an axis of length 1.


class AdaTS(nnx.Module):
    """The whole model: the parts that predict a temperature, and the VAE's decoder, which only training needs."""

    def __init__(self, sizes: Sizes, rng: np.random.Generator) -> None:
        self.predictor = TemperatureModel(sizes, rng)
        self.decoder = MLP((sizes.latent, *sizes.hidden, sizes.features), rng)

    def log_likelihood(self, features: Float[Array, " width"], latent: Float[Array, " latent"]) -> Float[Array, ""]:
        """The decoder's term of equation 3: log p(Phi(x) | z), for a Laplace distribution of scale 1."""
        return -(jnp.abs(features - self.decoder(latent)) + math.log(2)).sum()


def example_terms(model: AdaTS, example: Example, noise: Float[Array, " latent"]) -> tuple[Array, Array]:
    """The two terms of equation 4: the ELBO, and the cross-entropy of the scaled logits.

    The paper maximises the ELBO minus the cross-entropy. `noise` is one draw from a standard normal.
    """
    posterior = model.predictor.encoder(example.features)
    latent = posterior.sample(noise)

    # p(z | y) for the true class. A one-hot product picks it, because the gradient of an index is a loop on a TPU.
    priors = model.predictor.priors()
    is_label = jax.nn.one_hot(example.label, len(priors.mean))
    prior = Gaussian(is_label @ priors.mean, is_label @ priors.scale)

    # Equation 3: ELBO = E_q[log p(Phi(x) | z)] - KL(q(z | Phi(x)) || p(z | y)). One sample estimates the expectation.
    elbo = model.log_likelihood(example.features, latent) - posterior.kl(prior)

    # Equation 4, its second term negated: -log Cat(y | softmax(s / T)).
    temperature = model.predictor.temperature(latent)
    scaled = scale(example.logits, temperature)
    cross_entropy = jax.nn.logsumexp(scaled) - jnp.where(is_label > 0, scaled, 0).sum()
    return elbo, cross_entropy
