"""Weights that PyTorch wrote give PyTorch's logits."""

from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn.datasets import load_sample_images

from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.backbones.initial_weights import ExpectedImages, find_initial_weights
from adats_jax.experiment.backbones.pretrained import load_torch_weights, read_architecture
from adats_jax.experiment.settings import DataSettings, ModelSettings

pytestmark = pytest.mark.external
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def check(path, label, size, reference):
    import torch

    images = np.stack([image[100 : 100 + size, 200 : 200 + size] for image in load_sample_images().images])
    with torch.no_grad():
        expected = reference(torch.tensor((images / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)).numpy()
    backbone = Backbone(ModelSettings(), (size, size, 3), expected.shape[1], MEAN, STD, read_architecture(path))
    _, logits, _ = jax.jit(backbone.apply, static_argnums=2)(load_torch_weights(backbone, path), images, False)
    assert backbone.label == label
    assert np.abs(expected[0] - expected[1]).max() > 0.02
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("resnet50", {}),
        ("resnet18", {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}),
    ],
)
def test_timms_resnets(name, layout):
    """The reference is the ResNet of transformers, which has timm's architecture under other names."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    path = Path(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    reference = ResNetForImageClassification(ResNetConfig(num_labels=1000, **layout)).eval()
    weights, renamed = load_file(path), {}
    for key in reference.state_dict():
        *parts, leaf = key.split(".")
        kind = "conv" if parts[-1] == "convolution" else "bn"
        if parts[0] == "classifier":
            source = "fc"
        elif parts[1] == "embedder":
            source = f"{kind}1"
        else:
            layer = f"downsample.{int(kind == 'bn')}" if parts[6] == "shortcut" else f"{kind}{int(parts[7]) + 1}"
            source = f"layer{int(parts[3]) + 1}.{parts[5]}.{layer}"
        renamed[key] = weights.pop(f"{source}.{leaf}")
    assert not weights
    reference.load_state_dict(renamed)
    check(path, name, 224, lambda pixels: reference(pixels).logits)


def test_a_resnet_of_transformers_is_found_by_name_with_the_images_that_it_expects():
    from transformers import ResNetForImageClassification

    weights = find_initial_weights("microsoft/resnet-50", DataSettings(mean=(0.1,)))
    assert weights.preprocessing == ExpectedImages(224, MEAN, STD)
    reference = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    check(weights.path, "resnet50", 64, lambda pixels: reference(pixels).logits)


def test_a_wide_resnet(tmp_path):
    import torch
    from safetensors.torch import save_file
    from torch.nn import functional

    torch.manual_seed(0)
    weights = {}

    def drawn(name, *shape, centre=0.0, spread=0.1):
        return weights.setdefault(name, centre + spread * torch.randn(shape))

    def convolved(name, maps, outputs, size, stride=1):
        spread = (maps.shape[1] * size**2) ** -0.5
        kernel = drawn(f"{name}.weight", outputs, maps.shape[1], size, size, spread=spread)
        return functional.conv2d(maps, kernel, stride=stride, padding=size // 2)

    def activated(name, maps):
        centres = {"running_mean": 0.0, "running_var": 1.0, "weight": 1.0, "bias": 0.0}
        arrays = (drawn(f"{name}.{leaf}", maps.shape[1], centre=centre) for leaf, centre in centres.items())
        return functional.batch_norm(maps, *arrays).relu()

    def network(pixels):
        maps = convolved("conv1", pixels, 16, 3)
        for stage, block in np.ndindex(3, 2):
            name, outputs, stride = f"block{stage + 1}.layer.{block}", 32 << stage, 2 if stage and not block else 1
            entry = activated(f"{name}.bn1", maps)
            branch = activated(f"{name}.bn2", convolved(f"{name}.conv1", entry, outputs, 3, stride))
            shortcut = maps if block else convolved(f"{name}.convShortcut", entry, outputs, 1, stride)
            maps = shortcut + convolved(f"{name}.conv2", branch, outputs, 3)
        features = activated("bn1", maps).mean(dim=(2, 3))
        return functional.linear(features, drawn("fc.weight", 10, 128), drawn("fc.bias", 10))

    network(torch.zeros(1, 3, 32, 32))
    save_file(weights, tmp_path / "wide.safetensors")
    check(tmp_path / "wide.safetensors", "wrn16-2", 32, network)
