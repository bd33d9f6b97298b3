"""The paper's Tiny-ImageNet recipe, for an accelerator. Add --config.model.name=wrn28-10 for its other backbone.

python -m adats_jax.main --config=configs/tiny_imagenet.py

The paper reports 55.3% accuracy and an ECE of 8.92%, which AdaTS takes to 4.51%. This run has not been made.
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "tiny_imagenet"
    config.data.calibration_rows = 5000
    config.data.mean = (0.485, 0.456, 0.406)
    config.data.std = (0.229, 0.224, 0.225)
    config.model.name = "resnet50"
    config.train.epochs = 100
    config.train.milestones = (43 / 100, 72 / 100)
    config.calibrate.paper_rescale = False  # The algorithm as published.
    config.evaluate.adapted = True
    return config
