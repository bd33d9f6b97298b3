"""What a fit found, in figures and in words."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Summary:
    """The account of a fit. `str(summary)` is meant for people.

    Attributes:
        method: the method that was asked for.
        rows: the calibration rows that were used.
        temperature: the best single temperature: by ECE for `temperature-ece`, otherwise by NLL. In a
            multi-label task it is the median of the labels' temperatures.
        gain: the share of one temperature's NLL that was saved out of fold, for cross-fitted methods.
        gain_interval: a 95% interval for `gain`.
        changed: how many calibration rows had their predicted class changed, out of fold.
        notes: anything else worth knowing, such as a fall-back to one temperature.
        elbo: the mean ELBO in each epoch, for `adats-paper`.
        cross_entropy: the mean cross-entropy in each epoch, for `adats-paper`.
        adaptation: what `adapt` found and did, if this calibrator came from it.

    Examples:
        >>> print(Summary("temperature", rows=1000, temperature=2.5))
        temperature, fitted on 1,000 rows; the best single temperature is 2.5.
        It changed no predictions.
    """

    method: str
    rows: int
    temperature: float
    gain: float | None = None
    gain_interval: tuple[float, float] | None = None
    changed: int = 0
    notes: tuple[str, ...] = ()
    elbo: tuple[float, ...] = ()
    cross_entropy: tuple[float, ...] = ()
    adaptation: str = ""

    def __str__(self) -> str:
        lines = [f"{self.method}, fitted on {self.rows:,} rows; the best single temperature is {self.temperature:.4g}."]
        if self.gain is not None and self.gain_interval is not None:
            low, high = self.gain_interval
            lines.append(
                f"Out-of-fold NLL gain over one temperature: {self.gain:.2%} (95% interval {low:.2%} to {high:.2%}). "
                "That holds for rows like the calibration rows."
            )
        if self.elbo:
            lines.append(f"Last epoch: ELBO {self.elbo[-1]:.4g}, cross-entropy {self.cross_entropy[-1]:.4g}.")
        if self.changed:
            lines.append(f"It changed {self.changed:,} of {self.rows:,} predictions ({self.changed / self.rows:.1%}).")
        else:
            lines.append("It changed no predictions.")
        return "\n".join([*lines, *self.notes, *filter(None, [self.adaptation])])


def as_tuples(value: Any) -> Any:
    """JSON has only lists, and a frozen record needs tuples."""
    if isinstance(value, dict):
        return {name: as_tuples(item) for name, item in value.items()}
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value
