"""The paper's CIFAR-10 recipe, for an accelerator. Add --config.model.name=wrn28-10 for its other backbone.

python -m adats_jax.main --config=configs/cifar10.py

The paper reports 93.1% accuracy and an ECE of 3.75%, which AdaTS takes to 1.13%. This run has not been made.
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "cifar10"
    config.data.calibration_rows = 5000
    config.data.mean = (0.491, 0.482, 0.447)
    config.data.std = (0.247, 0.243, 0.262)
    config.model.name = "resnet50"
    config.train.epochs = 350
    config.train.milestones = (150 / 350, 250 / 350)
    config.calibrate.paper_rescale = False  # The algorithm as published.
    config.evaluate.extra_sets = ("cifar10_1/v6",)
    config.evaluate.adapted = True
    return config
