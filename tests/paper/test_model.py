"""The paper's loss, against its equations 3 and 4 written out again in float64 with SciPy."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from scipy import special, stats

import adats_jax
from adats_jax.paper import algorithm
from adats_jax.paper.model import Example, Sizes
from tests.classifiers import nll, outputs

RNG = np.random.default_rng(0)
ROWS = Example(np.float32(3 * RNG.normal(size=(6, 3))), np.float32(RNG.normal(size=(6, 5))), np.arange(6) % 3)
SIZES = Sizes(features=5, classes=3, latent=4, hidden=(24, 12, 12), head_hidden=(8, 8))
NOISE = np.float32(RNG.normal(size=(6, SIZES.latent)))
CLEAN = outputs(0)
SMALL = {"method": "adats-paper", "epochs": 3, "latent": 3, "hidden": (12,), "head_hidden": 5}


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


@pytest.mark.parametrize("elbo_weight", [1.0, 0.25])
def test_the_loss_and_its_gradient_are_those_of_the_paper(elbo_weight):
    state = algorithm.initial_state(SIZES, np.random.default_rng(1))
    weights, step_once = by_name(state[0]), jax.jit(algorithm.train_step, static_argnums=0)
    (_, moments), totals = step_once(SIZES, state, ROWS, np.ones(6, np.float32), NOISE, 1e-3, elbo_weight)
    np.testing.assert_allclose(totals, terms(weights), rtol=1e-5)
    for name, first_moment in by_name(moments.mu).items():
        gradient = first_moment / 0.1  # After one step, Adam's mean is a tenth of the gradient.
        for direction in (gradient, RNG.normal(size=gradient.shape)):
            step = 1e-6 * direction / np.linalg.norm(direction)
            elbo, cross_entropy = terms(weights | {name: weights[name] + step}) - terms(
                weights | {name: weights[name] - step}
            )
            expected = (cross_entropy - elbo_weight * elbo) / (2 * 6)
            assert (gradient * step).sum() == pytest.approx(expected, abs=1e-10 * np.linalg.norm(gradient)), name


@pytest.mark.slow
def test_rescaling_is_the_one_factor_with_the_lowest_nll():
    rescaled, published = (adats_jax.fit(*CLEAN, **SMALL, rescale=rescale) for rescale in (True, False))
    temperatures = rescaled.temperature(CLEAN.logits, CLEAN.features)
    factors = temperatures / published.temperature(CLEAN.logits, CLEAN.features)
    assert np.ptp(factors) < 1e-4 * factors[0]
    assert abs(np.log(factors[0])) > 0.05

    def nll_at(factor):
        logs = special.log_softmax(CLEAN.logits / (factor * np.float64(temperatures))[:, None], axis=1)
        return -logs[range(len(logs)), CLEAN.labels].mean()

    assert nll_at(1) < min(nll_at(0.99), nll_at(1.01))
    assert nll(rescaled, CLEAN) == pytest.approx(nll_at(1), rel=1e-4)


def test_any_sizes_are_saved_with_the_weights(tmp_path):
    calibrator, rows = adats_jax.fit(*CLEAN, **SMALL), (CLEAN.logits[:9], CLEAN.features[:9])
    calibrator.save(tmp_path / "small.adats")
    shapes = {name: array.shape for name, array in safetensors.numpy.load_file(tmp_path / "small.adats").items()}
    assert (shapes["weights/encoder.mean.kernel"], shapes["weights/head.layers.1.kernel"]) == ((12, 3), (5, 1))
    loaded = adats_jax.load(tmp_path / "small.adats")
    for key in (None, jax.random.key(0)):
        np.testing.assert_array_equal(loaded.predict_proba(*rows, key=key), calibrator.predict_proba(*rows, key=key))


def test_the_command_takes_the_same_options(adats, tmp_path):
    np.savez(tmp_path / "rows.npz", **CLEAN._asdict())
    flags = "--method=adats-paper --epochs=3 --latent=3 --hidden=12 --head-hidden=5 --no-rescale --elbo-weight=0"
    assert adats("fit", tmp_path / "rows.npz", "-o", tmp_path / "model.adats", *flags.split())[0] == 0
    expected = adats_jax.fit(*CLEAN, **SMALL, rescale=False, elbo_weight=0)
    assert nll(adats_jax.load(tmp_path / "model.adats"), CLEAN) == pytest.approx(nll(expected, CLEAN), rel=1e-6)


@pytest.mark.parametrize(
    ("option", "value"),
    [("latent", 0), ("hidden", ()), ("hidden", (8, 0)), ("head_hidden", "8"), ("elbo_weight", -1), ("rescale", "no")],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(adats_jax.InputError, match=f"{option} must"):
        adats_jax.fit(*CLEAN, method="adats-paper", **{option: value})
