"""An experiment's settings. These records are the config's schema: their fields are its keys."""

import dataclasses
from typing import Any

from adats_jax.calibrators.methods import DEFAULT_METHOD, METHODS, find_method
from adats_jax.experiment.backbones.families import Architecture, parse_name
from adats_jax.limits import DEFAULT_BINS

STAGES = ("train", "extract", "calibrate", "evaluate", "report")
LOSSES = ("cross_entropy", "brier", "focal")
SEVERITIES = (1, 2, 3, 4, 5)  # As in CIFAR-10-C.


@dataclasses.dataclass(frozen=True)
class DataSettings:
    name: str = "cifar100"
    data_dir: str = ""
    train_split: str = "train"
    test_split: str = ""
    image_size: int = 0
    train_rows: int = 0
    test_rows: int = 0
    calibration_rows: int = 0
    calibration_from: str = "train"
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.25,)


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    name: str = "resnet50"
    depth: int = 0
    width: int = 0
    stem: str = "cifar"
    weights: str = ""
    precision: str = "auto"
    initial_weights: str = ""
    input_size: int = 0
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
    loss: str = "cross_entropy"
    epochs: int = 350
    milestones: tuple[float, ...] = (150 / 350, 250 / 350)
    batch_size: int = 128
    learning_rate: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    crop_padding: int = 4
    flip: bool = True
    clip_norm: float = 0.0
    label_smoothing: float = 0.0
    focal_gamma: float = 3.0  # As Mukhoti et al. set it for calibration.
    optimiser: str = "sgd"
    schedule: str = "milestones"
    warmup: float = 0.0
    probe_head: bool = False


# Each option of a method is a key, such as paper_epochs. The bins of a fit are those of `evaluate`.
OPTION_KEYS = {
    f"{method.removeprefix('adats-').replace('-', '_')}_{name}": (method, name, option)
    for method, entry in METHODS.items()
    for name, option in entry.options.items()
    if name != "bins"
}
_MethodOptions: Any = dataclasses.make_dataclass(
    "_MethodOptions",
    [
        (key, tuple[int, ...] if isinstance(option.default, tuple) else type(option.default), option.default)
        for key, (_, _, option) in OPTION_KEYS.items()
    ],
    frozen=True,
)


@dataclasses.dataclass(frozen=True)
class CalibrateSettings(_MethodOptions):
    methods: tuple[str, ...] = ("temperature", "temperature-ece", "adats-paper", "adats", DEFAULT_METHOD)
    augmented: bool = False
    augmented_copies: int = 2
    repeats: int = 1


@dataclasses.dataclass(frozen=True)
class EvaluateSettings:
    bins: int = DEFAULT_BINS
    corrupted: str = "auto"
    corruptions: tuple[str, ...] = ()
    severities: tuple[int, ...] = SEVERITIES
    extra_sets: tuple[str, ...] = ()
    ensemble: bool = True
    adapted: bool = False
    corrupted_images: int = 0


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """How a run is carried out. None of these changes its results."""

    checkpoint_seconds: float = 120.0
    resident_megabytes: int = 1500
    profile_steps: int = 0
    steps_per_dispatch: int = 0
    max_cpu_hours: float = 48.0


@dataclasses.dataclass(frozen=True)
class Settings:
    seeds: tuple[int, ...] = (0,)
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    calibrate: CalibrateSettings = CalibrateSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    run: RunSettings = RunSettings()

    def options_of(self, method: str) -> dict[str, Any]:
        options = {}
        for key, (owner, name, _) in OPTION_KEYS.items():
            if owner == method:
                options[name] = getattr(self.calibrate, key)
        if "bins" in find_method(method).options:
            options["bins"] = self.evaluate.bins
        return options
