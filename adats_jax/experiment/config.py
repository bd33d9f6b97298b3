"""Configs: finding and loading them, overriding their keys, and turning them into checked `Settings`."""

import dataclasses
import difflib
import math
import runpy
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adats_jax.calibrators.methods import METHODS
from adats_jax.errors import InputError
from adats_jax.experiment.backbones.families import FAMILIES
from adats_jax.experiment.datasets.corruptions import corruptions_of
from adats_jax.experiment.settings import POSITIVE, ModelSettings, Rule, Settings, one_of, some_of
from adats_jax.runtime.importing import is_import_path

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def find_config(name: str) -> Path:
    """A file, or a shipped config by name: `cifar100`, `cifar100.py` or `configs/cifar100.py`."""
    if Path(name).is_file():
        return Path(name)
    package = Path(__file__).parents[1]
    folder = package / "shipped_configs" if (package / "shipped_configs").is_dir() else package.parent / "configs"
    shipped = {path.stem: path for path in sorted(folder.glob("*.py"))}
    stem = name.removeprefix("configs/").removesuffix(".py")
    if stem not in shipped:
        raise InputError(f"there is no config file {name}; the shipped configs are {', '.join(shipped)}")
    return shipped[stem]


def load_config(name: str) -> ConfigDict:
    path = find_config(name)
    try:
        return runpy.run_path(str(path))["get_config"]()
    except (AttributeError, KeyError, NameError, SyntaxError, TypeError) as error:
        raise InputError(f"{path} must define a working get_config(): {type(error).__name__}: {error}") from error


def _unknown_key(prefix: str, key: str, known: Iterable[str]) -> InputError:
    known = list(known)
    guess = difflib.get_close_matches(key, known, n=1)
    hint = f"did you mean {prefix}.{guess[0]}?" if guess else f"{prefix} has: {', '.join(known)}"
    return InputError(f"there is no key {prefix}.{key}; {hint}")


def override(config: ConfigDict, dotted: str, value: Any) -> None:
    """Set a key from the command line. Text takes its key's type when the config is checked."""
    *groups, key = dotted.split(".")
    prefix = "config"
    for part in (*groups, key):
        if not isinstance(config, ConfigDict) or part not in config:
            raise _unknown_key(prefix, part, config if isinstance(config, ConfigDict) else ())
        holder = config
        config = config[part]
        prefix = f"{prefix}.{part}"
    with holder.ignore_type():
        holder[key] = value


def _from_text(kind: Any, text: str) -> Any:
    try:
        return _TRUTH[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        return text


def convert(kind: Any, value: Any, key: str) -> Any:
    """`value` as the type `kind`: a settings record, a tuple or a scalar, which may be annotated with a rule."""
    if typing.get_origin(kind) is typing.Annotated:
        plain_kind, rule = typing.get_args(kind)
        value = convert(plain_kind, value, key)
        rule.check(value, key)
        return value
    if dataclasses.is_dataclass(kind):
        if not isinstance(value, Mapping | ConfigDict):
            raise InputError(f"{key} is a group of keys; set them one by one")
        kinds = typing.get_type_hints(kind, include_extras=True)
        unknown = sorted(set(value) - set(kinds))
        if unknown:
            raise _unknown_key(key, unknown[0], kinds)
        fields = {name: convert(kinds[name], item, f"{key}.{name}") for name, item in value.items()}
        return kind(**fields)  # type: ignore[operator]
    if typing.get_origin(kind) is tuple:
        if isinstance(value, str):
            value = [item.strip(" '\"") for item in value.strip("()[] ").split(",") if item.strip()]
        items = value if isinstance(value, list | tuple | range) else [value]
        return tuple(convert(typing.get_args(kind)[0], item, key) for item in items)
    value = _from_text(kind, value) if isinstance(value, str) else value
    if kind is str and (value is None or isinstance(value, Path)):
        return str(value or "")
    if kind is float and type(value) is int:
        return float(value)
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        wanted = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}[kind]
        raise InputError(f"{key} must be {wanted}, not {value!r}")
    return value


def _check_model(model: ModelSettings) -> None:
    if model.weights and model.initial_weights:
        raise InputError(
            "config.model.weights uses a network as it is, and config.model.initial_weights trains it further; "
            "set only one of them"
        )
    if model.weights or model.initial_weights:  # The file says what the network is.
        expected = "left out beside model.weights or model.initial_weights"
        Rule(lambda name: not is_import_path(name), expected).check(model.name, "config.model.name")
    elif not model.name:
        raise InputError("this config trains nothing; give it --config.model.weights=FILE_OR_FOLDER")
    elif (architecture := model.architecture) is None:
        expected = "a name such as resnet50 or wrn28-10, or an import path such as my_package.models:MyNet"
        Rule(is_import_path, expected).check(model.name, "config.model.name")
    else:
        family = FAMILIES[architecture.family]
        POSITIVE.check(architecture.width, "config.model.width")
        Rule(family.has_depth, family.depths).check(architecture.depth, "config.model.depth")
        one_of(*family.stems).check(model.stem, "config.model.stem")


def to_settings(config: Any) -> Settings:
    """Check each key, and then the rules that join several."""
    settings = convert(Settings, config, "config")
    _check_model(settings.model)
    if settings.train.probe_head and not settings.model.initial_weights:
        raise InputError("config.train.probe_head needs config.model.initial_weights, whose features it is fitted to")
    # Import paths are not imported yet: a user's module may start JAX, which must first join its cluster.
    methods = settings.calibrate.methods
    known = dict.fromkeys([*METHODS, *filter(is_import_path, methods)])
    some_of(known, "; your own is named as my_package.methods:fit").check(methods, "config.calibrate.methods")
    if settings.calibrate.augmented and not any(name in METHODS and METHODS[name].takes_augmented for name in methods):
        raise InputError("config.calibrate.augmented needs adats or auto in config.calibrate.methods")
    if settings.evaluate.corruptions and settings.corrupted_family != "none":
        rule = some_of(corruptions_of(settings.corrupted_family))
        rule.check(settings.evaluate.corruptions, "config.evaluate.corruptions")
    return settings
