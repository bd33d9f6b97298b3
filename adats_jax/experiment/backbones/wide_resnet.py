"""Pre-activation wide ResNets."""

from flax import nnx
from jaxtyping import Array

from adats_jax.experiment.backbones.layers import HE_FAN_OUT, Layers, Maps, global_pool


class WideBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, make: Layers) -> None:
        self.bn1 = make.norm(inputs)
        self.conv1 = make.conv(inputs, outputs, 3, stride)
        self.bn2 = make.norm(outputs)
        self.conv2 = make.conv(outputs, outputs, 3)
        self.shortcut = make.conv(inputs, outputs, 1, stride) if stride > 1 or inputs != outputs else None

    def __call__(self, maps: Maps) -> Maps:
        activated = nnx.relu(self.bn1(maps))
        branch = self.conv2(nnx.relu(self.bn2(self.conv1(activated))))
        return branch + (maps if self.shortcut is None else self.shortcut(activated))


class WideResNet(nnx.Module):
    def __init__(self, classes: int, channels: int, depth: int, width: int, stem: str, rngs: nnx.Rngs) -> None:
        make = Layers(rngs, HE_FAN_OUT)
        self.stem = make.conv(channels, 16, 3)
        blocks = []
        inputs = 16
        for stage in range(3):
            for block in range((depth - 4) // 6):
                outputs = 16 * width * 2**stage
                stride = 2 if stage > 0 and block == 0 else 1
                blocks.append(WideBlock(inputs, outputs, stride, make))
                inputs = outputs
        self.blocks = nnx.List(blocks)
        self.bn = make.norm(inputs)
        self.fc = make.classifier(inputs, classes)

    def __call__(self, images: Maps) -> tuple[Array, Array]:
        maps = self.stem(images)
        for block in self.blocks:
            maps = block(maps)
        features = global_pool(nnx.relu(self.bn(maps)))
        return self.fc(features), features
