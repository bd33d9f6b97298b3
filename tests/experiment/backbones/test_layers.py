import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from adats_jax.experiment.backbones.convolution import by_matrix_products, by_xla, convolve
from adats_jax.experiment.backbones.layers import BatchNorm, max_pool

RNG = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RNG.normal(size=shape))


def with_gradients(function, *arrays):
    def run(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, pull_back(jnp.cos(jnp.arange(result.size)).reshape(result.shape))

    return jax.jit(run)(*arrays)


@pytest.mark.parametrize(
    ("height", "width", "size", "stride"), [(1, 1, 3, 1), (2, 2, 3, 1), (4, 7, 3, 2), (5, 6, 1, 2), (2, 3, 7, 2)]
)
def test_matrix_products_give_the_convolution_and_its_gradients(height, width, size, stride):
    arrays = normal(2, height, width, 3), normal(size, size, 3, 4)
    ours, expected = (
        with_gradients(functools.partial(way, stride=stride, precision="highest"), *arrays)
        for way in (by_matrix_products, by_xla)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), ours, expected)


@pytest.mark.parametrize(("platform", "is_native"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_only_a_cpu_gets_the_matrix_products(platform, is_native):
    traced = jax.jit(functools.partial(convolve, stride=1)).trace(normal(2, 2, 2, 3), normal(3, 3, 3, 4))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.convolution" in program, "stablehlo.dot_general" in program) == (is_native, not is_native)


def test_max_pooling_is_flaxs():
    maps = normal(2, 6, 7, 3) - 2
    expected = with_gradients(lambda maps: nnx.max_pool(maps, (3, 3), (2, 2), ((1, 1), (1, 1))), maps)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), with_gradients(max_pool, maps), expected)


def test_batch_normalisation_in_float32_is_flaxs():
    maps = 3 * normal(4, 2, 2, 3) + 1
    ours, theirs = (kind(3, momentum=0.9, rngs=nnx.Rngs(0)) for kind in (BatchNorm, nnx.BatchNorm))
    for use_running_average in (False, True):
        ours.use_running_average = theirs.use_running_average = use_running_average
        np.testing.assert_allclose(ours(maps), theirs(maps), atol=1e-5)


def test_in_bfloat16_only_the_result_is_rounded():
    layer = BatchNorm(1, use_running_average=True, epsilon=0.0, rngs=nnx.Rngs(0))
    layer.mean[...] = jnp.array([100.2])  # In bfloat16 it would be 100, and the result 0.
    result = layer(jnp.full((1, 1, 1, 1), 100, jnp.bfloat16))
    assert result.dtype == jnp.bfloat16
    assert result.item() == pytest.approx(-0.2, rel=0.01)
