"""The table of methods. It imports nothing heavy, so that `--help` can list them."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from adats_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Method:
    """`function` in `module` takes a list of `Task`s, and the options, and returns a `Fitted` for each."""

    description: str
    module: str
    function: str
    options: tuple[str, ...] = ()
    needs_features: bool = False
    takes_augmented: bool = False
    revision: int = 1  # Raise it when the fit changes, so that experiments fit again.

    def load(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(self.module), self.function)


DEFAULT_METHOD = "adats"
BASELINE_METHOD = "temperature"
AUGMENTED_SUFFIX = "+augmented"

METHODS = {
    "temperature": Method("one temperature, minimising NLL", "adats_jax.calibrators.methods.temperature", "fit_by_nll"),
    "temperature-ece": Method(
        "one temperature, by a grid search on ECE", "adats_jax.calibrators.methods.temperature", "fit_by_ece", ("bins",)
    ),
    "adats-paper": Method(
        "the paper's algorithm, unchanged",
        "adats_jax.calibrators.methods.paper.fitting",
        "fit_paper",
        ("epochs", "learning_rate", "batch_size"),
        needs_features=True,
    ),
    "adats": Method(
        "one temperature per row, cross-fitted",
        "adats_jax.calibrators.methods.adaptive.crossfit",
        "fit_adats",
        takes_augmented=True,
    ),
    "adats-fused": Method(
        "as adats, and the features also correct the logits",
        "adats_jax.calibrators.methods.adaptive.crossfit",
        "fit_fused",
        takes_augmented=True,
    ),
}


def find_method(name: Any) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(f"there is no method {name!r}; the methods are {', '.join(METHODS)}")
    return METHODS[name]
