"""What a method is given, and what it gives back."""

import dataclasses
from typing import NamedTuple

from adats_jax.calibrators.scaling import Scaler
from adats_jax.calibrators.summary import Summary
from adats_jax.outputs.record import CalibrationSet


@dataclasses.dataclass(frozen=True)
class Task:
    """One fit. `summary` already holds the best single temperature; a method adds its own findings."""

    rows: CalibrationSet
    seed: int
    summary: Summary

    def fitted(self, scaler: Scaler, *notes: str, **findings: object) -> "Fitted":
        summary = dataclasses.replace(self.summary, notes=self.summary.notes + notes, **findings)  # type: ignore[arg-type]
        return Fitted(scaler, summary)


class Fitted(NamedTuple):
    scaler: Scaler
    summary: Summary
