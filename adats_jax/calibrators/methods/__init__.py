"""The table of methods. It imports nothing heavy, so that `--help` can list them."""

import dataclasses
import functools
import importlib
import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from adats_jax.errors import InputError, check_whole_number
from adats_jax.limits import DEFAULT_BINS, MAX_BINS
from adats_jax.runtime.importing import is_import_path, resolve

_MOST_LAYERS = 8


class Option(NamedTuple):
    """A setting that a method takes. It has the type of its default, and becomes a flag and a config key.

    A number must be positive and at most `largest`. A tuple holds the widths of layers, and each has that same range.
    """

    default: bool | int | float | tuple[int, ...]
    largest: int | float
    help: str
    may_be_zero: bool = False

    def check(self, value: Any, name: str) -> Any:
        """The value as the option's own type, or an `InputError` that gives its range."""
        if isinstance(self.default, bool):
            if value not in (True, False):
                raise InputError(f"{name} must be True or False, not {value!r}")
            return bool(value)
        if isinstance(self.default, tuple):
            widths = value if isinstance(value, list | tuple) else [value]
            if not 1 <= len(widths) <= _MOST_LAYERS:
                raise InputError(f"{name} must hold the widths of 1 to {_MOST_LAYERS} layers, not {value!r}")
            return tuple(check_whole_number(width, f"each of {name}", 1, int(self.largest)) for width in widths)
        if isinstance(self.default, int):
            return check_whole_number(value, name, 0 if self.may_be_zero else 1, int(self.largest))
        is_in_range = isinstance(value, numbers.Real) and 0 <= float(value) <= self.largest
        if not is_in_range or (value == 0 and not self.may_be_zero):
            wanted = "0 or a positive number" if self.may_be_zero else "a positive number"
            raise InputError(f"{name} must be {wanted} up to {self.largest:g}, not {value!r}")
        return float(value)


@dataclasses.dataclass(frozen=True)
class Method:
    """An entry of `METHODS`.

    Attributes:
        description: one line, for `--help`.
        module: the module that holds the method.
        function: its function from a list of `Task`s, and the options, to a `Fitted` for each.
        options: its options by name.
        needs_features: whether it refuses rows without features.
        takes_augmented: whether it learns from perturbed copies of the rows.
        takes_multilabel: whether it fits several labels a row.
        is_slow: whether it is too slow to fit again for each fold. `compare` then runs it only when it is named.
        takes_features: whether it reads features if it is given them. A tracker then reads them too.
        may_change_class: whether `adapt` and a tracker may change the predicted class, even if the fit found nothing
            to learn.
        only_if_named: whether `compare` leaves it out by default. It adds `vector` and `isotonic` for few classes.
        own_fit: the user's function, for a method from `register_method`.

    Examples:
        >>> list(METHODS["temperature-ece"].options)
        ['bins']
    """

    description: str
    module: str
    function: str
    options: Mapping[str, Option] = dataclasses.field(default_factory=dict)
    needs_features: bool = False
    takes_augmented: bool = False
    takes_multilabel: bool = False
    is_slow: bool = False
    takes_features: bool = False
    may_change_class: bool = False
    only_if_named: bool = False
    own_fit: Callable[..., Any] | None = None

    def load(self) -> Callable[..., Any]:
        """Import the method's function."""
        function = getattr(importlib.import_module(self.module), self.function)
        return function if self.own_fit is None else functools.partial(function, self.own_fit)


def _baseline(description: str, module: str, function: str) -> Method:
    return Method(description, f"{__name__}.baselines.{module}", function, only_if_named=True)


DEFAULT_METHOD = "auto"
ADATS_METHOD = "adats"
BASELINE_METHOD = "temperature"
VECTOR_METHOD = "vector"
AUGMENTED_SUFFIX = "+augmented"
ADAPTED_SUFFIX = "+adapted"
AS_PUBLISHED = "adats-paper-as-published"  # The name in tables of adats-paper with rescale=False.

_AUTO = Method(
    "corrects the logits, from the classes, neighbours and columns of a row; its class may change",
    f"{__name__}.adaptive.auto",
    "fit_auto",
    takes_features=True,
    takes_augmented=True,
    takes_multilabel=True,
    may_change_class=True,
)
METHODS = {
    "temperature": Method(
        "one temperature, minimising NLL", f"{__name__}.temperature", "fit_by_nll", takes_multilabel=True
    ),
    "temperature-ece": Method(
        "one temperature, by a grid search on ECE",
        f"{__name__}.temperature",
        "fit_by_ece",
        {"bins": Option(DEFAULT_BINS, MAX_BINS, "bins in the ECE")},
    ),
    "adats-paper": Method(
        "the paper's algorithm: a VAE over the features gives each row a temperature",
        f"{__name__}.adats_paper",
        "fit_paper",
        {
            "epochs": Option(50, 100_000, "passes over the rows"),
            "learning_rate": Option(1e-3, 1e30, "Adam's rate"),
            "batch_size": Option(128, 65_536, "rows in a step"),
            # The sizes are those of the authors' release.
            "latent": Option(16, 1024, "dimensions of the latent"),
            "hidden": Option((1024, 512, 512), 8192, "widths of the encoder's hidden layers, and of the decoder's"),
            "head_hidden": Option((128, 128), 8192, "widths of the hidden layers that give the temperature"),
            "elbo_weight": Option(1.0, 1e6, "the weight of the ELBO in the loss", may_be_zero=True),
            "rescale": Option(True, 1, "end by fitting one factor on all temperatures; the paper does not"),
        },
        needs_features=True,
        is_slow=True,
    ),
    "adats": Method(
        "one temperature per row, from the classes and neighbours around it",
        f"{__name__}.adaptive.auto",
        "fit_adats",
        takes_features=True,
        takes_augmented=True,
        takes_multilabel=True,
    ),
    "auto": _AUTO,
    "adats-fused": dataclasses.replace(_AUTO, description="another name for auto", only_if_named=True),
    "vector": _baseline("baseline: vector scaling, or Platt's for two classes", "linear", "fit_vector"),
    "dirichlet": _baseline("baseline: Dirichlet calibration", "linear", "fit_dirichlet"),
    "isotonic": _baseline("baseline: isotonic regression for each class", "isotonic", "fit_isotonic"),
    "ets": _baseline("baseline: ensemble temperature scaling", "ensemble_temperature", "fit_ensemble"),
    "pts": _baseline("baseline: parameterised temperature scaling", "parameterised_temperature", "fit_parameterised"),
}
_RESERVED = frozenset([*METHODS, AS_PUBLISHED, "none", "novelty"])  # The last three name rows of tables.


def _own_method(name: str, fit: Any, only_if_named: bool) -> Method:
    try:
        inspect.signature(fit).bind("logits", "labels", "features")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a function of (logits, labels, features): {error}") from error
    return Method("your own", f"{__name__}.own", "fit_own", only_if_named=only_if_named, own_fit=fit)


def register_method(name: str, fit: Callable[..., Callable[..., Any]]) -> None:
    """Add your own method to `fit`, `compare` and configs. docs/extending.md has the whole contract.

    It is fitted on all calibration rows, and again without each of five folds, which gives its sets and thresholds.

    Args:
        name: of letters, digits, `-`, `_` and `.`. Using a name of your own again replaces that method.
        fit: a function of NumPy `(logits, labels, features)`, where `features` may be None. It returns either a
            function of `(logits, features)` that gives probabilities, or a `Scaler`. Only with a `Scaler` can the
            calibrator be saved.

    Examples:
        >>> import adats_jax as adats
        >>> from scipy.special import softmax
        >>> register_method("halved", lambda logits, labels, features: lambda logits, _: softmax(logits / 2, axis=1))
        >>> adats.fit(logits, labels, method="halved").predict_proba([2.0, 0, 0, 0]).round(2)
        array([0.48, 0.17, 0.17, 0.17], dtype=float32)
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"a method's name is made of letters, digits, -, _ and ., and {name!r} is not")
    if name in _RESERVED:
        raise InputError(f"the name {name!r} is taken by adats-jax; choose another")
    METHODS[name] = _own_method(name, fit, only_if_named=False)


def may_change_class(method: str) -> bool:
    """Whether a method may change the predicted class. One that only a calibrator's file knows may not."""
    return method in METHODS and METHODS[method].may_change_class


def find_method(name: Any) -> Method:
    """The method of this name. An import path, such as my_package.methods:fit, names a user's own function."""
    if is_import_path(name):
        return _own_method(name, resolve(name), only_if_named=True)
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(
            f"there is no method {name!r}; the methods are {', '.join(METHODS)}, or your own as package:function"
        )
    return METHODS[name]


def check_options(method: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a fit, with their defaults filled in."""
    entry = find_method(method)
    unknown = [name for name in given if name not in entry.options]
    if unknown:
        known = ", ".join(entry.options) or "none"
        raise InputError(f"{method} has no option {unknown[0]!r}; its options are: {known}")
    return {name: option.check(given.get(name, option.default), name) for name, option in entry.options.items()}
