"""Experiments: images, backbones, training, the stages and the paper's tables. Two names are public."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from adats_jax.experiment.classifier import ImageClassifier

__all__ = ["default_config", "load_classifier"]


def default_config() -> "ConfigDict":
    """Every config key, at its default.

    Returns:
        A locked config, so that a mistyped key is an error.

    Examples:
        >>> config = default_config()
        >>> config.train.epochs = 10
        >>> config.model.name
        'resnet50'
    """
    import dataclasses

    from adats_jax.experiment.extras import require_experiments
    from adats_jax.experiment.settings import Settings

    require_experiments()
    from ml_collections import ConfigDict

    return ConfigDict(dataclasses.asdict(Settings()), type_safe=False).lock()


def load_classifier(folder: str | os.PathLike[str]) -> "ImageClassifier":
    """The network that a run fine-tuned, with its calibrator.

    Args:
        folder: the `classifier` folder of the run's workdir, or a copy of it.

    Returns:
        A classifier with `class_names`, `predict_proba(image_files)`, `outputs(image_files)` and `calibrator`.

    Examples:
        >>> classifier = load_classifier("runs/finetune/classifier")
        >>> classifier.class_names
        ('cat', 'dog')
        >>> classifier.predict_proba(["new.jpg"]).shape
        (1, 2)
    """
    from adats_jax.experiment.extras import require_experiments

    require_experiments()
    from adats_jax.experiment.classifier import read_classifier

    return read_classifier(Path(folder).expanduser())
