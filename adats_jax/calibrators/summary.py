"""What a fit found, in figures and in words."""

import dataclasses

import numpy as np

from adats_jax.runtime.records import Stored, weights_record

_TEXT_BYTES = 2048  # Room for every note that the package's own methods write, so that refits have the same shape.


@dataclasses.dataclass(frozen=True)
class Summary:
    """The account of a fit. `str(summary)` is meant for people.

    Attributes:
        method: the method that was asked for, or that `auto` chose.
        rows: the calibration rows that were used.
        temperature: the best single temperature: by ECE for `temperature-ece`, otherwise by NLL. In a
            multi-label task it is the median of the labels' temperatures.
        gain: the share of one temperature's NLL that was saved out of fold, for cross-fitted methods.
        gain_interval: a 95% interval for `gain`.
        changed: how many calibration rows had their predicted class changed, out of fold.
        notes: anything else worth knowing, such as why `auto` chose as it did.
        elbo: the mean ELBO in each epoch, for `adats-paper`.
        cross_entropy: the mean cross-entropy in each epoch, for `adats-paper`.
        adaptation: what `adapt` found and did, if this calibrator came from it.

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

    def _next_step(self) -> str:
        if self.adaptation:
            return "Use it on rows like those that it was adapted to, and fit again once you have their labels."
        if self.gain_interval is not None and self.gain_interval[1] < 0:
            return "Fit again with the method temperature: one temperature did better on these rows."
        return "Check this calibrator on other labelled rows with evaluate, then use predict_proba (or adats apply)."

    def __str__(self) -> str:
        return f"{self._next_step()}\n{self.findings}"

    @property
    def findings(self) -> str:
        """What `str` says after its first line, which is what to do next."""
        lines = [f"{self.method}, fitted on {self.rows:,} rows; the best single temperature is {self.temperature:.4g}."]
        if self.gain is not None and self.gain_interval is not None:
            low, high = self.gain_interval
            lines.append(
                f"It saves {self.gain:.2%} of one temperature's log loss (95% interval {low:.2%} to {high:.2%}), "
                "measured by cross-validation."
            )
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


@weights_record
class SummaryLeaves:
    """A summary as leaves of a calibrator's pytree, so that it follows its calibrator through `jit` and stacking.

    As static data it would make every refit compile again.
    """

    counts: Stored  # `rows`, `changed`, and 1 if there is a gain.
    temperature: Stored
    gain: Stored  # The gain, and the ends of its interval.
    elbo: Stored
    cross_entropy: Stored
    text: Stored  # `adaptation` and the notes in UTF-8, each followed by a 0.
    method: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, summary: Summary) -> "SummaryLeaves":
        text = "".join(f"{line}\0" for line in (summary.adaptation, *summary.notes)).encode()
        low, high = summary.gain_interval or (0, 0)
        return cls(
            counts=np.array([summary.rows, summary.changed, summary.gain is not None], np.int64),
            temperature=np.array(summary.temperature, np.float64),
            gain=np.array([summary.gain or 0, low, high], np.float64),
            elbo=np.array(summary.elbo, np.float64),
            cross_entropy=np.array(summary.cross_entropy, np.float64),
            text=np.frombuffer(text.ljust(_TEXT_BYTES, b"\0"), np.uint8),
            method=summary.method,
        )

    def read(self) -> Summary:
        rows, changed, has_gain = np.asarray(self.counts, int).tolist()
        gain, low, high = self.gain.tolist()
        text = np.asarray(self.text, np.uint8).tobytes().decode()
        adaptation, *notes = text.rstrip("\0").split("\0")
        return Summary(
            method=self.method,
            rows=rows,
            temperature=float(self.temperature),
            gain=gain if has_gain else None,
            gain_interval=(low, high) if has_gain else None,
            changed=changed,
            notes=tuple(notes),
            elbo=tuple(self.elbo.tolist()),
            cross_entropy=tuple(self.cross_entropy.tolist()),
            adaptation=adaptation,
        )
