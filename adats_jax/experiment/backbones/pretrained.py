"""PyTorch ResNet weights, from safetensors."""

import numpy as np

from adats_jax.errors import InputError
from adats_jax.experiment.backbones.backbone import Backbone, Variables
from adats_jax.files.stored import open_safetensors

_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
# CIFAR implementations have their own names for two parts.
_SYNONYMS = {".shortcut.": ".downsample.", "linear.": "fc."}


def _standard_name(name: str) -> str:
    name = name.removeprefix("module.").removeprefix("_orig_mod.").removeprefix("model.")
    for synonym, standard in _SYNONYMS.items():
        name = name.replace(synonym, standard)
    return name


def load_torch_weights(backbone: Backbone, path: str) -> Variables:
    stored = {_standard_name(name): array for name, array in open_safetensors(path).items()}

    def convert(name: str, wanted: tuple[int, ...]) -> np.ndarray:
        module, leaf = name.rsplit(".", 1)
        source = f"{module}.{_LEAF_NAMES[leaf]}"
        if source not in stored:
            raise InputError(f"{path} has no {source}, which a {backbone.model.label} in PyTorch's layout has")
        array = stored.pop(source).read().astype(np.float32)
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        if array.shape != wanted:
            hints = {"conv1": "; check config.model.stem", "fc": f"; the dataset has {backbone.num_classes} classes"}
            raise InputError(f"{source} in {path} gives shape {array.shape}, not {wanted}{hints.get(module, '')}")
        return array

    parts = [{name: convert(name, leaf.shape) for name, leaf in part.items()} for part in backbone.shapes()]
    unused = [name for name in stored if not name.endswith("num_batches_tracked")]
    if unused:
        raise InputError(f"{path} has weights that a {backbone.model.label} lacks, such as {unused[0]}")
    return Variables(*parts)  # type: ignore[arg-type]
