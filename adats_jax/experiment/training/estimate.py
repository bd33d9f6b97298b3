"""How long training will take on a CPU, said before it starts. A run of many days must be asked for."""

import logging
import time

import jax
import jax.numpy as jnp

from adats_jax.errors import InputError
from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.backbones.families import FAMILIES
from adats_jax.experiment.networks import NetworkSources
from adats_jax.experiment.settings import Settings
from adats_jax.experiment.tables.published import PAPER_DATASETS

_WORTH_SAYING_SECONDS = 3600  # A shorter run needs no warning.
_WORTH_TIMING_FLOPS = 1e13  # For less work than this, the CPU's speed is not even measured.
_logger = logging.getLogger(__name__)


def matmul_peak(size: int = 1024, repeats: int = 20, dtype: str = "float32") -> float:
    """The best FLOP/s of a square matrix product on one device."""
    matrix = jnp.ones((size, size), dtype)
    multiply = jax.jit(jnp.matmul)
    best = float("inf")
    for _ in range(repeats + 1):
        start = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def announce(settings: Settings, backbone: Backbone, rows: int, backbones: int) -> None:
    """Warn if training on this CPU will take long, and raise if it would take more than `run.max_cpu_hours`."""
    if jax.default_backend() != "cpu":
        return
    flops = backbone.training_flops * rows * settings.train.epochs * backbones
    if flops < _WORTH_TIMING_FLOPS:
        return
    family = FAMILIES["resnet" if backbone.architecture is None else backbone.architecture.family]
    seconds = flops / (family.share_of_cpu_peak * matmul_peak() * jax.process_count())
    is_too_long = 0 < 3600 * settings.run.max_cpu_hours < seconds
    if seconds < _WORTH_SAYING_SECONDS and not is_too_long:
        return
    duration = f"{seconds / 86400:.0f} days" if seconds > 2 * 86400 else f"{seconds / 3600:.1f} hours"
    estimate = (
        f"No accelerator was found. Training {backbone.label} on {rows:,} images for {settings.train.epochs} epochs is "
        f"{flops:.1e} FLOP: about {duration} on this CPU."
    )
    if is_too_long:
        raise InputError(
            f"{estimate} configs/cifar100_finetune.py suits a laptop. "
            "To start this run all the same, add --config.run.max_cpu_hours=0"
        )
    _logger.warning("%s A smaller config.model.input_size or config.train.epochs is faster.", estimate)


def announce_before_download(settings: Settings, networks: NetworkSources) -> bool:
    """Call `announce` before the data is there, if it is one of the paper's datasets, whose sizes are known.

    Returns whether it did.
    """
    known = PAPER_DATASETS.get(settings.data.name)
    if known is None or settings.model.weights:
        return False
    side = settings.data.image_size or known.image_size
    rows = settings.data.train_rows or known.train_rows - settings.data.calibration_rows
    backbone = networks.backbone(settings, (side, side, 3), known.classes, next(iter(networks.files), None))
    announce(settings, backbone, rows, len(settings.seeds))
    return True
