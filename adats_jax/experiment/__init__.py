"""Experiments: images, backbones, training, the stages and the paper's tables. `default_config` is public."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ml_collections import ConfigDict

__all__ = ["default_config"]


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
