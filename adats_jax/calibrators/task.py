"""What a method is given, and what it gives back."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators.out_of_fold import OutOfFold
from adats_jax.calibrators.scaling import OneTemperature, Scaler
from adats_jax.calibrators.summary import Summary
from adats_jax.inputs.record import CalibrationSet
from adats_jax.numerics.projection import Projected, Projection


class Fitted(NamedTuple):
    scaler: Scaler
    summary: Summary
    held_out: OutOfFold | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """One fit. `summary` already holds the best single temperature; a method adds its own findings."""

    rows: CalibrationSet
    seed: int
    summary: Summary
    temperature: np.ndarray  # As in the summary, but one for each label in a multi-label task.
    sample: CalibrationSet  # The rows, or a bounded sample of them. Its groups are the independent units.
    baseline: OutOfFold  # The results of `temperature` on the sample's clean rows.
    projection: Projection | None
    projected: Projected | None  # Of the sample's clean rows.
    store_features: bool = True  # Whether the calibrator may keep the features of single rows.
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)  # Shared by the methods that `compare` fits.

    def fitted(self, scaler: Scaler, *notes: str, held_out: OutOfFold | None = None, **findings: Any) -> Fitted:
        """Without `held_out` results of its own, a method's sets and thresholds rest on one temperature."""
        summary = dataclasses.replace(self.summary, notes=self.summary.notes + notes, **findings)
        return Fitted(scaler, summary, held_out)

    def fall_back(self, *notes: str, **findings: Any) -> Fitted:
        return self.fitted(OneTemperature(self.temperature), *notes, **findings)
