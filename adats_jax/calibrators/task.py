"""What a method is given, and what it gives back."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators.methods import ADATS_METHOD, DEFAULT_METHOD, METHODS
from adats_jax.calibrators.out_of_fold import OutOfFold
from adats_jax.calibrators.scaling import FreeTemperature, OneTemperature, Scaler
from adats_jax.calibrators.summary import Summary
from adats_jax.inputs.record import CalibrationSet
from adats_jax.numerics.projection import Projected, Projection
from adats_jax.runtime.records import float64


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
    sampling_factors: np.ndarray  # Part of the sample's weights: under 1 for a rare class that it favours.
    baseline: OutOfFold  # The results of `temperature` on the sample's clean rows.
    projection: Projection | None
    projected: Projected | None  # Of the sample's clean rows.
    rows_in_a_mean: int  # The least that anything stored may rest on. It is 1 if single rows may be stored.
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)  # Shared by the methods that `compare` fits.

    def fitted(self, scaler: Scaler, *notes: str, held_out: OutOfFold | None = None, **findings: Any) -> Fitted:
        """Without `held_out` results of its own, a method's sets and thresholds rest on one temperature."""
        summary = dataclasses.replace(self.summary, notes=self.summary.notes + notes, **findings)
        return Fitted(scaler, summary, held_out)

    def one_temperature(self) -> Fitted:
        """For rows with nothing to learn from. A method that may change the class keeps that freedom, for `adapt`."""
        is_free = self.summary.method in METHODS and METHODS[self.summary.method].may_change_class
        task = self.named(ADATS_METHOD) if self.summary.method == DEFAULT_METHOD else self
        return task.fitted((FreeTemperature if is_free else OneTemperature)(self.temperature))

    def changed_rows(self, results: OutOfFold) -> int:
        """How many of all the calibration rows would get another class."""
        is_changed = (results.predicted != self.baseline.predicted[results.rows]).reshape(len(results.rows), -1)
        factors = self.sampling_factors[results.rows] * (
            1 if results.sampling_factors is None else results.sampling_factors
        )
        return round(np.average(is_changed.any(axis=1), weights=float64(factors)) * len(self.rows.clean))

    def named(self, method: str) -> "Task":
        return dataclasses.replace(self, summary=dataclasses.replace(self.summary, method=method))
