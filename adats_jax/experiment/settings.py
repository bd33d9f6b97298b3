"""An experiment's settings. These records are the config's schema: their fields are its keys.

A field's annotation has its type, and any rule for its values. `config.convert` checks both.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple

from adats_jax.calibrators.methods import DEFAULT_METHOD, METHODS, find_method
from adats_jax.errors import InputError
from adats_jax.experiment.backbones.families import Architecture, parse_name
from adats_jax.limits import DEFAULT_BINS, MAX_BINS, MAX_SEED

STAGES = ("train", "extract", "calibrate", "evaluate", "report")
SEVERITIES = (1, 2, 3, 4, 5)  # As in CIFAR-10-C.
_PUBLISHED_CORRUPTIONS = {"cifar10": "cifar10_corrupted", "cifar100": "cifar100_corrupted"}
_LARGEST_INPUT = 2048


class Rule(NamedTuple):
    holds: Callable[[Any], Any]
    expected: str  # The words that follow "must be".

    def check(self, value: Any, key: str) -> None:
        if not self.holds(value):
            raise InputError(f"{key} is {value!r}, but must be {self.expected}")


def one_of(*choices: Any) -> Rule:
    return Rule(lambda value: value in choices, f"one of {', '.join(choices)}")


def _are_distinct(values: tuple) -> bool:
    return len(set(values)) == len(values)


def some_of(choices: Collection[Any], advice: str = "") -> Rule:
    return Rule(
        lambda values: values and _are_distinct(values) and set(values) <= set(choices),
        f"one or more of {', '.join(map(str, choices))}, each once{advice}",
    )


POSITIVE = Rule(lambda value: value > 0, "above 0")
_NOT_NEGATIVE = Rule(lambda value: value >= 0, "0 or more")
_BELOW_ONE = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
_SHARE_OF_RUN = _BELOW_ONE._replace(expected="a share of the run, at least 0 and below 1")
_SHARES_OF_RUN = Rule(lambda values: all(0 < value <= 1 for value in values), "shares of the run, from 0 to 1")
_MEANS = Rule(lambda values: len(values) in (1, 3), "one value, or one for each of 3 channels")
_DEVIATIONS = Rule(lambda values: len(values) in (1, 3) and min(values) > 0, "one or three values above 0")
_INPUT_SIZE = Rule(lambda value: 0 <= value <= _LARGEST_INPUT, f"from 0 to {_LARGEST_INPUT} pixels")
_SEEDS = Rule(
    lambda seeds: seeds and _are_distinct(seeds) and all(0 <= seed <= MAX_SEED for seed in seeds),
    "one or more different seeds, none negative",
)
_CORRUPTED_FAMILY = one_of("auto", "available", "none", "synthetic", *_PUBLISHED_CORRUPTIONS.values())
_Count = Annotated[int, _NOT_NEGATIVE]
_Amount = Annotated[float, _NOT_NEGATIVE]


@dataclasses.dataclass(frozen=True)
class DataSettings:
    name: Annotated[str, Rule(bool, "the name of a dataset, or a folder of images such as ./photos")] = "cifar100"
    data_dir: str = ""
    train_split: str = "train"
    test_split: str = ""
    image_size: _Count = 0
    train_rows: _Count = 0
    test_rows: _Count = 0
    calibration_rows: _Count = 0
    calibration_from: Annotated[str, one_of("train", "test")] = "train"
    mean: Annotated[tuple[float, ...], _MEANS] = (0.5,)
    std: Annotated[tuple[float, ...], _DEVIATIONS] = (0.25,)


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    name: str = "resnet50"
    depth: _Count = 0
    width: _Count = 0
    stem: str = "cifar"
    weights: str = ""
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"
    initial_weights: str = ""
    input_size: Annotated[int, _INPUT_SIZE] = 0
    trained_by: str = ""

    @property
    def architecture(self) -> Architecture | None:
        """The architecture that `name` stands for, with `depth` and `width` overriding it. None if it is no family."""
        parsed = parse_name(self.name)
        if parsed is None:
            return None
        family, depth, width = parsed
        return Architecture(family, self.depth or depth, self.width or width, self.stem)

    @property
    def label(self) -> str:
        return self.name.split(":")[-1] if self.architecture is None else self.architecture.label


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    loss: Annotated[str, one_of("cross_entropy", "brier", "focal")] = "cross_entropy"
    epochs: Annotated[int, POSITIVE] = 350
    milestones: Annotated[tuple[float, ...], _SHARES_OF_RUN] = (150 / 350, 250 / 350)
    batch_size: Annotated[int, POSITIVE] = 128
    learning_rate: Annotated[float, POSITIVE] = 0.1
    momentum: Annotated[float, _BELOW_ONE] = 0.9
    weight_decay: _Amount = 5e-4
    crop_padding: _Count = 4
    flip: bool = True
    clip_norm: _Amount = 0.0
    label_smoothing: Annotated[float, _BELOW_ONE] = 0.0
    focal_gamma: _Amount = 3.0  # As Mukhoti et al. set it for calibration.
    optimiser: Annotated[str, one_of("sgd", "adamw")] = "sgd"
    schedule: Annotated[str, one_of("milestones", "cosine")] = "milestones"
    warmup: Annotated[float, _SHARE_OF_RUN] = 0.0
    probe_head: bool = False


# Each option of a method is a key, such as paper_epochs. The bins of a fit are those of `evaluate`.
OPTION_KEYS = {
    f"{method.removeprefix('adats-').replace('-', '_')}_{name}": (method, name, option)
    for method, entry in METHODS.items()
    for name, option in entry.options.items()
    if name != "bins"
}


def _type_of(default: Any) -> Any:
    return tuple[int, ...] if isinstance(default, tuple) else type(default)


_MethodOptions: Any = dataclasses.make_dataclass(
    "_MethodOptions",
    [(key, Annotated[_type_of(option.default), option], option.default) for key, (_, _, option) in OPTION_KEYS.items()],
    frozen=True,
)


@dataclasses.dataclass(frozen=True)
class CalibrateSettings(_MethodOptions):
    methods: tuple[str, ...] = ("temperature", "temperature-ece", "adats-paper", "adats", DEFAULT_METHOD)
    augmented: bool = False
    augmented_copies: Annotated[int, POSITIVE] = 2
    repeats: Annotated[int, POSITIVE] = 1


@dataclasses.dataclass(frozen=True)
class EvaluateSettings:
    bins: Annotated[int, Rule(lambda value: 1 <= value <= MAX_BINS, f"from 1 to {MAX_BINS}")] = DEFAULT_BINS
    corrupted: Annotated[str, _CORRUPTED_FAMILY] = "auto"
    corruptions: tuple[str, ...] = ()
    severities: Annotated[tuple[int, ...], some_of(SEVERITIES)] = SEVERITIES
    extra_sets: Annotated[tuple[str, ...], Rule(_are_distinct, "different datasets")] = ()
    ensemble: bool = True
    adapted: bool = False
    corrupted_images: _Count = 0


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """How a run is carried out. None of these changes its results."""

    checkpoint_seconds: _Amount = 120.0
    resident_megabytes: _Count = 1500
    profile_steps: _Count = 0
    steps_per_dispatch: _Count = 0
    max_cpu_hours: _Amount = 48.0


@dataclasses.dataclass(frozen=True)
class Settings:
    seeds: Annotated[tuple[int, ...], _SEEDS] = (0,)
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    calibrate: CalibrateSettings = CalibrateSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    run: RunSettings = RunSettings()

    @property
    def corrupted_family(self) -> str:
        """`none`, `synthetic`, or the TFDS name of the published corruptions, which may not be had."""
        if self.evaluate.corrupted not in ("auto", "available"):
            return self.evaluate.corrupted
        return _PUBLISHED_CORRUPTIONS.get(self.data.name, "synthetic")

    def options_of(self, method: str) -> dict[str, Any]:
        options = {}
        for key, (owner, name, _) in OPTION_KEYS.items():
            if owner == method:
                options[name] = getattr(self.calibrate, key)
        if "bins" in find_method(method).options:
            options["bins"] = self.evaluate.bins
        return options
