"""Plain PyTorch versions of `adats-paper` and of both backbones, to time ours against."""

import itertools
import math
from typing import Any

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional

from adats_jax.experiment.backbones.families import RESNET_BLOCKS, Architecture
from benchmarks.measuring import Arrays

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _mlp(*sizes: int) -> Any:
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ELU())]
    return nn.Sequential(*layers[:-1])


def _positive(value: Any) -> Any:
    return functional.softplus(value) + 1e-3


def fit_paper(data: Arrays, epochs: int) -> tuple[float, float]:
    """Returns the last epoch's mean ELBO and cross-entropy, to show that it is the same algorithm."""
    logits, features = (torch.tensor(data[name], dtype=torch.float32, device=DEVICE) for name in ("logits", "features"))
    labels = torch.tensor(data["labels"], device=DEVICE).long()
    width = features.shape[1]
    classes = logits.shape[1]
    encoder = nn.Sequential(_mlp(width, 1024, 512, 512), nn.Softplus(), nn.Linear(512, 32))
    decoder = _mlp(16, 1024, 512, 512, width)
    head = _mlp(classes, 128, 128, 1)
    priors = nn.ParameterList([(2 * torch.rand(classes, 16) - 1) * classes**-0.5 for _ in range(2)])
    optimiser = torch.optim.Adam(nn.ModuleList([encoder, decoder, head, priors]).to(DEVICE).parameters(), 1e-3)
    for _ in range(epochs):
        totals = torch.zeros(2, device=DEVICE)
        for rows in torch.randperm(len(labels), device=DEVICE).split(128):
            mean, scale = encoder(features[rows]).chunk(2, dim=1)
            posterior = Normal(mean, _positive(scale), validate_args=False)
            latent = posterior.rsample()
            scales = _positive(priors[1])
            own_prior = Normal(priors[0][labels[rows]], scales[labels[rows]], validate_args=False)
            likelihood = -((features[rows] - decoder(latent)).abs() + math.log(2)).sum(1)
            elbo = likelihood - kl_divergence(posterior, own_prior).sum(1)
            densities = Normal(priors[0], scales, validate_args=False).log_prob(latent[:, None]).sum(2)
            cross_entropy = functional.cross_entropy(
                logits[rows] / _positive(head(densities)), labels[rows], reduction="none"
            )
            optimiser.zero_grad()
            (cross_entropy - elbo).mean().backward()
            optimiser.step()
            totals += torch.stack([elbo.sum(), cross_entropy.sum()]).detach()
    return tuple((totals / len(labels)).tolist())


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 or inputs != outputs else None

    def forward(self, maps: Any) -> Any:
        activated = self.first(maps)
        return self.branch(activated) + (maps if self.shortcut is None else self.shortcut(activated))


def wide_resnet(depth: int, width: int, classes: int) -> Any:
    count = (depth - 4) // 6
    widths = [16] + [16 * width * 2**stage for stage in range(3) for _ in range(count)]
    blocks = [
        _Block(*pair, 2 if index in (count, 2 * count) else 1) for index, pair in enumerate(itertools.pairwise(widths))
    ]
    ending = (
        nn.BatchNorm2d(widths[-1]),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], classes),
    )
    return nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1, bias=False), *blocks, *ending)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(*_normalised(inputs, width, 1), nn.ReLU()),
            *(*_normalised(width, width, 3, stride), nn.ReLU()),
            *_normalised(width, 4 * width, 1),
        )
        self.shortcut = nn.Sequential(*_normalised(inputs, 4 * width, 1, stride) * (stride > 1 or inputs != 4 * width))

    def forward(self, maps: Any) -> Any:
        return functional.relu(self.branch(maps) + self.shortcut(maps))


def _normalised(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Any]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


def resnet(counts: tuple[int, ...], width: int, classes: int, stem: str) -> Any:
    layers = [*_normalised(3, width, 3), nn.ReLU()]
    inputs = width
    if stem == "imagenet":
        layers = [*_normalised(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for stage, count in enumerate(counts):
        for block in range(count):
            layers.append(_Bottleneck(inputs, width * 2**stage, 2 if stage and not block else 1))
            inputs = 4 * width * 2**stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def network_like(architecture: Architecture, classes: int) -> Any:
    family, depth, width, stem, _ = architecture
    if family == "resnet":
        return resnet(RESNET_BLOCKS[depth], width, classes, stem)
    return wide_resnet(depth, width, classes)


def training_steps(model: Any, batch_size: int, side: int = 32, channels_last: bool = DEVICE == "cuda") -> Any:
    """A function that takes a number of SGD steps on one batch; on a GPU, in mixed precision."""
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = model.to(DEVICE, memory_format=layout)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4)
    images = torch.randn(batch_size, 3, side, side).to(DEVICE, memory_format=layout)
    labels = torch.randint(100, (batch_size,), device=DEVICE)

    def run(steps: int) -> float:
        for _ in range(steps):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return loss.item()

    return run
