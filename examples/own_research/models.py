"""A network that keeps the contract in docs/extending.md."""

import jax
from flax import nnx


class SmallNet(nnx.Module):
    def __init__(self, num_classes: int, image_shape: tuple[int, int, int], rngs: nnx.Rngs, width: int = 32) -> None:
        self.first = nnx.Conv(image_shape[-1], width, (3, 3), rngs=rngs)
        self.second = nnx.Conv(width, 2 * width, (5, 5), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(2 * width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(2 * width, num_classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        maps = nnx.relu(self.norm(self.second(nnx.relu(self.first(images)))))
        features = maps.mean(axis=(1, 2))
        return self.head(self.dropout(features)), features
