"""Adaptive temperature scaling: calibrated probabilities for any classifier.

The names in `__all__` are the public interface, with the few modules that docs/api.md lists. The rest is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from adats_jax.errors import CalibrationWarning, InputError
from adats_jax.runtime.gpu_memory import allocate_as_needed as _allocate_as_needed
from adats_jax.version import __version__  # noqa: F401  It is public, though no part of __all__.

if TYPE_CHECKING:
    from adats_jax import metrics
    from adats_jax.calibrators.calibrator import Calibrator, load
    from adats_jax.calibrators.fitting import fit, fit_seeds
    from adats_jax.calibrators.methods import register_method
    from adats_jax.comparison import compare
    from adats_jax.drift.monitoring.result import Drift
    from adats_jax.drift.tracking.tracker import Tracker
    from adats_jax.evaluation.evaluate import evaluate
    from adats_jax.inputs.top_logprobs import from_top_logprobs
    from adats_jax.report.plots.user_axes import plot_reliability

__all__ = [
    "CalibrationWarning",
    "Calibrator",
    "Drift",
    "InputError",
    "Tracker",
    "compare",
    "evaluate",
    "fit",
    "fit_seeds",
    "from_top_logprobs",
    "load",
    "metrics",
    "plot_reliability",
    "register_method",
]

# Imported on first use, so that `adats --help` does not wait for JAX.
_HOMES = {
    "Calibrator": "calibrators.calibrator",
    "Drift": "drift.monitoring.result",
    "Tracker": "drift.tracking.tracker",
    "compare": "comparison",
    "evaluate": "evaluation.evaluate",
    "fit": "calibrators.fitting",
    "fit_seeds": "calibrators.fitting",
    "from_top_logprobs": "inputs.top_logprobs",
    "load": "calibrators.calibrator",
    "plot_reliability": "report.plots.user_axes",
    "register_method": "calibrators.methods",
}

_allocate_as_needed()  # Every way into the package passes here, before any of our code can start JAX.


def calibrator_from_bytes(content: bytes) -> "Calibrator":
    """Pickles name this function, so it must never move. It is not for other use."""
    from adats_jax.calibrators.calibrator import Calibrator
    from adats_jax.calibrators.formats.adats import from_bytes

    return Calibrator(from_bytes(content, "the pickled calibrator"))


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return importlib.import_module("adats_jax.metrics")
    if name not in _HOMES:
        raise AttributeError(f"module 'adats_jax' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"adats_jax.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
