"""The paper's tables and figures for CIFAR-10 networks that are already trained: one file, or a folder of them.

python -m adats_jax.main --config=configs/cifar10_pretrained.py --config.model.weights=FILE_OR_FOLDER

docs/experiments.md says where to get such weights, and docs/results.md has the results for four ResNets.
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "cifar10"
    # Published networks have seen the whole training split, so half the test split is calibrated on.
    config.data.calibration_from = "test"
    # Those of akamaster/pytorch_resnet_cifar10. Other weights need the values that they were trained with.
    config.data.mean = (0.485, 0.456, 0.406)
    config.data.std = (0.229, 0.224, 0.225)
    config.model.name = ""  # Nothing is trained, so model.weights must be given.
    config.model.precision = "float32"  # bfloat16 would change a few predictions, and so the published errors.
    config.evaluate.adapted = True
    config.evaluate.corrupted = "available"
    config.evaluate.corrupted_images = 40_000  # With these, four CIFAR ResNets take under 20 minutes on two cores.
    return config
