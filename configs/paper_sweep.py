"""The paper's grid: 48 jobs, and an ensemble of each group's seeds.

python -m adats_jax.main --config=configs/paper_sweep.py --list
python -m adats_jax.main --config=configs/paper_sweep.py --job=0
python -m adats_jax.main --config=configs/paper_sweep.py --gather

The paper does not say how many seeds it used.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.sweep = ConfigDict()
    config.sweep.configs = ("cifar10", "cifar100", "tiny_imagenet")
    config.sweep.backbones = ("resnet50", "wrn28-10")
    config.sweep.losses = ("cross_entropy", "brier")
    config.sweep.seeds = (0, 1, 2, 3)
    return config
