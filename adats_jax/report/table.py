"""A table, apart from how it is rendered."""

import dataclasses
import statistics
from collections.abc import Sequence

from adats_jax.evaluation.score_table import SCORES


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


def percent_cell(value: float | None, digits: int) -> Cell:
    return None if value is None else Number(100 * value, digits)


def change_cell(value: float, low: float, high: float) -> Number:
    """A difference and its interval, in percent or in points."""
    return Number(100 * value, 2, interval=(100 * low, 100 * high))


def heading(score: str) -> str:
    title = SCORES[score].title
    return f"{title} %" if SCORES[score].is_percent else title


def score_cell(score: str, values: Sequence[float], percent_sign: str = "") -> Number | None:
    """The mean of a score over seeds, with the sample standard deviation if they differ."""
    if not values:
        return None
    is_percent = SCORES[score].is_percent
    digits = SCORES[score].digits
    scaled = [value * (100 if is_percent else 1) for value in values]
    spread = statistics.stdev(scaled) if len(set(scaled)) > 1 else None
    return Number(statistics.fmean(scaled), digits, spread, unit=percent_sign if is_percent else "")
