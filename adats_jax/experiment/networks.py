"""The networks of a run: the one that it trains or fine-tunes, or one for each file of weights."""

import dataclasses
import hashlib
import logging
from pathlib import Path

from adats_jax.errors import InputError
from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.backbones.families import Architecture
from adats_jax.experiment.backbones.flax_modules import Variables
from adats_jax.experiment.backbones.initial_weights import ExpectedImages, find_initial_weights
from adats_jax.experiment.backbones.own_module import module_class
from adats_jax.experiment.backbones.pretrained import load_torch_weights, read_architecture, weights_files
from adats_jax.experiment.datasets.splits import Splits
from adats_jax.experiment.members import NetworkSpec
from adats_jax.experiment.settings import Settings

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class NetworkSources:
    """A run's files of weights and the images that they expect. These can be checked before the dataset is there."""

    files: dict[Path, Architecture]  # It is empty for a network that is trained from random weights.
    preprocessing: ExpectedImages

    def backbone(self, settings: Settings, shape: tuple[int, ...], classes: int, file: Path | None) -> Backbone:
        return Backbone(
            model=settings.model,
            image_shape=shape,
            num_classes=classes,
            mean=self.preprocessing.mean,
            std=self.preprocessing.std,
            from_file=self.files[file] if file else None,
            input_size=self.preprocessing.size,
        )


def find_networks(settings: Settings) -> NetworkSources:
    model = settings.model
    data = settings.data
    files = {}
    preprocessing = ExpectedImages(size=0, mean=data.mean, std=data.std)
    if model.initial_weights:
        initial = find_initial_weights(model.initial_weights, data)
        files = {initial.path: initial.architecture}
        preprocessing = initial.preprocessing
    elif model.weights:
        files = {path: read_architecture(path) for path in weights_files(model.weights)}
    elif model.architecture is None:
        module_class(model.name)  # This raises if the name is not that of a Flax module.
    return NetworkSources(files, dataclasses.replace(preprocessing, size=model.input_size or preprocessing.size))


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Networks:
    """A run's backbones and their weights, by label. The constructor checks each against the dataset."""

    def __init__(self, settings: Settings, splits: Splits, sources: NetworkSources) -> None:
        model = settings.model
        files = sources.files
        self._is_fine_tuned = bool(model.initial_weights)
        # Files that share an architecture are told apart by their names.
        by_name = len({one.label for one in files.values()}) < len(files)
        self._files = {path.stem if by_name else one.label: path for path, one in files.items()}
        self.backbones = {
            label: sources.backbone(settings, splits.image_shape, len(splits.class_names), self._files.get(label))
            for label in self._files or [model.label]
        }
        digests = {label: _file_digest(path) for label, path in self._files.items()}
        if len(set(digests.values())) < len(digests):
            raise InputError(f"two files in {model.weights} are the same; remove one of them")
        for label in self._files:
            self.weights(label)  # This raises if the file does not fit its backbone.

        def source(label: str) -> object:
            if model.weights:
                return digests[label]
            return [splits.identity("train"), digests[label]] if files else splits.identity("train")

        self.specs = [
            NetworkSpec(label, backbone.identity(), source(label), backbone.mean, backbone.std)
            for label, backbone in self.backbones.items()
        ]
        if model.initial_weights:
            _logger.info(
                "%s is a %s. It gets a new last layer, and images of %d pixels with the mean %s and the deviation %s.",
                model.initial_weights,
                self.to_train.label,
                sources.preprocessing.size,
                sources.preprocessing.mean,
                sources.preprocessing.std,
            )

    @property
    def to_train(self) -> Backbone:
        (backbone,) = self.backbones.values()
        return backbone

    def weights(self, label: str) -> Variables:
        """Load a backbone's weights from its file. For fine-tuning, the last layer is left out."""
        return load_torch_weights(self.backbones[label], self._files[label], with_head=not self._is_fine_tuned)

    def initial_weights(self) -> Variables | None:
        """What training starts from, in place of random weights."""
        return self.weights(self.to_train.label) if self._is_fine_tuned else None
