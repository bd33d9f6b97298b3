"""ResNets of basic or bottleneck blocks. Attributes are named as in PyTorch's, so that its weights map by name."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from adats_jax.experiment.backbones.families import ResNetLayout, Stage
from adats_jax.experiment.backbones.layers import TORCH_DEFAULT, Layers, Maps, global_pool, max_pool


class Block(nnx.Module):
    def __init__(self, inputs: int, stage: Stage, stride: int, layout: ResNetLayout, make: Layers) -> None:
        width = stage.width
        outputs = stage.outputs
        self.is_bottleneck = layout.is_bottleneck
        self.stride = stride
        self.outputs = outputs
        if self.is_bottleneck:
            self.conv1 = make.conv(inputs, width, 1)
            self.bn1 = make.norm(width)
            self.conv2 = make.conv(width, width, 3, stride)
            self.bn2 = make.norm(width)
            self.conv3 = make.conv(width, outputs, 1)
            self.bn3 = make.norm(outputs)
        else:
            self.conv1 = make.conv(inputs, width, 3, stride)
            self.bn1 = make.norm(width)
            self.conv2 = make.conv(width, outputs, 3)
            self.bn2 = make.norm(outputs)
        reshapes = stride > 1 or inputs != outputs
        self.pads = reshapes and layout.pads_shortcut
        projects = reshapes and not self.pads
        self.downsample = nnx.List([make.conv(inputs, outputs, 1, stride), make.norm(outputs)] if projects else [])

    def __call__(self, maps: Maps) -> Maps:
        branch = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(maps)))))
        if self.is_bottleneck:
            branch = self.bn3(self.conv3(nnx.relu(branch)))
        for layer in self.downsample:
            maps = layer(maps)
        if self.pads:
            side = (self.outputs - maps.shape[-1]) // 2
            strided = maps[:, :: self.stride, :: self.stride]
            maps = jnp.pad(strided, [(0, 0), (0, 0), (0, 0), (side, side)])
        return nnx.relu(maps + branch)


class ResNet(nnx.Module):
    """The CIFAR stem is one 3x3 convolution; the ImageNet stem is a strided 7x7 and a max-pool."""

    def __init__(
        self,
        classes: int,
        channels: int,
        depth: int,
        width: int,
        stem: str,
        rngs: nnx.Rngs,
        layout: ResNetLayout | None = None,
    ) -> None:
        make = Layers(rngs, TORCH_DEFAULT)
        layout = layout or ResNetLayout.standard(depth, width)
        self.pools = stem == "imagenet"
        self.conv1 = make.conv(channels, width, 7, 2) if self.pools else make.conv(channels, width, 3)
        self.bn1 = make.norm(width)
        stages = [list[Block]() for _ in range(4)]
        inputs = width
        for index, stage in enumerate(layout.stages):
            for block in range(stage.blocks):
                stride = 2 if index > 0 and block == 0 else 1
                stages[index].append(Block(inputs, stage, stride, layout, make))
                inputs = stage.outputs
        self.layer1, self.layer2, self.layer3, self.layer4 = map(nnx.List, stages)
        self.fc = make.classifier(inputs, classes)

    def __call__(self, images: Maps) -> tuple[Array, Array]:
        maps = nnx.relu(self.bn1(self.conv1(images)))
        if self.pools:
            maps = max_pool(maps)
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            maps = block(maps)
        features = global_pool(maps)
        return self.fc(features), features
