"""The fitted calibrator that a tracker builds on, and the calibrators that it makes of it."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.decisions.flags import Flags
from adats_jax.calibrators.decisions.thresholds import Thresholds
from adats_jax.calibrators.decisions.tracked import Tracked, tracked_flags, tracked_thresholds
from adats_jax.calibrators.methods import METHODS, may_change_class
from adats_jax.calibrators.reference.reference import Reference, component_deviations
from adats_jax.calibrators.serving.corrections import Mixture
from adats_jax.calibrators.serving.inference import make_predictor
from adats_jax.drift.monitoring.batch import batch_sampler
from adats_jax.drift.monitoring.detection import Detection, detect
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.numerics.projection import Projection
from adats_jax.runtime.records import float32
from adats_jax.statistics.label_shift import reweighted

Arrays = dict[str, np.ndarray]


class Served(NamedTuple):
    """What a tracker's calibrator answered for some rows, and what its experts read.

    `frozen` are the original fit's probabilities, and `probabilities` are those after the tracker's correction.
    """

    frozen: np.ndarray
    covariates: np.ndarray
    probabilities: np.ndarray
    prediction_set: np.ndarray


class Frozen:
    """The fitted calibrator that a tracker builds on, without what any earlier tracker added to it."""

    def __init__(self, calibrator: Calibrator) -> None:
        state = calibrator.state
        state.require_one_label("tracking")
        self.reference: Reference = jax.device_get(state.reference)
        if state.tracked is not None:
            state = dataclasses.replace(state, tracked=None).with_account("")
        self.calibrator = Calibrator(state)
        self.schema = state.schema
        self.class_shares = np.asarray(self.reference.class_shares)
        # If the method may change the class or read features, so may the tracker, even if the fit did neither.
        self.keeps_class = state.scaler.keeps_class and not may_change_class(state.summary.method)
        method = METHODS.get(state.summary.method)
        may_read = state.scaler.uses_features or bool(method and method.takes_features)
        self._projection = self.reference.projection if may_read and not state.distrusts_features else None

    def projection(self, count: int) -> Projection | None:
        """A projection onto at most `count` components of the features, each of about unit variance."""
        if self._projection is None or count < 1:
            return None
        deviations = component_deviations(self.reference)[:count]
        return dataclasses.replace(self._projection, basis=float32(self._projection.basis[:, :count] / deviations))

    def beliefs(self, probabilities: np.ndarray) -> list[np.ndarray]:
        """The sets of probabilities that `labels_contradict` tests labels against, given the calibrator's own.

        One that keeps the class may have missed the class counts of its calibration rows, so it also gets a set that is
        reweighted to match them.
        """
        if not self.calibrator.keeps_class:
            return [probabilities]
        return [probabilities, reweighted(probabilities, np.asarray(self.reference.class_weights))]

    def tables(
        self, recent: np.ndarray | None, answers: Arrays | None, offsets: np.ndarray, coverage: float, recall: float
    ) -> tuple[Arrays, np.ndarray]:
        """The tracker's tables of thresholds by name, and each class's threshold for the target `recall`.

        The latter are NaN until there are `recent` rows, which are as for `tracked_flags`. `answers` is as for
        `tracked_thresholds`. The first of the `offsets` is for coverage, and the rest for each class's recall.
        """
        thresholds = tracked_thresholds(None if recent is None else recent[0], offsets[0], coverage, answers)
        tables = {f"thresholds/{name}": column for name, column in vars(thresholds).items() if column is not None}
        at_recall = np.full(self.schema.num_classes, np.nan, np.float32)
        if self.calibrator.state.flags is not None:
            flags = tracked_flags(recent, offsets[1:], recall)
            tables |= {f"flags/{name}": column for name, column in vars(flags).items()}
            if recent is not None:
                at_recall = np.asarray(flags.for_recall(recall))
        return tables, at_recall

    def extended(self, mixture: Mixture, tables: Arrays, coverage: float, recall: float, account: str) -> Calibrator:
        """The calibrator with what a tracker has learnt. `account` says that in words, for the summary."""

        def columns(prefix: str) -> Arrays:
            return {name.removeprefix(prefix): column for name, column in tables.items() if name.startswith(prefix)}

        part = Tracked(mixture, Thresholds(**columns("thresholds/")), float32(coverage))
        if flags := columns("flags/"):
            part = dataclasses.replace(part, recall=float32(recall), flags=Flags(**flags))
        return Calibrator(dataclasses.replace(self.calibrator.state, tracked=part).with_account(account).as_stored())

    def set_threshold(self, mixture: Mixture, tables: Arrays, coverage: float, recall: float) -> np.ndarray:
        """The lowest probability that puts a class in a set, for the calibrator that `extended` would give."""
        state = self.extended(mixture, tables, coverage, recall, account="").state
        return np.asarray(make_predictor(state, "prediction_set").model.set_threshold)

    def flag_threshold(self, at_recall: np.ndarray, recall: float) -> float | None:
        """The threshold of `flag` in a task of two classes, given the thresholds from `tables`. Otherwise None."""
        if self.schema.num_classes != 2 or self.calibrator.state.flags is None:
            return None
        thresholds = self.calibrator.state.flags.for_recall(recall) if np.isnan(at_recall).any() else at_recall
        return float(np.asarray(thresholds)[self.schema.positive_column])

    def detect(
        self, logits: np.ndarray, features: np.ndarray | None, groups: np.ndarray, length: int, are_raw: bool
    ) -> Detection:
        """The drift of a sample of a period of this `length`. Logits `are_raw` unless they came as probabilities."""
        sampler = batch_sampler(self.calibrator.state, "monitor")
        rows = UncheckedRows(
            logits, features, are_probabilities=False, leading=(len(logits),), feature_names=self.schema.feature_names
        )
        sampler.add(rows, groups=groups)
        _, _, detection = detect(
            self.calibrator.state, sampler.batch()._replace(rows=length, has_raw_logits=are_raw), shares=None
        )
        return detection


def serve(calibrator: Calibrator, rows: UncheckedRows, coverage: float) -> Served:
    """Predict with a calibrator from `Frozen.extended`, and keep all that a tracker will learn from."""
    predictor = make_predictor(calibrator.state, *Served._fields, coverage=coverage)
    return Served(**predictor(rows))
