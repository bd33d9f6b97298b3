"""The table of methods. It imports nothing heavy, so that `--help` can list them."""

import dataclasses
import importlib
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from adats_jax.errors import InputError, check_whole_number
from adats_jax.limits import DEFAULT_BINS, MAX_BINS


class Option(NamedTuple):
    """A positive number that a method takes. It has the type of its default, and becomes a flag and a config key."""

    default: int | float
    largest: int | float
    help: str

    def check(self, value: Any, name: str) -> int | float:
        if isinstance(self.default, int):
            return check_whole_number(value, name, 1, int(self.largest))
        if not isinstance(value, numbers.Real) or not 0 < float(value) <= self.largest:
            raise InputError(f"{name} must be a positive number up to {self.largest:g}, not {value!r}")
        return float(value)


@dataclasses.dataclass(frozen=True)
class Method:
    """An entry of `METHODS`.

    Attributes:
        description: one line, for `--help`.
        module: the module that holds the method.
        function: its function from a list of `Task`s, and the options, to a `Fitted` for each.
        options: its options by name. Bare names are passed on unchecked, and only from Python.
        needs_features: whether it refuses rows without features.
        takes_augmented: whether it learns from perturbed copies of the rows.
        revision: raise it when the fit changes, so that experiments fit again.
        takes_multilabel: whether it fits several labels a row.
        is_slow: whether `compare` runs it only when asked to.
        takes_features: whether it reads features if it is given them.
        may_change_class: whether it may change the predicted class. A tracker has these two freedoms even if the fit
            did without them.

    Examples:
        >>> list(METHODS["adats-paper"].options)
        ['epochs', 'learning_rate', 'batch_size']
    """

    description: str
    module: str
    function: str
    options: Mapping[str, Option] | tuple[str, ...] = ()
    needs_features: bool = False
    takes_augmented: bool = False
    revision: int = 1
    takes_multilabel: bool = False
    is_slow: bool = False
    takes_features: bool = False
    may_change_class: bool = False

    @property
    def described_options(self) -> Mapping[str, Option]:
        return self.options if isinstance(self.options, Mapping) else {}

    def load(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(self.module), self.function)


DEFAULT_METHOD = "adats"
BASELINE_METHOD = "temperature"
AUGMENTED_SUFFIX = "+augmented"
ADAPTED_SUFFIX = "+adapted"

METHODS = {
    "temperature": Method(
        "one temperature, minimising NLL", f"{__name__}.temperature", "fit_by_nll", revision=3, takes_multilabel=True
    ),
    "temperature-ece": Method(
        "one temperature, by a grid search on ECE",
        f"{__name__}.temperature",
        "fit_by_ece",
        {"bins": Option(DEFAULT_BINS, MAX_BINS, "bins in the ECE")},
        revision=3,
    ),
    "adats-paper": Method(
        "the paper's algorithm, unchanged",
        f"{__name__}.paper.fitting",
        "fit_paper",
        {
            "epochs": Option(50, 100_000, "passes over the rows"),
            "learning_rate": Option(1e-3, 1e30, "Adam's rate"),
            "batch_size": Option(128, 65_536, "rows in a step"),
        },
        needs_features=True,
        revision=3,
        is_slow=True,
    ),
    "adats": Method(
        "one temperature per row, from the classes and neighbours around it",
        f"{__name__}.adaptive.crossfit",
        "fit_adats",
        takes_features=True,
        takes_augmented=True,
        revision=3,
        takes_multilabel=True,
    ),
    "adats-fused": Method(
        "the same predictors correct the logits, so a class may change",
        f"{__name__}.adaptive.crossfit",
        "fit_fused",
        takes_features=True,
        may_change_class=True,
        takes_augmented=True,
        revision=3,
        takes_multilabel=True,
    ),
}


def find_method(name: Any) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(f"there is no method {name!r}; the methods are {', '.join(METHODS)}")
    return METHODS[name]


def check_options(method: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a fit, with their defaults filled in."""
    entry = find_method(method)
    for name in given.keys() - set(entry.options):
        raise InputError(f"{method} has no option {name!r}; its options are: {', '.join(entry.options) or 'none'}")
    described = entry.described_options.items()
    return {**given, **{name: option.check(given.get(name, option.default), name) for name, option in described}}
