"""Everything a run reads: its dataset, its networks, and each set of images that goes through them."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adats_jax.errors import InputError
from adats_jax.experiment.datasets import corruptions
from adats_jax.experiment.datasets.images import ImageSet, Source
from adats_jax.experiment.datasets.splits import Splits, find_test_split, limit_rows, open_source
from adats_jax.experiment.datasets.unseen import UnseenImages
from adats_jax.experiment.networks import Networks, find_networks
from adats_jax.experiment.plan import SetSpec, fingerprint
from adats_jax.experiment.settings import DataSettings, Settings
from adats_jax.experiment.training import cluster, estimate
from adats_jax.experiment.training.extraction import Transform

# How many of the mildest corrupted sets to try matching with the clean images. Noise and blur hide an image's edges,
# but few kinds do so when mild.
_SETS_TO_MATCH = 5
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ImageInput:
    spec: SetSpec
    load: Callable[[], ImageSet]
    transform: Transform | None = None

    def limited(self, rows: int) -> "ImageInput":
        spec = dataclasses.replace(self.spec, key=fingerprint(self.spec.key, rows))
        return ImageInput(spec, lambda: limit_rows(self.load(), rows), self.transform)


def _prepare(sources: list[Source]) -> None:
    """Download and prepare the sources, first on the leader and then on the other processes.

    The others find the data ready, or fetch their own copy if they share no disk with the leader.
    """
    for my_turn in (cluster.is_leader(), not cluster.is_leader()):
        if my_turn:
            for source in sources:
                source.prepare()
        cluster.barrier("prepared")


def _can_be_had(sources: list[Source]) -> bool:
    """Whether the sources can be prepared. Only the leader tries, so that all processes take the same path."""
    is_had = True
    try:
        if cluster.is_leader():
            for source in sources:
                source.prepare()
    except InputError as error:
        _logger.warning("Falling back to our synthetic corruptions, which are not CIFAR-C: %s", error)
        is_had = False
    cluster.barrier("tried")
    return bool(cluster.ask_leader(lambda: is_had))


def _load_whole(source: Source, shape: tuple[int, ...]) -> ImageSet:
    return source.load(_only_split(source), shape)


def _only_split(source: Source) -> str:
    return find_test_split(source) or next(iter(source.split_sizes()))


def _on_unseen_images(data: DataSettings, source: Source) -> DataSettings:
    """The data settings for finished weights: they are calibrated on the test split, whatever the config says.

    A file does not say which images trained it, so any image of the training split may have. A network is nearly
    always right on those, and a calibrator that is fitted to them makes it more overconfident (data leakage).
    """
    if data.calibration_from == "test":
        return data
    # A split that is named "train" stays suspect, even if config.data.train_split names another.
    if (data.test_split or find_test_split(source)) in (None, data.train_split, "train"):
        raise InputError(
            f"{source.name} has no test split apart from its training split, so config.model.weights may have trained "
            "on any of its images. Give a dataset with a test split, such as a folder with train/ and test/. "
            "If the weights have seen none of these images, add --config.data.calibration_from=test"
        )
    _logger.info("The weights may have seen the training split, so they are calibrated on part of the test split.")
    return dataclasses.replace(data, calibration_from="test")


class RunInputs:
    def __init__(self, settings: Settings, will_train: bool) -> None:
        self._settings = settings
        data = settings.data
        batch_size = settings.train.batch_size
        if batch_size % jax.device_count():
            raise InputError(
                f"config.train.batch_size is {batch_size}, which does not divide among {jax.device_count()} devices"
            )
        networks = find_networks(settings)
        source = open_source(data.name, data.data_dir)
        trains = not settings.model.weights
        will_download = will_train and not source.is_prepared()
        self.was_announced = will_download and estimate.announce_before_download(settings, networks)
        _prepare([source])
        if not trains:
            data = _on_unseen_images(data, source)
        self._calibrates_on_test = data.calibration_from == "test"
        self.splits = Splits(source, data, trains, networks.preprocessing.size)
        _logger.info(
            "%s has %d classes. It gives %d images to train on, %d to calibrate on and %d to test on.",
            source.name,
            len(self.splits.class_names),
            self.splits.size("train"),
            self.splits.size("calibration"),
            self.splits.size("test"),
        )
        if trains and self.splits.size("train") < batch_size:
            raise InputError(
                f"config.train.batch_size is {batch_size}, but {self.splits.size('train')} rows are left to train on"
            )
        if not networks.files and max(len(data.mean), len(data.std)) > self.splits.image_shape[-1]:
            raise InputError(
                f"{source.name} has one channel, so config.data.mean and config.data.std take one value each"
            )
        self.networks = Networks(settings, self.splits, networks)

    def _own(self, part: str, name: str, role: str, transform: Transform | None = None, **shift: Any) -> ImageInput:
        """A set made from one `part` of the run's own dataset."""
        spec = SetSpec(name, role, fingerprint(self.splits.identity(part), name), **shift)
        return ImageInput(spec, functools.partial(self.splits.images, part), transform)

    def _other(self, source: Source, role: str, unseen: UnseenImages | None = None, **shift: Any) -> ImageInput:
        """A set from another dataset. With `unseen`, its corrupted versions of the calibration images are left out."""
        shape = self.splits.image_shape
        rows = self._settings.data.test_rows
        left_out = [] if unseen is None else [self.splits.identity("calibration")]
        value_ranges = sorted(source.value_ranges().items())
        key = fingerprint(source.identity(), _only_split(source), shape, rows, *left_out, *value_ranges)

        def load() -> ImageSet:
            images = _load_whole(source, shape)
            return limit_rows(images if unseen is None else unseen.of(images, source.name), rows)

        return ImageInput(SetSpec(source.name, role, key, **shift), load)

    def _open(self, name: str) -> Source:
        value_ranges = self.splits.source.value_ranges()
        return open_source(name, self._settings.data.data_dir, self.splits.class_names, value_ranges)

    def _prepare_others(self, sources: list[Source]) -> None:
        try:
            _prepare(sources)
        except InputError as error:
            raise InputError(
                f"{error} To go without it, set --config.evaluate.corrupted=synthetic and --config.evaluate.extra_sets="
            ) from error

    def _check_classes(self, source: Source) -> None:
        count = len(source.class_names())
        own = len(self.splits.class_names)
        if count != own:
            raise InputError(f"{source.name} has {count} classes, but {self.splits.source.name} has {own}")

    def _synthetic(self, kind: str, level: int) -> ImageInput:
        number = list(corruptions.SYNTHETIC).index(kind)
        name = f"{self.splits.source.name}_synthetic/{kind}_{level}"
        corrupt = functools.partial(corruptions.corrupt, kind=np.int32(number), severity=np.int32(level))
        return self._own("test", name, "corrupted", corrupt, corruption=kind, severity=level)

    def _corrupted(self) -> list[ImageInput]:
        settings = self._settings
        family = settings.corrupted_family
        if family == "none":
            return []
        kinds = settings.evaluate.corruptions or corruptions.corruptions_of(family)
        shifts = list(itertools.product(kinds, settings.evaluate.severities))
        if family == "synthetic":
            return [self._synthetic(*shift) for shift in shifts]
        sources = {(kind, level): self._open(f"{family}/{kind}_{level}") for kind, level in shifts}
        if settings.evaluate.corrupted == "available" and not _can_be_had(list(sources.values())):
            shifts = list(itertools.product(corruptions.SYNTHETIC, settings.evaluate.severities))
            return [self._synthetic(*shift) for shift in shifts]
        self._prepare_others(list(sources.values()))
        self._check_classes(sources[shifts[0]])
        unseen = None
        if self._calibrates_on_test:
            mildest = sorted(shifts, key=lambda shift: shift[1])[:_SETS_TO_MATCH]
            loads = [functools.partial(_load_whole, sources[shift], self.splits.image_shape) for shift in mildest]
            unseen = UnseenImages(self.splits, loads)
        return [
            self._other(source, "corrupted", unseen, corruption=kind, severity=level)
            for (kind, level), source in sources.items()
        ]

    @functools.cached_property
    def images(self) -> list[ImageInput]:
        """Every set to extract features from. Reading this prepares them all, so a run does so before it trains."""
        settings = self._settings
        name = self.splits.source.name
        extras = [self._open(extra) for extra in settings.evaluate.extra_sets]
        self._prepare_others(extras)
        for source in extras:
            self._check_classes(source)
        names = [name, *(source.name for source in extras)]
        if len(set(names)) < len(names):
            raise InputError("config.data.name and config.evaluate.extra_sets must all end in different names")

        inputs = [self._own(part="calibration", name="calibration", role="calibration")]
        if settings.calibrate.augmented:
            for view in range(settings.calibrate.augmented_copies):
                perturb = functools.partial(corruptions.perturb, view=np.int32(view))
                inputs.append(self._own("calibration", f"calibration_augmented_{view}", "augmented", perturb))
        inputs.append(self._own(part="test", name=name, role="test"))
        inputs += [self._other(source, role="extra") for source in extras]
        corrupted = self._corrupted()
        budget = settings.evaluate.corrupted_images
        if budget and corrupted:
            rows_each = max(1, budget // len(corrupted))
            corrupted = [one.limited(rows_each) for one in corrupted]
        return inputs + corrupted
