"""The whole pipeline on scikit-learn's digits: no download, and too few test images to compare methods.

python -m adats_jax.main --config=configs/digits.py
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "digits"
    # Few training images, so that the classifier makes mistakes to learn from.
    config.data.train_rows = 128
    config.data.calibration_rows = 1000
    config.model.name = "wrn10-1"
    config.train.epochs = 40
    config.train.batch_size = 32
    config.train.milestones = (0.7, 0.9)
    config.train.crop_padding = 0
    config.train.flip = False
    config.calibrate.augmented = True
    config.evaluate.adapted = True
    return config
