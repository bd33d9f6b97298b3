"""A fine-tuned network and its calibrator, in a folder of their own that classifies new images."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from PIL import Image

from adats_jax.calibrators.calibrator import Calibrator, load
from adats_jax.calibrators.formats.adats import to_bytes
from adats_jax.errors import InputError, check_version
from adats_jax.experiment import remote
from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.backbones.flax_modules import Variables
from adats_jax.experiment.backbones.initial_weights import find_initial_weights
from adats_jax.experiment.backbones.pretrained import load_torch_weights, torch_arrays
from adats_jax.experiment.backbones.variants import CONFIG_FILE, WEIGHTS_FILE
from adats_jax.experiment.datasets.depth import ValueRange, ValueRanges
from adats_jax.experiment.datasets.reader import ImageReader
from adats_jax.experiment.settings import DataSettings, ModelSettings
from adats_jax.runtime.chunks import pad_rows, row_slices

VERSION = 1
_CALIBRATOR_FILE = "calibrator.adats"
_BATCH = 16  # Every batch is padded to this, so that one program serves them all.
_RANGES_IF_UNSTATED = {"integer": (0, 65535)}  # A network that states none expects the high byte.
Images = Image.Image | str | os.PathLike[str] | Iterable[Image.Image | str | os.PathLike[str]]


def check_replaceable(folder: epath.Path) -> None:
    """Raise if writing a classifier to `folder` would replace a file that no earlier run wrote."""
    config = folder / CONFIG_FILE
    if remote.exists(config) and b'"adats"' in config.read_bytes():
        return
    for name in (CONFIG_FILE, WEIGHTS_FILE, _CALIBRATOR_FILE):
        if remote.exists(folder / name):
            raise InputError(f"this run would replace {folder / name}, which no run wrote; give it another --workdir")


def _interpolation(backbone: Backbone) -> str:
    """timm's name for the filter that brought images to the network's size: the backbone's, or else the reader's."""
    return "bilinear" if backbone.image_shape[:2] == backbone.input_shape[:2] else "bicubic"


def write_classifier(
    folder: epath.Path,
    backbone: Backbone,
    variables: Variables,
    class_names: tuple[str, ...],
    calibrator: Calibrator,
    value_ranges: ValueRanges | None = None,
) -> None:
    """Write a network and its calibrator to `folder`, and leave any other files there alone.

    The network is in timm's layout, so PyTorch reads it too.
    """
    assert backbone.architecture is not None
    height, width, channels = backbone.input_shape
    config = {
        "architecture": backbone.label,
        "num_classes": len(class_names),
        "label_names": class_names,
        "pretrained_cfg": {
            "input_size": [channels, height, width],
            "mean": np.resize(backbone.mean, channels).tolist(),
            "std": np.resize(backbone.std, channels).tolist(),
            "interpolation": _interpolation(backbone),
            "crop_pct": 1.0,
            "num_classes": len(class_names),
        },
        "adats": {"version": VERSION, "image_shape": backbone.image_shape, "value_ranges": value_ranges or {}},
    }
    # The config is blanked first and written last. Meanwhile the folder does not load, so a network is never paired
    # with another's calibrator.
    remote.write_json(folder / CONFIG_FILE, {"adats": {"version": VERSION}})
    remote.write_file(folder / WEIGHTS_FILE, safetensors.numpy.save(torch_arrays(variables, backbone.architecture)))
    remote.write_file(folder / _CALIBRATOR_FILE, to_bytes(calibrator.state))
    remote.write_json(folder / CONFIG_FILE, config)


@functools.partial(jax.jit, static_argnames="backbone")
def _forward(backbone: Backbone, variables: Variables, images: Any) -> Any:
    features, logits, _ = backbone.apply(variables, images, training=False)
    return logits, features


@dataclasses.dataclass(frozen=True)
class ImageClassifier:
    """A fine-tuned network with its calibrator, as `load_classifier` returns it."""

    class_names: tuple[str, ...]
    calibrator: Calibrator
    backbone: Backbone = dataclasses.field(repr=False)
    variables: Variables = dataclasses.field(repr=False)
    value_ranges: ValueRanges = dataclasses.field(repr=False)

    def outputs(self, images: Images) -> tuple[np.ndarray, np.ndarray]:
        """The logits and the features of image files or PIL images, which any call of `calibrator` takes."""
        files = [images] if isinstance(images, Image.Image | str | os.PathLike) else list(images)
        if not files:
            raise InputError("there are no images to classify; give an image file, or a list of them")
        for file in files:
            if not isinstance(file, Image.Image | str | os.PathLike):
                raise InputError(f"an image is a file's path or a PIL image, and not {type(file).__name__}")
        reader = ImageReader(lambda: self.value_ranges)
        logits = []
        features = []
        for part in row_slices(len(files), _BATCH):
            pixels = np.stack([reader.read(file, self.backbone.image_shape) for file in files[part]])
            batch_logits, batch_features = _forward(self.backbone, self.variables, pad_rows(pixels, _BATCH))
            logits.append(np.asarray(batch_logits)[: len(pixels)])
            features.append(np.asarray(batch_features)[: len(pixels)])
        return np.concatenate(logits), np.concatenate(features)

    def predict_proba(self, images: Images) -> np.ndarray:
        """Calibrated probabilities: a row for each image, and a column for each of `class_names`."""
        return np.asarray(self.calibrator.predict_proba(*self.outputs(images)))


def read_classifier(folder: Path) -> ImageClassifier:
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        check_version(config["adats"]["version"], VERSION, folder)
        class_names = tuple(config["label_names"])
        shape = tuple(config["adats"]["image_shape"])
        stored_ranges = config["adats"].get("value_ranges", _RANGES_IF_UNSTATED)
        value_ranges = {kind: ValueRange(*ends) for kind, ends in stored_ranges.items()}
    except (OSError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder} is not the classifier/ folder of a run that fine-tuned ({error!r})") from error
    weights = find_initial_weights(str(folder), DataSettings())
    backbone = Backbone(
        model=ModelSettings(precision="float32"),
        image_shape=shape,
        num_classes=len(class_names),
        mean=weights.preprocessing.mean,
        std=weights.preprocessing.std,
        from_file=weights.architecture,
        input_size=weights.preprocessing.size,
    )
    variables = jax.device_put(load_torch_weights(backbone, weights.path))
    return ImageClassifier(class_names, load(folder / _CALIBRATOR_FILE), backbone, variables, value_ranges)
