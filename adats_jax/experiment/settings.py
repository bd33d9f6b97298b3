"""An experiment's settings. These records are the config's schema: their fields are its keys."""

import dataclasses
import re

STAGES = ("train", "extract", "calibrate", "evaluate", "report")
LOSSES = ("cross_entropy", "brier")
SEVERITIES = (1, 2, 3, 4, 5)
RESNET_BLOCKS = {14: (1, 1, 1, 1), 26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
BACKBONE_NAME = re.compile(r"(?P<resnet>resnet)(?P<resnet_depth>\d+)?|wrn(?:(?P<depth>\d+)-(?P<width>\d+))?")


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

    @property
    def shape(self) -> tuple[str, int, int]:
        """The family, depth and width, from the name unless `depth` and `width` say otherwise."""
        match = BACKBONE_NAME.fullmatch(self.name)
        assert match is not None
        if match["resnet"]:
            return "resnet", self.depth or int(match["resnet_depth"] or 50), self.width or 64
        return "wrn", self.depth or int(match["depth"] or 28), self.width or int(match["width"] or 10)

    @property
    def label(self) -> str:
        family, depth, width = self.shape
        if family == "wrn":
            return f"wrn{depth}-{width}"
        return f"resnet{depth}" + ("" if width == 64 else f"-width{width}")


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


@dataclasses.dataclass(frozen=True)
class CalibrateSettings:
    methods: tuple[str, ...] = ("temperature", "temperature-ece", "adats-paper", "adats")
    augmented: bool = False
    augmented_copies: int = 2
    paper_epochs: int = 50
    paper_learning_rate: float = 1e-3


@dataclasses.dataclass(frozen=True)
class EvaluateSettings:
    bins: int = 15
    corrupted: str = "auto"
    corruptions: tuple[str, ...] = ()
    severities: tuple[int, ...] = SEVERITIES
    extra_sets: tuple[str, ...] = ()
    ensemble: bool = True


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """How a run is carried out. None of these changes its results."""

    checkpoint_seconds: float = 120.0
    resident_megabytes: int = 1500
    profile_steps: int = 0


@dataclasses.dataclass(frozen=True)
class Settings:
    seeds: tuple[int, ...] = (0,)
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    calibrate: CalibrateSettings = CalibrateSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    run: RunSettings = RunSettings()
