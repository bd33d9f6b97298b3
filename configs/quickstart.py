"""The whole pipeline in under two minutes on two cores. Its images are generated from a seed, so nothing is downloaded.

python -m adats_jax.main --config=configs/quickstart.py
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "glyphs"
    # It trains until it knows its few images by heart, and so becomes overconfident, as large networks do.
    config.data.train_rows = 800
    config.data.calibration_rows = 3000
    config.model.name = "wrn10-1"
    config.train.epochs = 30
    config.train.batch_size = 32
    config.train.milestones = (0.7, 0.9)
    config.train.crop_padding = 0
    config.train.flip = False
    config.calibrate.methods = ("temperature", "adats-paper", "adats", "auto")
    config.evaluate.severities = (1, 3, 5)
    config.evaluate.adapted = True
    return config
