"""Layers with PyTorch's padding, momentum and initialisers, in which the paper's recipes were set."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

Maps = Float[Array, "batch height width channels"]
TORCH_DEFAULT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
HE_FAN_OUT = nnx.initializers.variance_scaling(2.0, "fan_out", "normal")


@dataclasses.dataclass(frozen=True)
class Layers:
    """Makes layers that compute in `dtype` and keep their parameters in float32."""

    rngs: nnx.Rngs
    dtype: Any
    kernel_init: Any

    def conv(self, inputs: int, outputs: int, size: int, stride: int = 1) -> nnx.Conv:
        # With a stride, "SAME" pads one side only.
        return nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            dtype=self.dtype,
            # Left to themselves, accelerators multiply float32 in bfloat16 or TF32.
            precision="highest" if self.dtype == jnp.float32 else None,
            kernel_init=self.kernel_init,
            rngs=self.rngs,
        )

    def norm(self, channels: int) -> nnx.BatchNorm:
        return nnx.BatchNorm(channels, momentum=0.9, epsilon=1e-5, dtype=self.dtype, rngs=self.rngs)

    def classifier(self, inputs: int, classes: int) -> nnx.Linear:
        """Always in full float32: logits rounded to bfloat16 would tie, and blur every calibration figure."""
        return nnx.Linear(inputs, classes, precision="highest", kernel_init=TORCH_DEFAULT, rngs=self.rngs)


def global_pool(maps: Maps) -> Float[Array, "batch channels"]:
    return maps.mean(axis=(1, 2), dtype=jnp.float32)
