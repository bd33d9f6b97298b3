"""The values that each config key may take. They are checked before any work starts."""

import operator
from collections.abc import Callable, Collection
from typing import Any

from adats_jax.calibrators.methods import METHODS
from adats_jax.errors import InputError
from adats_jax.experiment.backbones.families import FAMILIES, parse_name
from adats_jax.experiment.datasets.corruptions import CIFAR_C, SYNTHETIC
from adats_jax.experiment.settings import LOSSES, OPTION_KEYS, SEVERITIES, ModelSettings, Settings
from adats_jax.limits import MAX_BINS, MAX_SEED
from adats_jax.runtime.importing import is_import_path

_Rule = tuple[Callable[[Any], Any], str]  # A test of a value, and the words that follow "must be" if it fails.
_PUBLISHED_CORRUPTIONS = {"cifar10": "cifar10_corrupted", "cifar100": "cifar100_corrupted"}
_LARGEST_INPUT = 2048
_POSITIVE: _Rule = (lambda value: value > 0, "above 0")
_NOT_NEGATIVE: _Rule = (lambda value: value >= 0, "0 or more")


def _one_of(choices: Collection[Any]) -> _Rule:
    return (lambda value: value in choices), f"one of {', '.join(map(str, choices))}"


def _some_of(choices: Collection[Any]) -> _Rule:
    def holds(values: tuple) -> bool:
        return bool(values) and len(set(values)) == len(values) and set(values) <= set(choices)

    return holds, f"one or more of {', '.join(map(str, choices))}, each once"


_RULES: dict[str, _Rule] = {
    "seeds": (
        lambda seeds: seeds and len(set(seeds)) == len(seeds) and all(0 <= seed <= MAX_SEED for seed in seeds),
        "one or more different seeds, none negative",
    ),
    "data.name": (bool, "the name of a dataset, or a folder of images such as ./photos"),
    "data.calibration_from": _one_of(("train", "test")),
    "data.mean": (lambda values: len(values) in (1, 3), "one value, or one for each of 3 channels"),
    "data.std": (lambda values: len(values) in (1, 3) and min(values) > 0, "one or three values above 0"),
    "model.precision": _one_of(("auto", "float32", "bfloat16")),
    "model.input_size": (lambda value: 0 <= value <= _LARGEST_INPUT, f"from 0 to {_LARGEST_INPUT} pixels"),
    "train.loss": _one_of(LOSSES),
    "train.optimiser": _one_of(("sgd", "adamw")),
    "train.schedule": _one_of(("milestones", "cosine")),
    "train.warmup": (lambda value: 0 <= value < 1, "a share of the run, at least 0 and below 1"),
    "train.milestones": (lambda values: all(0 < value <= 1 for value in values), "shares of the run, from 0 to 1"),
    "train.momentum": (lambda value: 0 <= value < 1, "at least 0 and below 1"),
    "train.label_smoothing": (lambda value: 0 <= value < 1, "at least 0 and below 1"),
    "evaluate.bins": (lambda value: 1 <= value <= MAX_BINS, f"from 1 to {MAX_BINS}"),
    "evaluate.corrupted": _one_of(("auto", "available", "none", "synthetic", *_PUBLISHED_CORRUPTIONS.values())),
    "evaluate.severities": _some_of(SEVERITIES),
    "evaluate.extra_sets": (lambda names: len(set(names)) == len(names), "different datasets"),
    **dict.fromkeys(("train.epochs", "train.batch_size", "train.learning_rate"), _POSITIVE),
    "calibrate.augmented_copies": _POSITIVE,
    "calibrate.repeats": _POSITIVE,
    "run.max_cpu_hours": _NOT_NEGATIVE,
    "evaluate.corrupted_images": _NOT_NEGATIVE,
    **dict.fromkeys(("train.clip_norm", "train.focal_gamma", "run.steps_per_dispatch"), _NOT_NEGATIVE),
    **dict.fromkeys(("data.image_size", "data.train_rows", "data.test_rows", "data.calibration_rows"), _NOT_NEGATIVE),
    **dict.fromkeys(("model.depth", "model.width", "train.weight_decay", "train.crop_padding"), _NOT_NEGATIVE),
    **dict.fromkeys(("run.checkpoint_seconds", "run.resident_megabytes", "run.profile_steps"), _NOT_NEGATIVE),
}


def corrupted_family(settings: Settings) -> str:
    """`none`, `synthetic`, or the TFDS name of the published corruptions. It does not check that they can be had."""
    if settings.evaluate.corrupted not in ("auto", "available"):
        return settings.evaluate.corrupted
    return _PUBLISHED_CORRUPTIONS.get(settings.data.name, "synthetic")


def corruption_names(settings: Settings) -> tuple[str, ...]:
    family = corrupted_family(settings)
    if family == "none":
        return ()
    return settings.evaluate.corruptions or tuple(SYNTHETIC if family == "synthetic" else CIFAR_C)


def _require(key: str, value: Any, rule: _Rule) -> None:
    holds, expected = rule
    if not holds(value):
        raise InputError(f"config.{key} is {value!r}, but must be {expected}")


def _check_model(model: ModelSettings) -> None:
    if model.weights and model.initial_weights:
        raise InputError(
            "config.model.weights uses a network as it is, and config.model.initial_weights trains it further; "
            "set only one of them"
        )
    if model.weights or model.initial_weights:  # The file says what the network is.
        expected = "left out beside model.weights or model.initial_weights"
        _require("model.name", model.name, (lambda name: not is_import_path(name), expected))
        return
    if not model.name:
        raise InputError("this config trains nothing; give it --config.model.weights=FILE_OR_FOLDER")
    expected = "a name such as resnet50 or wrn28-10, or an import path such as my_package.models:MyNet"
    _require("model.name", model.name, (lambda name: parse_name(name) or is_import_path(name), expected))
    architecture = model.architecture
    if architecture is not None:
        family = FAMILIES[architecture.family]
        _require("model.width", architecture.width, _POSITIVE)
        _require("model.depth", architecture.depth, (family.has_depth, family.depths))
        _require("model.stem", model.stem, _one_of(family.stems))


def check_settings(settings: Settings) -> None:
    for key, rule in _RULES.items():
        _require(key, operator.attrgetter(key)(settings), rule)
    for key, (_, _, option) in OPTION_KEYS.items():
        option.check(getattr(settings.calibrate, key), f"config.calibrate.{key}")
    _check_model(settings.model)
    if settings.train.probe_head and not settings.model.initial_weights:
        raise InputError("config.train.probe_head needs config.model.initial_weights, whose features it is fitted to")
    # Import paths are not imported yet: a user's module may start JAX, which must first join its cluster.
    methods = settings.calibrate.methods
    holds, expected = _some_of(dict.fromkeys([*METHODS, *filter(is_import_path, methods)]))
    _require("calibrate.methods", methods, (holds, f"{expected}; your own is named as my_package.methods:fit"))
    if settings.calibrate.augmented and not any(name in METHODS and METHODS[name].takes_augmented for name in methods):
        raise InputError("config.calibrate.augmented needs adats or auto in config.calibrate.methods")
    corrupted = corrupted_family(settings)
    if corrupted != "none":
        known = SYNTHETIC if corrupted == "synthetic" else CIFAR_C
        _require("evaluate.corruptions", corruption_names(settings), _some_of(known))
