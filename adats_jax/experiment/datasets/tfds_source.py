"""Any TFDS image-classification dataset. A remote `data_dir` is mirrored to the local cache as it is needed."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from tensorflow_datasets.core.download import checksums, downloader

from adats_jax import __version__
from adats_jax.errors import InputError
from adats_jax.experiment import remote
from adats_jax.experiment.datasets import builders  # noqa: F401
from adats_jax.experiment.datasets.depth import ValueRanges
from adats_jax.experiment.datasets.images import ImageSet, Source, pixel_store, resized_batch
from adats_jax.experiment.datasets.reader import ImageReader, find_value_ranges
from adats_jax.experiment.extras import tensorflow
from adats_jax.runtime.compilation import user_cache

_MARKER = "dataset_info.json"
_DOWNLOAD_RETRIES = 4  # TFDS's own ten take minutes to find out that there is no network.
_SILENT_SECONDS = 60  # TFDS sets no timeout, so it would wait for ever on a server that has stopped sending.
_HEADERS = {"User-Agent": f"adats-jax/{__version__}"}  # Zenodo asks clients to name themselves, and may refuse others.
_open_url = downloader._open_url  # noqa: SLF001
_compute_url_info = checksums.compute_url_info
_logger = logging.getLogger(__name__)


@functools.cache
def _url_info(path: str, size: int, changed_at: int) -> Any:
    return _compute_url_info(path)


def _hash_once(path: Any) -> Any:
    """TFDS's `compute_url_info`, cached.

    TFDS hashes an archive that was placed by hand once for each set in it: 75 times 2.9 GB for CIFAR-10-C.
    """
    status = os.stat(path)
    return _url_info(os.fspath(path), status.st_size, status.st_mtime_ns)


def _adjust_downloader() -> None:
    """TFDS's `DownloadConfig` has a setting for none of these."""
    downloader.MAX_RETRIES = _DOWNLOAD_RETRIES
    downloader._open_url = functools.partial(_open_url, headers=_HEADERS, timeout=_SILENT_SECONDS)  # noqa: SLF001
    checksums.compute_url_info = _hash_once


@functools.cache  # The sets of a family share one archive.
def _announce_archive(url: str, size: int) -> None:
    _logger.info("Preparing data from %s, which is %s MB, unless it is here already.", url, f"{size / 1e6:,.0f}")


def _archives(builder: Any) -> list[tuple[str, str, int]]:
    """The URL, the file's name and the size of each."""
    if hasattr(builder, "URL"):
        return [(builder.URL, builder.URL.rsplit("/", 1)[1], builder.BYTES)]
    return [(url, info.filename, int(info.size)) for url, info in (builder.url_infos or {}).items()]


class TfdsSource(Source):
    def __init__(self, name: str, data_dir: str, value_ranges: ValueRanges | None = None) -> None:
        """`value_ranges` are the training set's, when this set is only evaluated on."""
        tensorflow()
        self._value_ranges = value_ranges
        self.name = name
        self._root = remote.as_path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
        self._local_root = self._root
        if remote.is_remote(self._root):
            mirror = hashlib.sha256(os.fspath(self._root).encode()).hexdigest()[:12]
            self._local_root = epath.Path(user_cache() / "tfds" / mirror)
        builder = self._new_builder()
        self._local = epath.Path(builder.data_dir)
        self._stored = self._root / os.fspath(self._local.relative_to(self._local_root))
        keys: Any = builder.info.supervised_keys or ("image", "label")
        kinds = [builder.info.features[key] if key in list(builder.info.features.keys()) else None for key in keys]
        if not isinstance(kinds[0], tfds.features.Image) or not isinstance(kinds[1], tfds.features.ClassLabel):
            raise InputError(f"the TFDS dataset {name} is not one of images with one class label each")
        self._image_key, self._label_key = keys

    def _new_builder(self) -> Any:
        try:
            return tfds.builder(self.name, data_dir=self._local_root)
        except (tfds.core.DatasetNotFoundError, ValueError) as error:
            guess = "".join(f" {line.strip()}" for line in str(error).splitlines() if "Did you mean" in line)
            raise InputError(
                f"{self.name!r} is not a TFDS dataset, a folder of class folders, 'digits' or 'glyphs'.{guess}"
            ) from error

    def is_prepared(self) -> bool:
        return remote.exists(self._stored / _MARKER)

    def _lock(self) -> filelock.BaseFileLock:
        """A lock on the local folder, which the jobs of a sweep and the processes on one host share."""
        self._local_root.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(os.fspath(self._local_root / ".adats.lock"))

    def _advice(self) -> str:
        manual = self._local_root / "downloads" / "manual"
        archives = _archives(self._new_builder())[:8]
        steps = [f"Download {url} and save it as {manual / name}." for url, name, _ in archives]
        return " ".join([*steps, f"Or set config.data.data_dir to a TFDS folder that has it; {self._root} does not."])

    def prepare(self) -> None:
        if self.is_prepared():
            return
        # Read-only is judged by the mode bits, because root, as in a container, could write there all the same.
        if self._local_root.exists() and not os.stat(self._local_root).st_mode & 0o222:
            raise InputError(f"{self.name} is not in {self._local_root}, which is read-only.")
        _adjust_downloader()
        for url, _, size in _archives(self._new_builder()):
            _announce_archive(url, size)
        try:
            with self._lock(), contextlib.redirect_stdout(sys.stderr):
                settings = tfds.download.DownloadConfig(try_download_gcs=False)
                self._new_builder().download_and_prepare(download_config=settings)
        except Exception as error:  # TFDS raises many kinds, and wraps some in others.
            lines = str(error).strip().splitlines() or [""]
            cause = f"{type(error).__name__}: {lines[0][:400]}"
            raise InputError(f"{self.name} could not be prepared ({cause}). {self._advice()}") from error
        if self._stored != self._local:
            remote.copy_folder(self._local, self._stored, _MARKER)

    @functools.cached_property
    def _splits(self) -> list[dict[str, Any]]:
        return json.loads((self._stored / _MARKER).read_text())["splits"]

    def identity(self) -> Any:
        sizes = sorted([split["name"], split.get("numBytes")] for split in self._splits)
        return [os.fspath(self._local.relative_to(self._local_root)), self.split_sizes(), sizes]

    def split_sizes(self) -> dict[str, int]:
        return {split["name"]: sum(map(int, split["shardLengths"])) for split in self._splits}

    @functools.cached_property
    def _prepared(self) -> Any:
        if not (self._local / _MARKER).exists():
            with self._lock():
                if not (self._local / _MARKER).exists():
                    with remote.publishing(self._local, _MARKER) as staging:
                        remote.copy_folder(self._stored, epath.Path(staging))
        return tfds.builder_from_directory(self._local)

    def class_names(self) -> tuple[str, ...]:
        return tuple(self._prepared.info.features[self._label_key].names)

    def image_shape(self) -> tuple[int | None, ...]:
        height, width, channels = self._prepared.info.features[self._image_key].shape
        return height, width, 1 if channels == 1 else 3

    def _batches(self, split: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rows = self._prepared.as_dataset(
            split=split, shuffle_files=False, read_config=tfds.ReadConfig(try_autocache=False)
        )
        rows = rows.map(lambda row: (row[self._image_key], row[self._label_key]))
        batch_size = 1 if None in self.image_shape() else 512  # Images of different sizes cannot be stacked.
        return rows.batch(batch_size).as_numpy_iterator()

    def value_ranges(self) -> ValueRanges:
        if self._value_ranges is None:
            is_8_bit = self._prepared.info.features[self._image_key].np_dtype == np.uint8
            images = (image for split in self.split_sizes() for batch, _ in self._batches(split) for image in batch)
            self._value_ranges = {} if is_8_bit else find_value_ranges(images)
        return self._value_ranges

    def load(self, split: str, shape: tuple[int, ...]) -> ImageSet:
        count = self.split_sizes()[split]
        pixels = pixel_store((count, *shape))
        labels = np.empty(count, np.int32)
        reader = ImageReader(self.value_ranges)
        start = 0
        for images, batch_labels in self._batches(split):
            part = slice(start, start + len(images))
            is_plain = images.dtype == np.uint8 and images.shape[-1] in (1, 3)
            pixels[part] = resized_batch(images, shape) if is_plain else [reader.read(one, shape) for one in images]
            labels[part] = batch_labels
            start = part.stop
        if start != count:
            raise InputError(f"{self._stored} has {start} rows in {split}, but its {_MARKER} says {count}")
        if labels.min() < 0:
            raise InputError(
                f"the {split} split of {self.name} has no labels; set config.data.test_split to one that has"
            )
        return ImageSet.whole(pixels, labels)
