"""A model and a method from outside the package, trained with focal loss, against the baselines.

python -m adats_jax.main --config=examples/own_research/config.py --workdir=runs/own_research
"""

from ml_collections import ConfigDict

from adats_jax.experiment import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "glyphs"
    config.model.name = "examples.own_research.models:SmallNet"
    config.train.loss = "focal"
    config.train.epochs = 10
    config.train.crop_padding = 0
    config.train.flip = False
    config.calibrate.methods = ("vector", "adats", "examples.own_research.methods:fit_by_norm")
    config.evaluate.severities = (1, 3, 5)
    return config
