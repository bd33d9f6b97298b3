"""The packages that only experiments need."""

import functools
import importlib.util
import os
from typing import Any

from adats_jax.errors import InputError

_EXPERIMENT_MODULES = (
    "clu",
    "etils",
    "filelock",
    "ml_collections",
    "orbax",
    "tensorflow",
    "tensorflow_datasets",
    "tqdm",
)


def require_experiments() -> None:
    missing = [name for name in _EXPERIMENT_MODULES if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(
            f"experiments need the extra adats-jax[experiments] (missing: {', '.join(missing)}); "
            "in a checkout, run: pip install '.[experiments]'"
        )


@functools.cache
def tensorflow() -> Any:
    """TensorFlow, quiet and kept off the accelerators, whose memory it would otherwise take."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    import tensorflow as tf

    for kind in ("GPU", "TPU"):
        tf.config.set_visible_devices([], kind)
    return tf
