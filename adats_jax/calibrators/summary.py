"""What a fit found, in figures and in words."""

import dataclasses
from typing import Any

import numpy as np

from adats_jax.runtime.records import Stored, weights_record

_TEXT_BYTES = 2048  # Room for every note that the package's own methods write, so that refits have the same shape.
_NEGLIGIBLE_GAIN = 0.01  # Of the log loss, for a gain that may also be none.
# The fields of a summary that hold a gain, and what each is a share of.
_GAINS = {
    "gain": "one temperature's log loss",
    "gain_over_uncalibrated": "the uncalibrated classifier's",
    "gain_over_vector": "Platt or vector scaling's",
}


@dataclasses.dataclass(frozen=True)
class Summary:
    """The account of a fit. `str(summary)` is meant for people.

    Attributes:
        method: the method that was fitted.
        rows: the calibration rows that were used.
        temperature: the best single temperature: by ECE for `temperature-ece`, otherwise by NLL. In a
            multi-label task it is the median of the labels' temperatures.
        gain: the share of one temperature's NLL that was saved out of fold, for cross-fitted methods.
        gain_interval: a 95% interval for `gain`.
        changed: how many calibration rows had their predicted class changed, out of fold.
        notes: anything else worth knowing.
        elbo: the mean ELBO in each epoch, for `adats-paper`.
        cross_entropy: the mean cross-entropy in each epoch, for `adats-paper`.
        adaptation: what `adapt` found and did, if this calibrator came from it.
        gain_over_uncalibrated: as `gain`, but of the NLL of the classifier as it came.
        gain_over_uncalibrated_interval: its 95% interval.
        gain_over_vector: as `gain`, but of the NLL of vector scaling, which for two classes is Platt scaling. It is
            None past 256 classes.
        gain_over_vector_interval: its 95% interval.

    Examples:
        >>> print(Summary("temperature", rows=1000, temperature=2.5))
        Check this calibrator on other labelled rows with evaluate, then use predict_proba (or adats apply).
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
    gain_over_uncalibrated: float | None = None
    gain_over_uncalibrated_interval: tuple[float, float] | None = None
    gain_over_vector: float | None = None
    gain_over_vector_interval: tuple[float, float] | None = None

    def _next_step(self) -> str:
        if self.adaptation:
            return "Use it on rows like those that it was adapted to, and fit again once you have their labels."
        gain, interval = self.gain_over_uncalibrated, self.gain_over_uncalibrated_interval
        if gain is not None and interval is not None and interval[0] <= 0:
            finding = "These rows are too few, or too uneven, to be sure that calibrating helps."
            if gain < _NEGLIGIBLE_GAIN:
                finding = "Calibrating gains nothing on these rows: the classifier's own probabilities score as well."
            return f"{finding} Score both on other labelled rows with evaluate before you choose."
        return "Check this calibrator on other labelled rows with evaluate, then use predict_proba (or adats apply)."

    def __str__(self) -> str:
        return f"{self._next_step()}\n{self.findings}"

    @property
    def findings(self) -> str:
        """What `str` says after its first line, which is what to do next."""
        lines = [f"{self.method}, fitted on {self.rows:,} rows; the best single temperature is {self.temperature:.4g}."]
        savings = [
            f"{gain[0]:.2%} of {whose} (95% interval {gain[1]:.2%} to {gain[2]:.2%})"
            for whose, gain in zip(_GAINS.values(), _gains(self), strict=True)
            if gain is not None
        ]
        if savings:
            lines.append(f"It saves {savings[0]}, measured by cross-validation.")
        lines += [f"It saves {saving}." for saving in savings[1:]]
        if self.elbo:
            lines.append(f"Last epoch: ELBO {self.elbo[-1]:.4g}, cross-entropy {self.cross_entropy[-1]:.4g}.")
        if self.changed:
            lines.append(f"It changed {self.changed:,} of {self.rows:,} predictions ({self.changed / self.rows:.1%}).")
        else:
            lines.append("It changed no predictions.")
        lines += self.notes
        if self.adaptation:
            lines.append(self.adaptation)
        return "\n".join(lines)


def _gains(summary: Summary) -> list[tuple[float, float, float] | None]:
    """Each of `_GAINS` with the ends of its interval, or None if it was not measured."""
    pairs = ((getattr(summary, name), getattr(summary, f"{name}_interval")) for name in _GAINS)
    return [None if value is None or interval is None else (value, *interval) for value, interval in pairs]


@weights_record
class SummaryLeaves:
    """A summary as leaves of a calibrator's pytree, so that it follows its calibrator through `jit` and stacking.

    As static data it would make every refit compile again.
    """

    counts: Stored  # `rows`, `changed`, and a 1 for each gain that was measured.
    temperature: Stored
    gains: Stored  # A row for each: its value, and the ends of its interval.
    elbo: Stored
    cross_entropy: Stored
    text: Stored  # `adaptation` and the notes in UTF-8, each followed by a 0.
    method: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, summary: Summary) -> "SummaryLeaves":
        text = "".join(f"{line}\0" for line in (summary.adaptation, *summary.notes)).encode()
        gains = _gains(summary)
        return cls(
            counts=np.array([summary.rows, summary.changed, *map(bool, gains)], np.int64),
            temperature=np.array(summary.temperature, np.float64),
            gains=np.array([one or (0, 0, 0) for one in gains], np.float64),
            elbo=np.array(summary.elbo, np.float64),
            cross_entropy=np.array(summary.cross_entropy, np.float64),
            text=np.frombuffer(text.ljust(_TEXT_BYTES, b"\0"), np.uint8),
            method=summary.method,
        )

    def read(self) -> Summary:
        rows, changed, *are_measured = np.asarray(self.counts, int).tolist()
        gains: dict[str, Any] = {}
        for name, is_measured, (value, low, high) in zip(_GAINS, are_measured, self.gains.tolist(), strict=True):
            if is_measured:
                gains |= {name: value, f"{name}_interval": (low, high)}
        text = np.asarray(self.text, np.uint8).tobytes().decode()
        adaptation, *notes = text.rstrip("\0").split("\0")
        return Summary(
            method=self.method,
            rows=rows,
            temperature=float(self.temperature),
            changed=changed,
            notes=tuple(notes),
            elbo=tuple(self.elbo.tolist()),
            cross_entropy=tuple(self.cross_entropy.tolist()),
            adaptation=adaptation,
            **gains,
        )
