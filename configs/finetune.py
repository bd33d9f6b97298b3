"""From your own folder of images, with a folder for each class, to a calibrated classifier and its report.

python -m adats_jax.main --config=configs/finetune.py --config.data.name=./photos

It fine-tunes an ImageNet ResNet-18. docs/experiments.md shows how to use the result.
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = ""  # It must be given.
    config.model.initial_weights = "timm/resnet18.a1_in1k"
    config.train.optimiser = "adamw"
    config.train.probe_head = True
    config.train.learning_rate = 1e-3
    config.train.weight_decay = 0.05
    config.train.schedule = "cosine"
    config.train.warmup = 0.1
    config.train.epochs = 5
    config.train.batch_size = 16  # So that a few hundred images still make a hundred steps.
    config.calibrate.methods = ("temperature", "adats", "auto")
    config.evaluate.corrupted = "none"
    return config
