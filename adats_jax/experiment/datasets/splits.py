"""A dataset cut into rows to train on, rows to calibrate on and rows to test on, which never overlap."""

import functools
import hashlib
import pkgutil
from pathlib import Path

import numpy as np

from adats_jax.errors import InputError
from adats_jax.experiment.datasets.depth import ValueRanges
from adats_jax.experiment.datasets.images import ImageSet, Source
from adats_jax.experiment.extras import has_tfds, require_experiments
from adats_jax.experiment.settings import DataSettings

BUNDLED = {"digits": "digits:Digits", "glyphs": "glyphs:Glyphs"}
_TEST_SPLITS = ("test", "validation", "val", "valid")
_USUAL_CALIBRATION_ROWS = 5000  # A tenth of CIFAR's training split, as is usual.
_HELD_OUT_SHARE = 5  # One row in five, where a split has to be carved out.


def open_source(
    name: str, data_dir: str, class_names: tuple[str, ...] | None = None, value_ranges: ValueRanges | None = None
) -> Source:
    """Open a bundled set, a folder of images or a TFDS set. They are imported only here, as TFDS is slow to import."""
    if name in BUNDLED:
        return pkgutil.resolve_name(f"{__package__}.{BUNDLED[name]}")()
    # A bare name is a TFDS name even if a folder shares it; "./name" is the folder.
    path = Path(name).expanduser()
    has_separator = "/" in name or "\\" in name
    if path.is_dir() and (has_separator or not has_tfds() or not _is_tfds_name(name)):
        from adats_jax.experiment.datasets.folder import ImageFolder

        return ImageFolder(path, class_names, value_ranges)
    require_experiments(name)
    from adats_jax.experiment.datasets.tfds_source import TfdsSource

    return TfdsSource(name, data_dir, value_ranges)


def _is_tfds_name(name: str) -> bool:
    from adats_jax.experiment.datasets.tfds_source import tfds

    return name in tfds.list_builders(with_community_datasets=False)


def find_test_split(source: Source) -> str | None:
    return next((split for split in _TEST_SPLITS if split in source.split_sizes()), None)


def _shuffled(count: int) -> np.ndarray:
    """A fixed random order of rows. It is the same for every seed, so ensemble members share their calibration rows."""
    return np.random.RandomState(0).permutation(count)  # The legacy generator's stream never changes.


def chosen_rows(count: int, limit: int) -> np.ndarray:
    """The sorted indices of a fixed random sample of up to `limit` rows. A `limit` of 0 takes them all."""
    return np.sort(_shuffled(count)[: limit or None])


def limit_rows(images: ImageSet, rows: int) -> ImageSet:
    return images.take(chosen_rows(len(images), rows))


class Splits:
    """The parts "train", "calibration" and "test" of a dataset.

    Their sizes come from metadata alone. Images are decoded only when they are asked for.
    """

    def __init__(self, source: Source, data: DataSettings, trains: bool = True, input_size: int = 0) -> None:
        """Images that exceed the network's `input_size`, vary or are not square are brought to it as they are read."""
        self.source = source
        sizes = source.split_sizes()
        test_split = data.test_split or find_test_split(source)
        for key, split in (("train_split", data.train_split), ("test_split", test_split)):
            if split is not None and split not in sizes:
                raise InputError(f"config.data.{key} is {split!r}, but {source.name} has: {', '.join(sizes)}")
        train = _shuffled(sizes[data.train_split])
        from_train = data.calibration_from == "train"
        if test_split in (None, data.train_split):
            test_split = data.train_split
            held_out = len(train) // _HELD_OUT_SHARE if trains or from_train else len(train)
            test, train = np.split(train, [held_out])
        else:
            test = _shuffled(sizes[test_split])
        pool = train if from_train else test
        usual_share = _HELD_OUT_SHARE if from_train else 2
        count = data.calibration_rows or min(_USUAL_CALIBRATION_ROWS, len(pool) // usual_share)
        if not count or not len(test):
            raise InputError(f"{source.name} has too few images to train, calibrate and test on: {sum(sizes.values())}")
        if count >= len(pool):
            raise InputError(
                f"config.data.calibration_rows is {count}, but {source.name} has {len(pool)} rows to take them from, "
                "and some must be left"
            )
        if from_train:
            train = train[count:]
        else:
            test = test[count:]
        self._parts = {
            "train": (data.train_split, np.sort(train[: data.train_rows or None])),
            "calibration": (data.train_split if from_train else test_split, np.sort(pool[:count])),
            "test": (test_split, np.sort(test[: data.test_rows or None])),
        }
        height, width, channels = source.image_shape()
        if data.image_size:
            height = width = data.image_size
        elif input_size:
            height = width = min(height or input_size, width or input_size, input_size)
        if height is None or width is None or channels is None:
            raise InputError(f"the images of {source.name} differ in size; set config.data.image_size")
        self.image_shape = (height, width, channels)
        self.class_names = source.class_names()
        self._load = functools.cache(lambda split: source.load(split, self.image_shape))

    def size(self, part: str) -> int:
        return len(self._parts[part][1])

    def identity(self, part: str) -> list:
        split, rows = self._parts[part]
        return [
            self.source.identity(),
            split,
            hashlib.sha256(rows.astype("<i8").tobytes()).hexdigest(),
            self.image_shape,
        ]

    def images(self, part: str) -> ImageSet:
        split, rows = self._parts[part]
        return self._load(split).take(rows)

    def whole_test_split(self) -> tuple[ImageSet, np.ndarray]:
        """All images of the test split, and the indices of those among them that are calibrated on."""
        test_split = self._parts["test"][0]
        split, rows = self._parts["calibration"]
        return self._load(test_split), rows if split == test_split else rows[:0]
