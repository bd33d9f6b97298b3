"""The networks of a run: the one that it trains, or one for each file of weights."""

import hashlib
from pathlib import Path

from adats_jax.errors import InputError
from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.backbones.families import Architecture
from adats_jax.experiment.backbones.networks import Variables
from adats_jax.experiment.backbones.own import module_class
from adats_jax.experiment.backbones.pretrained import load_torch_weights, read_architecture, weights_files
from adats_jax.experiment.datasets.splits import Splits
from adats_jax.experiment.plan import NetworkSpec
from adats_jax.experiment.settings import ModelSettings, Settings


def find_networks(model: ModelSettings) -> dict[Path, Architecture]:
    """What can be checked before the dataset is there. It is empty for a network that is to be trained."""
    if model.weights:
        return {path: read_architecture(path) for path in weights_files(model.weights)}
    if model.architecture is None:
        module_class(model.name)
    return {}


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Networks:
    """Making this checks each network against the dataset. The dictionaries are by label."""

    def __init__(self, settings: Settings, splits: Splits, files: dict[Path, Architecture]) -> None:
        arguments = settings.model, splits.image_shape, len(splits.class_names), settings.data.mean, settings.data.std
        # Files that share an architecture are told apart by their names.
        by_name = len({one.label for one in files.values()}) < len(files)
        self._files = {path.stem if by_name else one.label: path for path, one in files.items()}
        self.backbones = {label: Backbone(*arguments, files[path]) for label, path in self._files.items()}
        sources = {label: _file_digest(path) for label, path in self._files.items()}
        if len(set(sources.values())) < len(sources):
            raise InputError(f"two files in {settings.model.weights} are the same; remove one of them")
        for label in self._files:
            self.weights(label)
        if not files:
            self.backbones = {settings.model.label: Backbone(*arguments)}
        self.specs = [
            NetworkSpec(label, backbone.identity(), sources.get(label) or splits.identity("train"))
            for label, backbone in self.backbones.items()
        ]

    @property
    def to_train(self) -> Backbone:
        (backbone,) = self.backbones.values()
        return backbone

    def weights(self, label: str) -> Variables:
        """Those of a file."""
        return load_torch_weights(self.backbones[label], self._files[label])
