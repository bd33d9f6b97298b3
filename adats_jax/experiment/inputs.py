"""Everything a run reads: its dataset, its backbone, and each set of images that goes through the backbone."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from adats_jax.errors import InputError
from adats_jax.experiment import estimate
from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.backbones.pretrained import load_torch_weights
from adats_jax.experiment.datasets import corruptions
from adats_jax.experiment.datasets.images import ImageSet, Source
from adats_jax.experiment.datasets.splits import Splits, find_test_split, limit_rows, open_source
from adats_jax.experiment.plan import SetSpec, fingerprint
from adats_jax.experiment.rules import corrupted_family, corruption_names
from adats_jax.experiment.settings import Settings
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.extraction import Transform

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ImageInput:
    spec: SetSpec
    load: Callable[[], ImageSet]
    transform: Transform | None = None


def _prepare(sources: list[Source]) -> None:
    """The leader goes first. The others then find the data, or fetch their own copy if they share no disk with it."""
    for my_turn in (cluster.is_leader(), not cluster.is_leader()):
        for source in sources if my_turn else ():
            source.prepare()
        cluster.barrier("prepared")


class Inputs:
    def __init__(self, settings: Settings, will_train: bool) -> None:
        self._settings = settings
        data, batch_size = settings.data, settings.train.batch_size
        if batch_size % jax.device_count():
            raise InputError(
                f"config.train.batch_size is {batch_size}, which does not divide among {jax.device_count()} devices"
            )
        source = open_source(data.name, data.data_dir)
        self.was_announced = will_train and not source.is_prepared() and estimate.announce_before_download(settings)
        _prepare([source])
        self.splits = Splits(source, data, trains=not settings.model.weights)
        shape, classes = self.splits.image_shape, len(self.splits.class_names)
        self.backbone = Backbone(settings.model, shape, classes, data.mean, data.std)
        if settings.model.weights:
            self.pretrained = load_torch_weights(self.backbone, str(Path(settings.model.weights).expanduser()))
            if data.calibration_from == "train":
                _logger.warning(
                    "If these weights were trained on the whole training split, they have seen the calibration rows. "
                    "Then set --config.data.calibration_from=test."
                )
        elif self.splits.size("train") < batch_size:
            raise InputError(
                f"config.train.batch_size is {batch_size}, but {self.splits.size('train')} rows are left to train on"
            )
        elif max(len(data.mean), len(data.std)) > shape[-1]:
            raise InputError(
                f"{source.name} has one channel, so config.data.mean and config.data.std take one value each"
            )

    def backbone_identity(self) -> Any:
        if not self._settings.model.weights:
            return self.splits.identity("train")
        with Path(self._settings.model.weights).expanduser().open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _own(self, part: str, name: str, role: str, transform: Transform | None = None, **shift: Any) -> ImageInput:
        spec = SetSpec(name, role, fingerprint(self.splits.identity(part), name), **shift)
        return ImageInput(spec, functools.partial(self.splits.images, part), transform)

    def _other(self, source: Source, role: str, **shift: Any) -> ImageInput:
        split = find_test_split(source) or next(iter(source.split_sizes()))
        shape, rows = self.splits.image_shape, self._settings.data.test_rows
        spec = SetSpec(source.name, role, fingerprint(source.identity(), split, shape, rows), **shift)
        return ImageInput(spec, lambda: limit_rows(source.load(split, shape), rows), None)

    @functools.cached_property
    def images(self) -> list[ImageInput]:
        """Asking for these prepares every evaluation set, so a run asks before it trains."""
        settings, name = self._settings, self.splits.source.name
        family = corrupted_family(settings)
        shifts = [(kind, level) for kind in corruption_names(settings) for level in settings.evaluate.severities]
        opened = functools.partial(open_source, data_dir=settings.data.data_dir, class_names=self.splits.class_names)
        extras = [opened(extra) for extra in settings.evaluate.extra_sets]
        published = [] if family == "synthetic" else [opened(f"{family}/{kind}_{level}") for kind, level in shifts]
        try:
            _prepare(extras + published)
        except InputError as error:
            raise InputError(
                f"{error} To go without it, set --config.evaluate.corrupted=synthetic and --config.evaluate.extra_sets="
            ) from error
        for source in extras + published[:1]:
            if len(source.class_names()) != self.backbone.num_classes:
                raise InputError(
                    f"{source.name} has {len(source.class_names())} classes, but {name} has {self.backbone.num_classes}"
                )
        if len({name, *(source.name for source in extras)}) <= len(extras):
            raise InputError("config.data.name and config.evaluate.extra_sets must all end in different names")

        inputs = [self._own("calibration", "calibration", "calibration")]
        for copy in range(settings.calibrate.augmented_copies if settings.calibrate.augmented else 0):
            perturb = functools.partial(corruptions.perturb, copy=np.int32(copy))
            inputs.append(self._own("calibration", f"calibration_augmented_{copy}", "augmented", perturb))
        inputs += [self._own("test", name, "test"), *(self._other(source, "extra") for source in extras)]
        for index, (kind, level) in enumerate(shifts):
            if published:
                inputs.append(self._other(published[index], "corrupted", corruption=kind, severity=level))
                continue
            number = np.int32(list(corruptions.SYNTHETIC).index(kind))
            corrupt = functools.partial(corruptions.corrupt, kind=number, severity=np.int32(level))
            set_name = f"{name}_synthetic/{kind}_{level}"
            inputs.append(self._own("test", set_name, "corrupted", corrupt, corruption=kind, severity=level))
        return inputs
