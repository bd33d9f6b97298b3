"""What a method is given, and what it gives back."""

import dataclasses
import enum
import re
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators.cross_validation.out_of_fold import OutOfFold
from adats_jax.calibrators.methods import may_change_class
from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.privacy.owners import Owners
from adats_jax.calibrators.scaling import FreeTemperature, OneTemperature, Scaler
from adats_jax.calibrators.summary import Summary
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.numerics.projection import Projected, Projection
from adats_jax.runtime.records import float64


class Stream(enum.IntEnum):
    """Each step of a fit has random numbers of its own. They are seeded with the fit's seed, and one of these."""

    STACK = 0
    SAMPLE = 1
    PROJECTION = 2
    REFERENCE = 3
    HEAD = 4
    LOGIT_PROJECTION = 4  # It is for rows with no features, and those have no head.


class Fitted(NamedTuple):
    """A method's result: its model, its account of the fit, and its out-of-fold results if it has any."""

    scaler: Scaler
    summary: Summary
    held_out: OutOfFold | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """The input of one fit. It is the same for every method, so `compare` prepares it once.

    Most methods need only `rows.clean`, which are the calibration rows without any augmented rows, and
    `summary.temperature`, the best single temperature. The other fields are work that the built-in methods share.
    """

    rows: CalibrationSet
    seed: int
    summary: Summary
    temperature: np.ndarray  # As in the summary, but one for each label in a multi-label task.
    sample: CalibrationSet  # The rows, or a bounded sample of them. Its groups are the independent units.
    sampling_factors: np.ndarray  # Part of the sample's weights: under 1 for a rare class that it favours.
    uncalibrated: ClassifierOutputs  # The sample's clean rows as they came, with no floor and no features.
    baseline: OutOfFold  # The results of `temperature` on the sample's clean rows.
    projection: Projection | None
    projected: Projected | None  # Of the sample's clean rows.
    owners: Owners  # Of the sample's rows. For privacy, they must allow any mean that is stored.
    preprocessing: Preprocessing  # What has been done to the rows, and must be done to later ones.
    has_mistakes: bool  # Without one, there is nothing to learn.
    unmasked_sample: ClassifierOutputs  # The sample's clean rows, with the scores of cells whose label is not known.
    will_monitor: bool = True  # The fits of a cross-validation never do, so they need not learn ordinary periods.
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)  # Shared by the methods that `compare` fits.

    @property
    def is_table(self) -> bool:
        """Whether the features are a table's columns. Names say so, unless they number an embedding's dimensions."""
        if self.projection is None:
            return False
        stems = {re.sub(r"\d+", "", name) for name in self.rows.schema.feature_names or ()}
        return len(stems) > 1 or not self.projection.is_embedding

    def fitted(self, scaler: Scaler, *notes: str, held_out: OutOfFold | None = None, **findings: Any) -> Fitted:
        """Wrap a scaler as this task's result. The `notes` and `findings` go into its summary.

        Sets and thresholds come from the `held_out` results, or from one temperature if a method ends up with none.
        """
        summary = dataclasses.replace(self.summary, notes=self.summary.notes + notes, **findings)
        return Fitted(scaler, summary, held_out)

    def one_temperature(self) -> Fitted:
        """The result for rows with nothing to learn from: just the task's temperature."""
        if may_change_class(self.summary.method):  # So that `adapt` may still change it.
            return self.fitted(FreeTemperature(self.temperature))
        return self.fitted(OneTemperature(self.temperature))

    def changed_rows(self, results: OutOfFold) -> int:
        """How many of all the calibration rows would get another class."""
        is_changed = (results.predicted != self.baseline.predicted[results.rows]).reshape(len(results.rows), -1)
        factors = self.sampling_factors[results.rows]
        if results.sampling_factors is not None:
            factors = factors * results.sampling_factors
        share = np.average(is_changed.any(axis=1), weights=float64(factors))
        return round(share * len(self.rows.clean))

    def for_method(self, method: str, augmented: bool) -> "Task":
        """The task as one method gets it: with the augmented rows, or without."""
        task = dataclasses.replace(self, summary=dataclasses.replace(self.summary, method=method))
        if augmented:
            return task
        return dataclasses.replace(task, rows=task.rows.without_augmented(), sample=task.sample.without_augmented())
