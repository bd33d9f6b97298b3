"""Metrics in pure `jax.numpy`, usable under `jit` and `vmap`, and on sharded rows.

Each takes an optional boolean `mask` that is False for padded rows, and optional `weights`. `bins` must be static.
Nothing here checks its input; `adats_jax.evaluate` does.
"""

from adats_jax.metrics.binary import auroc, average_precision, calibration_slope, observed_to_expected, positive_ece
from adats_jax.metrics.bins import ReliabilityBins
from adats_jax.metrics.calibration import (
    ada_ece,
    classwise_ece,
    contributions,
    ece,
    max_calibration_error,
    reliability_bins,
    smooth_ece,
)
from adats_jax.metrics.proper_scores import PROBABILITY_FLOOR, accuracy, brier, nll
from adats_jax.metrics.rejection import aurra_confidence, aurra_dempster_shafer, aurra_entropy

__all__ = [
    "PROBABILITY_FLOOR",
    "ReliabilityBins",
    "accuracy",
    "ada_ece",
    "auroc",
    "aurra_confidence",
    "aurra_dempster_shafer",
    "aurra_entropy",
    "average_precision",
    "brier",
    "calibration_slope",
    "classwise_ece",
    "contributions",
    "ece",
    "max_calibration_error",
    "nll",
    "observed_to_expected",
    "positive_ece",
    "reliability_bins",
    "smooth_ece",
]
