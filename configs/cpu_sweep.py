"""A small grid for a CPU: cifar100_cpu.py on images of half the size, with two losses and two seeds.

python -m adats_jax.main --config=configs/cpu_sweep.py
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.sweep = ConfigDict()
    config.sweep.configs = ("cifar100_cpu",)
    config.sweep.backbones = ("wrn10-1",)
    config.sweep.losses = ("cross_entropy", "brier")
    config.sweep.seeds = (0, 1)
    config.overrides = (
        ("data.image_size", 16),
        ("data.calibration_rows", 2000),
        ("train.epochs", 12),
        ("train.crop_padding", 2),
        ("calibrate.augmented", False),
        ("evaluate.severities", (3,)),
    )
    return config
