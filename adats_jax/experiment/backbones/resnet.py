"""Bottleneck ResNets. Attributes are named as in PyTorch's, so that its weights map by name."""

from typing import Any

from flax import nnx
from jaxtyping import Array

from adats_jax.experiment.backbones.families import RESNET_BLOCKS
from adats_jax.experiment.backbones.layers import TORCH_DEFAULT, Layers, Maps, global_pool

_EXPANSION = 4  # Of a bottleneck block, as in He et al.


class Bottleneck(nnx.Module):
    def __init__(self, inputs: int, width: int, stride: int, make: Layers) -> None:
        outputs = _EXPANSION * width
        self.conv1, self.bn1 = make.conv(inputs, width, 1), make.norm(width)
        self.conv2, self.bn2 = make.conv(width, width, 3, stride), make.norm(width)
        self.conv3, self.bn3 = make.conv(width, outputs, 1), make.norm(outputs)
        reshapes = stride > 1 or inputs != outputs
        self.downsample = nnx.List([make.conv(inputs, outputs, 1, stride), make.norm(outputs)] if reshapes else [])

    def __call__(self, maps: Maps) -> Maps:
        branch = nnx.relu(self.bn1(self.conv1(maps)))
        branch = nnx.relu(self.bn2(self.conv2(branch)))
        for layer in self.downsample:
            maps = layer(maps)
        return nnx.relu(maps + self.bn3(self.conv3(branch)))


class ResNet(nnx.Module):
    """The CIFAR stem is one 3x3 convolution; the ImageNet stem is a strided 7x7 and a max-pool."""

    def __init__(
        self, classes: int, channels: int, depth: int, width: int, stem: str, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        make = Layers(rngs, dtype, TORCH_DEFAULT)
        self.pools = stem == "imagenet"
        self.conv1 = make.conv(channels, width, 7, 2) if self.pools else make.conv(channels, width, 3)
        self.bn1 = make.norm(width)
        stages, inputs = [], width
        for stage, count in enumerate(RESNET_BLOCKS[depth]):
            blocks = []
            for block in range(count):
                blocks.append(Bottleneck(inputs, width * 2**stage, 2 if stage and not block else 1, make))
                inputs = _EXPANSION * width * 2**stage
            stages.append(nnx.List(blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = make.classifier(inputs, classes)

    def __call__(self, images: Maps) -> tuple[Array, Array]:
        maps = nnx.relu(self.bn1(self.conv1(images)))
        if self.pools:
            maps = nnx.max_pool(maps, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            maps = block(maps)
        features = global_pool(maps)
        return features, self.fc(features)
