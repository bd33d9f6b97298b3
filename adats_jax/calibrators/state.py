"""Everything that a calibrator holds."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import numpy as np

from adats_jax.calibrators.decisions.flags import Flags
from adats_jax.calibrators.decisions.thresholds import Thresholds
from adats_jax.calibrators.decisions.tracked import Tracked
from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.scaling import FreeTemperature, LogitMap, OneTemperature, Scaler
from adats_jax.calibrators.serving.corrections import Adjustment
from adats_jax.calibrators.serving.linear_head import LinearHead
from adats_jax.calibrators.serving.prediction import Model
from adats_jax.calibrators.summary import SummaryLeaves
from adats_jax.errors import InputError
from adats_jax.inputs.arrays import is_traced
from adats_jax.inputs.schema import Schema
from adats_jax.limits import MAX_FLAGGED_CLASSES
from adats_jax.runtime.records import weights_record

_Part = TypeVar("_Part")


@weights_record
class State:
    """A calibrator's parts.

    Only the schema and the method's name are static under `jit`, so a refit of the same shapes needs no compiling.
    """

    scaler: Scaler
    summary: SummaryLeaves
    schema: Schema = dataclasses.field(metadata={"static": True})
    preprocessing: Preprocessing = Preprocessing()
    reference: AnyReference | None = None
    thresholds: Thresholds | None = None
    adjustment: Adjustment | None = None
    tracked: Tracked | None = None
    flags: Flags | None = None
    head: LinearHead | None = None

    @property
    def distrusts_features(self) -> bool:
        """Whether `adapt` found the features broken, and put one temperature in the method's place."""
        return self.adjustment is not None and self.adjustment.temperature_without_features is not None

    @property
    def model(self) -> Model:
        """The parts that prediction reads, before any threshold is looked up."""
        scaler = self.scaler
        adjustment = self.adjustment
        if adjustment is not None and adjustment.temperature_without_features is not None:
            fallback = OneTemperature if adjustment.changes_class is None else FreeTemperature
            scaler = fallback(adjustment.temperature_without_features)
        mixture = None if self.tracked is None else self.tracked.mixture
        model = Model(scaler, self.preprocessing, adjustment, mixture)
        return model._replace(head=self.head) if model.uses_features else model

    @property
    def only_tempers(self) -> bool:
        """Whether its probabilities are softmax(logits / temperature)."""
        return self.model.keeps_class and not isinstance(self.scaler, LogitMap)

    @property
    def has_row_temperatures(self) -> bool:
        """Whether a row's temperature is all that the method changes, and may differ from row to row."""
        return self.only_tempers and not isinstance(self.scaler, OneTemperature)

    @property
    def has_own_decisions(self) -> bool:
        """Whether its sets and `accept` rest on its own probabilities, and not on one temperature's."""
        return self.thresholds is not None and self.thresholds.temperature is None

    def with_schema(self, **fields: Any) -> "State":
        """The same state with other names, say, for its classes."""
        return dataclasses.replace(self, schema=dataclasses.replace(self.schema, **fields))

    def with_account(self, adaptation: str) -> "State":
        """The same state, whose summary says this of what `adapt` or a tracker added."""
        summary = dataclasses.replace(self.summary.read(), adaptation=adaptation)
        return dataclasses.replace(self, summary=SummaryLeaves.of(summary))

    def head_for(self, are_probabilities: bool) -> LinearHead | None:
        """The check of each row, for scores of this kind."""
        if self.head is not None and are_probabilities and not self.schema.from_probabilities:
            return self.head.for_probabilities()
        return self.head

    def as_stored(self) -> "State":
        """The state as its file would hold it, so that saving changes no rounding. The summary keeps its float64."""

        def stored(leaf: Any) -> np.ndarray:
            is_float = jax.dtypes.issubdtype(np.asarray(leaf).dtype, np.floating)
            return np.array(leaf, np.float32 if is_float else None, order="C")

        return dataclasses.replace(jax.tree.map(stored, self), summary=self.summary)

    @functools.cached_property
    def for_serving(self) -> "State":
        """The state in NumPy, even if a user put it on a device, and with its scaler pruned."""
        if is_traced(*jax.tree.leaves(self)):
            return dataclasses.replace(self)  # A copy, so that the cache makes no cycle.
        state = jax.device_get(self)
        return dataclasses.replace(state, scaler=state.scaler.pruned())

    def _required(self, part: _Part | None, action: str) -> _Part:
        """The `part`, or an error that says why this calibrator cannot do the `action` without it."""
        if part is None and self.schema.multilabel and self.schema.num_classes > MAX_FLAGGED_CLASSES:
            raise InputError(f"{action} takes up to {MAX_FLAGGED_CLASSES:,} labels")
        if part is None:
            raise InputError(
                f"{action} needs a record of the calibration rows, which this calibrator's older format lacks; "
                "fit it again"
            )
        return part

    def require_thresholds(self, action: str) -> Thresholds:
        return self._required(self.thresholds, action)

    def require_flags(self) -> Flags:
        if self.schema.num_classes > MAX_FLAGGED_CLASSES:
            raise InputError(f"flag takes up to {MAX_FLAGGED_CLASSES:,} classes")
        return self._required(self.flags, "flag")

    def require_reference(self, action: str) -> AnyReference:
        return self._required(self.reference, action)

    def require_one_label(self, action: str) -> None:
        """Refuse an `action` that only a single-label task allows, and that needs the reference."""
        if self.schema.multilabel:
            raise InputError(f"{action} needs one label a row, and this calibrator is multi-label")
        self.require_reference(action)
