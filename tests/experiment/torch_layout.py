"""A small ResNet's random weights, named and laid out as PyTorch has them."""

import numpy as np
import safetensors.numpy

from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.settings import ModelSettings

NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var", "bias": "bias"}


def write_random_resnet(path, classes, seed=0):
    """Returns the same weights in Flax's names and layout."""
    shapes, rng = Backbone(ModelSettings("resnet14", width=4), (8, 8, 3), classes).shapes(), np.random.default_rng(seed)
    ours, theirs = {}, {}
    for name, leaf in (shapes.parameters | shapes.batch_statistics).items():
        module, kind = name.rsplit(".", 1)
        ours[name] = np.float32(rng.normal(size=leaf.shape) * 0.2 + (kind in ("var", "scale")))
        array = ours[name].transpose(3, 2, 0, 1) if leaf.ndim == 4 else ours[name].T
        theirs[f"module.{module}.{NAMES[kind]}".replace("downsample", "shortcut")] = np.ascontiguousarray(array)
    safetensors.numpy.save_file(theirs, path)
    return ours
