"""The table of backbone families. It imports no network, so that settings can be checked at once."""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

RESNET_BLOCKS = {14: (1, 1, 1, 1), 26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_EXPANSION = 4  # A bottleneck block's outputs are this many times its width, as in He et al.


class Stage(NamedTuple):
    blocks: int
    width: int  # The channels inside a block.
    outputs: int


class ResNetLayout(NamedTuple):
    stages: tuple[Stage, ...]
    is_bottleneck: bool = True
    pads_shortcut: bool = False  # Shortcuts gain channels by zeros, as in He et al. on CIFAR, not by a convolution.

    @classmethod
    def standard(cls, depth: int, width: int) -> "ResNetLayout":
        stages = []
        for index, blocks in enumerate(RESNET_BLOCKS[depth]):
            stage_width = width * 2**index
            stages.append(Stage(blocks, stage_width, outputs=_EXPANSION * stage_width))
        return cls(tuple(stages))

    @property
    def depth(self) -> int:
        layers_per_block = 3 if self.is_bottleneck else 2
        blocks = sum(stage.blocks for stage in self.stages)
        return layers_per_block * blocks + 2  # The stem and the last layer count too.


class Architecture(NamedTuple):
    family: str
    depth: int
    width: int
    stem: str = "cifar"
    layout: ResNetLayout | None = None  # Set only for a ResNet that was read from a file.

    @property
    def label(self) -> str:
        if self.layout is not None:
            widening = self.layout.stages[0].width // self.width
            if widening > 1:
                return f"wide_resnet{self.depth}_{widening}"
            if (len(self.layout.stages), self.width) == (3, 16):  # The CIFAR networks of He et al.
                return f"resnet{self.depth}"
        return FAMILIES[self.family].label(self.depth, self.width)


@dataclasses.dataclass(frozen=True)
class Family:
    network: str  # "module:class". The class takes classes, channels, depth, width, stem and rngs.
    pattern: str  # A regular expression for its names. The groups `depth` and `width` override the defaults.
    depth: int
    width: int
    label: Callable[[int, int], str]
    has_depth: Callable[[int], bool]
    depths: str  # The depths that it has, in words, for an error message.
    share_of_cpu_peak: float  # Measured at full size, to estimate the time of training.
    stems: tuple[str, ...] = ("cifar",)


FAMILIES = {
    "resnet": Family(
        network=f"{__package__}.resnet:ResNet",
        pattern=r"resnet(?P<depth>\d+)?",
        depth=50,
        width=64,
        label=lambda depth, width: f"resnet{depth}" + ("" if width == 64 else f"-width{width}"),
        has_depth=lambda depth: depth in RESNET_BLOCKS,
        depths=f"one of {', '.join(map(str, RESNET_BLOCKS))}",
        share_of_cpu_peak=0.55,
        stems=("cifar", "imagenet"),
    ),
    "wrn": Family(
        network=f"{__package__}.wide_resnet:WideResNet",
        pattern=r"wrn(?:(?P<depth>\d+)-(?P<width>\d+))?",
        depth=28,
        width=10,
        label=lambda depth, width: f"wrn{depth}-{width}",
        has_depth=lambda depth: depth >= 10 and depth % 6 == 4,
        depths="10, 16, 22, 28, ... for a WRN",
        share_of_cpu_peak=0.8,
    ),
}


def parse_name(name: str) -> tuple[str, int, int] | None:
    """The family, depth and width that a name such as wrn28-10 stands for."""
    for key, family in FAMILIES.items():
        match = re.fullmatch(family.pattern, name)
        if match:
            depth = int(match.groupdict().get("depth") or family.depth)
            width = int(match.groupdict().get("width") or family.width)
            return key, depth, width
    return None
