"""The paper's loss, against its equations 3 and 4 written out again in float64 with SciPy."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats

from adats_jax.calibrators.methods.paper import fitting
from adats_jax.calibrators.methods.paper.model import LATENT, Example

RNG = np.random.default_rng(0)
ROWS = Example(np.float32(3 * RNG.normal(size=(6, 3))), np.float32(RNG.normal(size=(6, 5))), np.arange(6) % 3)
NOISE = np.float32(RNG.normal(size=(6, LATENT)))


def by_name(state):
    return {".".join(map(str, path)): np.float64(leaf[...]) for path, leaf in nnx.to_flat_state(state)}


def terms(weights):
    def linear(name, values):
        return values @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    def network(name, depth, values):
        for layer in range(depth - 1):
            values = linear(f"{name}.layers.{layer}", values)
            values = np.where(values > 0, values, np.expm1(values))
        return linear(f"{name}.layers.{depth - 1}", values)

    def positive(values):
        return np.logaddexp(values, 0) + 1e-3

    hidden = np.logaddexp(network("predictor.encoder.body", 3, np.float64(ROWS.features)), 0)
    mean, spread = linear("predictor.encoder.mean", hidden), positive(linear("predictor.encoder.scale", hidden))
    means, spreads = weights["predictor.priors.mean"], positive(weights["predictor.priors.scale"])
    latent, own = mean + spread * NOISE, stats.norm(means[ROWS.label], spreads[ROWS.label])
    kl = -own.logpdf(mean) + spread**2 / (2 * own.var()) - stats.norm(mean, spread).entropy()
    elbo = stats.laplace(network("decoder", 4, latent)).logpdf(ROWS.features).sum(axis=1) - kl.sum(axis=1)
    temperature = positive(network("predictor.head", 3, stats.norm(means, spreads).logpdf(latent[:, None]).sum(axis=2)))
    return np.array([elbo.sum(), -special.log_softmax(ROWS.logits / temperature, axis=1)[range(6), ROWS.label].sum()])


def test_the_loss_and_its_gradient_are_those_of_the_paper():
    state = fitting.initial_state(5, 3, np.random.default_rng(1))
    weights = by_name(state[0])
    (_, moments), totals = jax.jit(fitting.train_step)(state, ROWS, np.ones(6, np.float32), NOISE, np.float32(1e-3))
    np.testing.assert_allclose(totals, terms(weights), rtol=1e-5)
    for name, first_moment in by_name(moments.mu).items():
        gradient = first_moment / 0.1  # After one step, Adam's mean is a tenth of the gradient.
        for direction in (gradient, RNG.normal(size=gradient.shape)):
            step = 1e-6 * direction / np.linalg.norm(direction)
            elbo, cross_entropy = terms(weights | {name: weights[name] + step}) - terms(
                weights | {name: weights[name] - step}
            )
            expected = (cross_entropy - elbo) / (2 * 6)
            assert (gradient * step).sum() == pytest.approx(expected, abs=1e-10 * np.linalg.norm(gradient)), name
