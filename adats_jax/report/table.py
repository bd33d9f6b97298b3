"""A table, apart from how it is rendered, and how each score is titled and rounded."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Score(NamedTuple):
    title: str
    is_percent: bool = True
    digits: int = 2


SCORES = {
    "accuracy": Score("Accuracy"),
    "nll": Score("NLL", False, 4),
    "brier": Score("Brier", False, 4),
    "ece": Score("ECE"),
    "ada_ece": Score("AdaECE"),
    "max_calibration_error": Score("Maximum calibration error"),
    "classwise_ece": Score("Class-wise ECE", True, 3),
    "aurra_confidence": Score("AURRA confidence"),
    "aurra_dempster_shafer": Score("AURRA Dempster-Shafer"),
    "aurra_entropy": Score("AURRA entropy"),
    "mean_temperature": Score("Mean temperature", False, 3),
}


@dataclasses.dataclass(frozen=True)
class Number:
    value: float
    digits: int
    spread: float | None = None
    unit: str = ""
    interval: tuple[float, float] | None = None

    def __str__(self) -> str:
        if self.interval is not None:
            low, high = self.interval
            return f"{self.value:+.{self.digits}f} [{low:+.{self.digits}f}, {high:+.{self.digits}f}]"
        spread = "" if self.spread is None else f" ± {self.spread:.{self.digits}f}"
        return f"{self.value:.{self.digits}f}{spread}{self.unit}"


Cell = str | Number | None


@dataclasses.dataclass(frozen=True)
class Table:
    """The first `text_columns` say what a row is about; the rest hold numbers."""

    name: str
    title: str
    guide: str
    columns: list[str]
    rows: list[list[Cell]]
    text_columns: int


def heading(score: str) -> str:
    return SCORES[score].title + " %" * SCORES[score].is_percent


def score_cell(score: str, values: Sequence[float], percent_sign: str = "") -> Number | None:
    """The mean of a score over seeds, with the sample standard deviation if there are several."""
    if not values:
        return None
    _, is_percent, digits = SCORES[score]
    scaled = [value * (100 if is_percent else 1) for value in values]
    spread = statistics.stdev(scaled) if len(scaled) > 1 else None
    return Number(statistics.fmean(scaled), digits, spread, percent_sign * is_percent)
