"""The paper's recipes and published figures (Joy et al., Tables 1 to 5), to show beside a run's own."""

from typing import NamedTuple

from adats_jax.calibrators.methods import AS_PUBLISHED, check_options
from adats_jax.experiment.settings import Settings, TrainSettings


class PaperDataset(NamedTuple):
    train_rows: int
    image_size: int
    classes: int
    epochs: int
    milestones: tuple[int, int]


PAPER_DATASETS = {
    "cifar10": PaperDataset(train_rows=50_000, image_size=32, classes=10, epochs=350, milestones=(150, 250)),
    "cifar100": PaperDataset(train_rows=50_000, image_size=32, classes=100, epochs=350, milestones=(150, 250)),
    "tiny_imagenet": PaperDataset(train_rows=100_000, image_size=64, classes=200, epochs=100, milestones=(43, 72)),
}
PAPER_METHODS = ("none", "temperature-ece", AS_PUBLISHED)
_CALIBRATION = ("accuracy", "ece", "ada_ece")
_REJECTION = ("aurra_confidence", "aurra_dempster_shafer", "aurra_entropy")

# Means, in percent. Each line has three scores for each of PAPER_METHODS in turn.
_CALIBRATION_FIGURES = """
cifar10             wrn28-10 cross_entropy  95.52  2.15  2.13  95.52  0.93  0.98  95.52  0.76  0.86
cifar10             wrn28-10 brier          95.84  0.92  1.50  95.84  1.88  1.94  95.84  1.65  1.61
cifar10             wrn28-10 ensemble       96.35  1.68  1.61  96.35  0.61  0.68  96.37  0.51  0.46
cifar10             resnet50 cross_entropy  93.13  3.75  3.74  93.13  1.41  1.45  93.13  1.13  1.09
cifar10             resnet50 brier          94.59  2.03  2.27  94.59  1.67  2.08  94.59  1.61  1.53
cifar10             resnet50 ensemble       95.62  1.92  1.89  95.62  0.93  0.84  95.64  0.60  0.58
cifar100            wrn28-10 cross_entropy  80.71  5.76  5.70  80.71  3.76  3.68  80.71  2.95  2.90
cifar100            wrn28-10 brier          79.25  4.19  4.13  79.25  3.87  3.90  79.25  3.67  3.64
cifar100            wrn28-10 ensemble       83.19  4.24  4.21  83.18  3.71  3.55  83.22  2.95  2.66
cifar100            resnet50 cross_entropy  77.91  9.39  9.37  77.91  3.63  3.61  77.99  3.30  3.32
cifar100            resnet50 brier          76.03  4.15  4.04  76.03  3.34  3.41  76.03  3.30  3.32
cifar100            resnet50 ensemble       80.90  6.59  6.29  80.90  3.22  3.16  80.86  2.79  2.77
tiny_imagenet       wrn28-10 cross_entropy  60.47  7.54  7.53  60.47  6.28  6.15  60.04  5.18  5.17
tiny_imagenet       wrn28-10 brier          50.23  5.56  5.52  50.23  4.55  4.43  50.23  4.43  4.21
tiny_imagenet       wrn28-10 ensemble       66.16  6.21  6.19  66.16  5.12  5.06  66.00  4.58  4.41
tiny_imagenet       resnet50 cross_entropy  55.27  8.92  8.93  55.27  7.64  7.57  55.27  4.51  4.45
tiny_imagenet       resnet50 brier          42.38  5.33  5.37  42.38  3.08  3.12  42.38  2.71  2.60
tiny_imagenet       resnet50 ensemble       61.90  8.89  9.00  61.90  4.29  4.43  61.76  4.26  4.17
cifar10_corrupted   wrn28-10 cross_entropy  75.07 15.70 15.68  75.07 12.19 12.17  75.07 12.03 12.02
cifar10_corrupted   wrn28-10 brier          75.27 16.21 16.45  75.27 15.87 15.86  75.27 14.84 14.81
cifar10_corrupted   wrn28-10 ensemble       77.28 13.45 13.43  77.28 10.12 10.09  77.21  9.29  9.25
cifar10_corrupted   resnet50 cross_entropy  71.45 18.48 18.47  71.45 12.72 12.70  71.45 10.86 10.83
cifar10_corrupted   resnet50 brier          74.19 15.34 15.34  74.19 14.66 14.67  74.19 13.39 13.35
cifar10_corrupted   resnet50 ensemble       74.84 13.95 13.93  74.84 10.37 10.33  74.80  9.15  9.12
cifar100_corrupted  wrn28-10 cross_entropy  51.74 18.63 18.58  51.74 12.28 12.25  51.74 12.17 12.15
cifar100_corrupted  wrn28-10 brier          50.58 15.04 15.02  50.58  9.81  9.81  50.58  9.56  9.64
cifar100_corrupted  wrn28-10 ensemble       54.61 14.81 14.78  54.61 12.66 12.62  54.61 12.02 12.00
cifar100_corrupted  resnet50 cross_entropy  49.67 24.27 24.25  49.67 11.78 11.76  49.72 11.69 11.67
cifar100_corrupted  resnet50 brier          48.14 13.43 13.41  48.14 10.12 10.10  48.62  8.83  8.86
cifar100_corrupted  resnet50 ensemble       52.94 19.12 19.07  52.94 11.36 11.33  53.91  9.15  9.15
cifar10_1           resnet50 cross_entropy  85.86  8.35  8.15  85.86  4.57  4.24  85.86  3.67  3.35
cifar10_1           wrn28-10 cross_entropy  89.55  5.66  5.56  89.55  3.64  3.38  89.55  3.53  3.35
"""
_REJECTION_FIGURES = """
cifar100            wrn28-10 cross_entropy  93.07 91.84 92.95  92.97 91.70 92.67  93.20 92.00 92.99
cifar100            resnet50 cross_entropy  93.96 92.94 93.87  93.62 92.68 93.35  94.03 93.18 93.84
tiny_imagenet       wrn28-10 cross_entropy  84.21 81.83 83.69  84.05 81.63 83.31  84.68 81.93 84.09
tiny_imagenet       resnet50 cross_entropy  79.84 76.71 79.35  79.58 76.27 78.59  81.26 77.60 80.44
"""
# Plain temperatures, one for each of PAPER_METHODS.
_TEMPERATURE_FIGURES = """
cifar10             resnet50 cross_entropy  1 1.484 1.506
cifar100            resnet50 cross_entropy  1 1.398 1.313
tiny_imagenet       resnet50 cross_entropy  1 1.296 1.131
cifar10             wrn28-10 cross_entropy  1 1.310 1.294
cifar100            wrn28-10 cross_entropy  1 1.220 1.134
tiny_imagenet       wrn28-10 cross_entropy  1 1.174 1.017
"""


def _parse(text: str, scores: tuple[str, ...], unit: float) -> dict[tuple[str, ...], float]:
    names = [(method, score) for method in PAPER_METHODS for score in scores]
    figures: dict[tuple[str, ...], float] = {}
    for line in text.strip().splitlines():
        dataset, backbone, training, *values = line.split()
        for (method, score), value in zip(names, values, strict=True):
            figures[dataset, backbone, training, method, score] = float(value) * unit
    return figures


PAPER_FIGURES = (
    _parse(_CALIBRATION_FIGURES, _CALIBRATION, 0.01)
    | _parse(_REJECTION_FIGURES, _REJECTION, 0.01)
    | _parse(_TEMPERATURE_FIGURES, ("mean_temperature",), 1)
)
"""The published figures, by dataset, backbone, loss or "ensemble", method and score."""


def follows_recipe(settings: Settings, rows: int) -> bool:
    """Whether a run is the paper's. `rows` counts those it trained and calibrated on."""
    known = PAPER_DATASETS.get(settings.data.name)
    data = settings.data
    model = settings.model
    if known is None or model.weights or model.initial_weights or model.input_size:
        return False
    if model.stem != "cifar" or model.architecture is None:
        return False
    if model.label not in ("resnet50", "wrn28-10"):
        return False
    milestones = tuple(epoch / known.epochs for epoch in known.milestones)
    recipe = TrainSettings(loss=settings.train.loss, epochs=known.epochs, milestones=milestones)
    return (
        settings.train == recipe
        and rows == known.train_rows
        and data.image_size in (0, known.image_size)
        and data.calibration_from == "train"
        and data.test_rows == 0
        and settings.evaluate.bins == 15
        and settings.options_of("adats-paper") == check_options("adats-paper", {"rescale": False})
    )
