"""The paper's CIFAR-100 recipe, for an accelerator. Add --config.model.name=wrn28-10 for its other backbone.

python -m adats_jax.main --config=configs/cifar100.py

The paper reports 77.9% accuracy and an ECE of 9.39%, which AdaTS takes to 3.30%. This run has not been made.
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "cifar100"
    config.data.calibration_rows = 5000
    config.data.mean = (0.507, 0.487, 0.441)
    config.data.std = (0.267, 0.256, 0.276)
    config.model.name = "resnet50"
    config.train.epochs = 350
    config.train.milestones = (150 / 350, 250 / 350)
    config.calibrate.paper_rescale = False  # The algorithm as published.
    config.evaluate.adapted = True
    return config
