"""The paper's tables and figures for CIFAR-100 networks that are already trained: one file, or a folder of them.

python -m adats_jax.main --config=configs/cifar100_pretrained.py --config.model.weights=FILE_OR_FOLDER

The ResNet-56 of chenyaofo/pytorch-cifar-models gets its published accuracy of 72.63%, which is an error of 27.37%.
docs/experiments.md says how to convert such weights, and docs/results.md has the results.
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "cifar100"
    # Published networks have seen the whole training split, so half the test split is calibrated on.
    config.data.calibration_from = "test"
    # Those of chenyaofo/pytorch-cifar-models. Other weights need the values that they were trained with.
    config.data.mean = (0.507, 0.4865, 0.4409)
    config.data.std = (0.2673, 0.2564, 0.2761)
    config.model.name = ""  # Nothing is trained, so model.weights must be given.
    config.model.precision = "float32"  # bfloat16 would change a few predictions, and so the published accuracy.
    config.calibrate.paper_rescale = False  # The algorithm as published.
    config.evaluate.adapted = True
    config.evaluate.corrupted = "available"
    config.evaluate.corrupted_images = 20_000  # A limit, so that the run suits a laptop.
    return config
