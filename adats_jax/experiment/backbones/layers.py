"""Layers with PyTorch's padding, momentum and initialisers, in which the paper's recipes were set.

Parameters and statistics are float32. A layer returns the type of the maps that it is given.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from adats_jax.experiment.backbones.convolution import Maps, convolve

TORCH_DEFAULT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
HE_FAN_OUT = nnx.initializers.variance_scaling(2.0, "fan_out", "normal")


class Convolution(nnx.Module):
    def __init__(self, kernel: Array, stride: int) -> None:
        self.kernel = nnx.Param(kernel)
        self.stride = stride

    def __call__(self, maps: Maps) -> Maps:
        return convolve(maps, self.kernel[...].astype(maps.dtype), self.stride)


class BatchNorm(nnx.BatchNorm):
    """Flax's layer, with two changes.

    Only the result is rounded: given `dtype=bfloat16`, Flax would round the statistics, the scale and the bias too.
    And those four are first folded into one factor and one offset, so that no centred copy of the maps is made.
    """

    def __call__(self, maps: Maps) -> Maps:  # type: ignore[override]
        assert self.scale is not None
        assert self.bias is not None
        values = maps.astype(jnp.float32)
        if self.use_running_average:
            mean = self.mean[...]
            variance = self.var[...]
        else:
            mean = values.mean(axis=(0, 1, 2))
            variance = jnp.maximum(jnp.square(values).mean(axis=(0, 1, 2)) - jnp.square(mean), 0)
            self.mean[...] = self.momentum * self.mean[...] + (1 - self.momentum) * mean
            self.var[...] = self.momentum * self.var[...] + (1 - self.momentum) * variance
        factor = self.scale[...] * jax.lax.rsqrt(variance + self.epsilon)
        offset = self.bias[...] - mean * factor
        return (values * factor + offset).astype(maps.dtype)


@dataclasses.dataclass(frozen=True)
class Layers:
    rngs: nnx.Rngs
    kernel_init: Any

    def conv(self, inputs: int, outputs: int, size: int, stride: int = 1) -> Convolution:
        return Convolution(self.kernel_init(self.rngs.params(), (size, size, inputs, outputs), jnp.float32), stride)

    def norm(self, channels: int) -> BatchNorm:
        return BatchNorm(channels, momentum=0.9, epsilon=1e-5, rngs=self.rngs)

    def classifier(self, inputs: int, classes: int) -> nnx.Linear:
        """The last layer, in full float32: logits rounded to bfloat16 would tie, and blur every calibration figure."""
        return nnx.Linear(inputs, classes, precision="highest", kernel_init=TORCH_DEFAULT, rngs=self.rngs)


def _max_of_three(maps: Maps, axis: int) -> Maps:
    """The largest of every second pixel and its two neighbours along an axis."""
    margins = [(1, 1) if each == axis else (0, 0) for each in range(maps.ndim)]
    padded = jnp.pad(maps, margins, constant_values=-jnp.inf)
    side = maps.shape[axis]
    left, centre, right = (jax.lax.slice_in_dim(padded, start, start + side, 2, axis) for start in range(3))
    return jnp.maximum(jnp.maximum(left, centre), right)


def max_pool(maps: Maps) -> Maps:
    """Max-pool over 3x3 windows at a stride of 2. A CPU avoids XLA's pooling, whose gradient is a slow scatter."""
    return jax.lax.platform_dependent(
        maps,
        cpu=lambda maps: _max_of_three(_max_of_three(maps, 1), 2),
        default=lambda maps: nnx.max_pool(maps, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1))),
    )


def global_pool(maps: Maps) -> Float[Array, "batch channels"]:
    return maps.mean(axis=(1, 2), dtype=jnp.float32)
