"""TFDS builders for the paper's two datasets that TFDS lacks. Importing this module registers them."""

import functools
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from adats_jax.errors import InputError
from adats_jax.experiment.datasets.corruptions import CIFAR_C
from adats_jax.experiment.settings import SEVERITIES

_Examples = Iterator[tuple[Any, dict[str, Any]]]


@functools.cache  # The 75 corrupted sets share one archive of 2.9 GB.
def _check_archive(path: str, md5: str, changed_at: int) -> None:
    """Raise if the archive's MD5 is wrong. `changed_at` is only a key of the cache."""
    with open(path, "rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found != md5:
        raise InputError(f"the MD5 of the archive is {found}, and not {md5}; delete {path}")


def _unpack(manager: Any, builder: Any) -> Any:
    """The archive's contents, from the manual folder if it was put there, whole or unpacked."""
    placed = manager.download_dir / "manual" / builder.URL.rsplit("/", 1)[1]
    if not placed.exists() and placed.with_suffix("").is_dir():
        return placed.parent
    archive = placed if placed.exists() else manager.download(builder.URL)
    _check_archive(os.fspath(archive), builder.MD5, os.stat(archive).st_mtime_ns)
    return manager.extract(archive)


def _image_info(builder: Any, size: int, classes: int, description: str, homepage: str) -> Any:
    features = {
        "image": tfds.features.Image(shape=(size, size, 3)),
        "label": tfds.features.ClassLabel(num_classes=classes),
    }
    return tfds.core.DatasetInfo(
        builder=builder,
        description=description,
        features=tfds.features.FeaturesDict(features),
        supervised_keys=("image", "label"),
        homepage=homepage,
    )


class Cifar100Corrupted(tfds.core.GeneratorBasedBuilder):
    """CIFAR-100-C. Configs are named as in `cifar10_corrupted`: a corruption, an underscore and a severity."""

    VERSION = tfds.core.Version("1.0.0")
    URL = "https://zenodo.org/record/3555552/files/CIFAR-100-C.tar"
    MD5 = "11f0ed0f1191edbf9fa23466ae6021d3"
    BYTES = 2_900_000_000  # Roughly.
    BUILDER_CONFIGS = [
        tfds.core.BuilderConfig(name=f"{corruption}_{severity}") for corruption in CIFAR_C for severity in SEVERITIES
    ]

    def _info(self) -> Any:
        description = "CIFAR-100-C, by Hendrycks and Dietterich: the CIFAR-100 test images, corrupted."
        return _image_info(self, 32, 100, description, "https://github.com/hendrycks/robustness")

    def _split_generators(self, dl_manager: Any) -> dict[str, _Examples]:
        return {"test": self._generate_examples(_unpack(dl_manager, self) / "CIFAR-100-C")}

    def _generate_examples(self, folder: Any) -> _Examples:
        corruption, severity = self.builder_config.name.rsplit("_", 1)
        images = np.load(folder / f"{CIFAR_C[corruption]}.npy", mmap_mode="r")
        labels = np.load(folder / "labels.npy")
        count = len(labels) // len(SEVERITIES)  # Each file stacks the severities, mildest first.
        for row in range((int(severity) - 1) * count, int(severity) * count):
            yield row % count, {"image": np.asarray(images[row]), "label": int(labels[row])}


class TinyImagenet(tfds.core.GeneratorBasedBuilder):
    """Tiny-ImageNet. The archive's test images have no labels, so its validation images are the test split."""

    VERSION = tfds.core.Version("1.0.0")
    URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
    MD5 = "90528d7ca1a48142e341f4ef8d21d0de"
    BYTES = 250_000_000  # Roughly.

    def _info(self) -> Any:
        description = "Tiny-ImageNet: 200 ImageNet classes at 64 by 64 pixels, in sorted WordNet id order."
        return _image_info(self, 64, 200, description, "https://cs231n.stanford.edu/")

    def _split_generators(self, dl_manager: Any) -> dict[str, _Examples]:
        root = _unpack(dl_manager, self) / "tiny-imagenet-200"
        classes = sorted((root / "wnids.txt").read_text().split())
        self.info.features["label"].names = classes
        train = [(path, name) for name in classes for path in sorted((root / "train" / name / "images").glob("*.JPEG"))]
        annotations = (line.split() for line in (root / "val" / "val_annotations.txt").read_text().splitlines())
        test = [(root / "val" / "images" / fields[0], fields[1]) for fields in annotations if fields]
        return {"train": self._generate_examples(train), "test": self._generate_examples(test)}

    def _generate_examples(self, files: list[tuple[Any, str]]) -> _Examples:
        for path, name in files:
            with Image.open(path) as image:  # Some are greyscale.
                yield path.name, {"image": np.asarray(image.convert("RGB")), "label": name}
