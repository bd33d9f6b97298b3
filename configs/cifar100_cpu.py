"""A narrow WRN on 10,000 CIFAR-100 images: about 15 minutes on two cores.

python -m adats_jax.main --config=configs/cifar100_cpu.py

docs/results.md has its table.
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "cifar100"
    config.data.train_rows = 10_000
    config.data.calibration_rows = 5000
    config.data.mean = (0.507, 0.487, 0.441)
    config.data.std = (0.267, 0.256, 0.276)
    config.model.name = "wrn10-1"
    config.train.epochs = 18
    config.train.batch_size = 64
    config.train.milestones = (0.7, 0.9)
    config.calibrate.augmented = True
    config.evaluate.corrupted = "synthetic"
    config.evaluate.severities = (1, 3, 5)
    config.evaluate.adapted = True
    return config
