"""The table of backbone families. It imports no network, so that settings can be checked at once."""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

RESNET_BLOCKS = {14: (1, 1, 1, 1), 26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_EXPANSION = 4  # Of a bottleneck block, as in He et al.


class Stage(NamedTuple):
    blocks: int
    width: int  # Inside a block.
    outputs: int


class ResNetLayout(NamedTuple):
    stages: tuple[Stage, ...]
    is_bottleneck: bool = True
    pads_shortcut: bool = False  # With zeros, as He et al. do on CIFAR, and not by a 1x1 convolution.

    @classmethod
    def standard(cls, depth: int, width: int) -> "ResNetLayout":
        counts = enumerate(RESNET_BLOCKS[depth])
        return cls(tuple(Stage(count, width << stage, _EXPANSION * width << stage) for stage, count in counts))

    @property
    def depth(self) -> int:
        return 2 + (2 + self.is_bottleneck) * sum(stage.blocks for stage in self.stages)


class Architecture(NamedTuple):
    family: str
    depth: int
    width: int
    stem: str = "cifar"
    layout: ResNetLayout | None = None  # Of a ResNet that was read from a file.

    @property
    def label(self) -> str:
        if self.layout is not None:
            if (widening := self.layout.stages[0].width // self.width) > 1:
                return f"wide_resnet{self.depth}_{widening}"
            if (len(self.layout.stages), self.width) == (3, 16):  # The CIFAR networks of He et al.
                return f"resnet{self.depth}"
        return FAMILIES[self.family].label(self.depth, self.width)


@dataclasses.dataclass(frozen=True)
class Family:
    network: str  # "module:class". The class takes classes, channels, depth, width, stem and rngs.
    pattern: str  # Its names. The groups `depth` and `width` override the defaults.
    depth: int
    width: int
    label: Callable[[int, int], str]
    has_depth: Callable[[int], bool]
    depths: str
    share_of_cpu_peak: float  # Measured at full size, to estimate the time of training.
    stems: tuple[str, ...] = ("cifar",)


FAMILIES = {
    "resnet": Family(
        f"{__package__}.resnet:ResNet",
        r"resnet(?P<depth>\d+)?",
        depth=50,
        width=64,
        label=lambda depth, width: f"resnet{depth}" + ("" if width == 64 else f"-width{width}"),
        has_depth=RESNET_BLOCKS.__contains__,
        depths=f"one of {', '.join(map(str, RESNET_BLOCKS))}",
        share_of_cpu_peak=0.55,
        stems=("cifar", "imagenet"),
    ),
    "wrn": Family(
        f"{__package__}.wide_resnet:WideResNet",
        r"wrn(?:(?P<depth>\d+)-(?P<width>\d+))?",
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
        if match := re.fullmatch(family.pattern, name):
            given = match.groupdict()
            return key, int(given.get("depth") or family.depth), int(given.get("width") or family.width)
    return None
