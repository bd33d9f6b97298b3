"""Everything that a calibrator holds. Nothing outside this folder sees it."""

import dataclasses

import jax

from adats_jax.calibrators.prediction import Model
from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.scaling import OneTemperature, Scaler
from adats_jax.calibrators.summary import SummaryLeaves
from adats_jax.calibrators.thresholds import Thresholds
from adats_jax.calibrators.tracked import Tracked
from adats_jax.errors import InputError
from adats_jax.inputs.schema import Schema
from adats_jax.monitoring.adaptation import Adjustment
from adats_jax.monitoring.reference import Reference
from adats_jax.runtime.forking import refuse_if_forked
from adats_jax.runtime.records import weights_record


@weights_record
class State:
    """Only the schema and the method's name are static, so a refit of the same shapes needs no compiling."""

    scaler: Scaler
    summary: SummaryLeaves
    schema: Schema = dataclasses.field(metadata={"static": True})
    preprocessing: Preprocessing = Preprocessing()
    reference: Reference | None = None
    thresholds: Thresholds | None = None
    adjustment: Adjustment | None = None
    tracked: Tracked | None = None

    @property
    def distrusts_features(self) -> bool:
        """Whether `adapt` found the features broken, and put one temperature in the method's place."""
        return self.adjustment is not None and self.adjustment.temperature_without_features is not None

    @property
    def model(self) -> Model:
        fallback = None if self.adjustment is None else self.adjustment.temperature_without_features
        scaler = self.scaler if fallback is None else OneTemperature(fallback)
        return Model(
            scaler, self.preprocessing, self.adjustment, None if self.tracked is None else self.tracked.mixture
        )

    def on_device(self) -> "State":
        """The summary stays on the host, where it is read, and so keeps its double precision."""
        refuse_if_forked()
        return dataclasses.replace(jax.device_put(self), summary=self.summary)

    def require_reference(self, action: str) -> tuple[Reference, Thresholds]:
        if self.schema.multilabel:
            raise InputError(f"{action} needs one label a row, and this calibrator is multi-label")
        if self.reference is None or self.thresholds is None:
            raise InputError(
                f"{action} needs a record of the calibration rows, which a calibrator of format 1 lacks; fit it again"
            )
        return self.reference, self.thresholds
