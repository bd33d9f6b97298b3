"""`monitor` and `adapt` for a calibrator's state. The statistics are in `adats_jax.monitoring`."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.inference import make_predictor
from adats_jax.calibrators.scaling import OneTemperature
from adats_jax.calibrators.state import State
from adats_jax.calibrators.summary import SummaryLeaves
from adats_jax.inputs.class_shares import check_class_shares
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring.adaptation import Adjustment, fit_adjustment
from adats_jax.monitoring.batch import Batch, BatchSampler
from adats_jax.monitoring.detection import KINDS, Detection, detect_drift
from adats_jax.monitoring.drift import Drift, Fit, describe_drift
from adats_jax.monitoring.reference import Reference
from adats_jax.runtime.chunks import chunk_slices

_WHAT_MOVED = {"none": "no drift in their logits", "classes": "other class shares", "inputs": "moved inputs"}
_STALE_LOSS = 0.05  # Of expected NLL. Two adaptations to like batches of 1,000 rows differ by less.


def batch_sampler(state: State, action: str) -> BatchSampler:
    """`adapt` ignores features that the method does not use, so that they cannot move its probabilities."""
    state.require_reference(action)
    return BatchSampler(state.schema.num_classes, with_features=action == "monitor" or state.scaler.uses_features)


def _preprocessed(state: State, batch: Batch) -> Batch:
    preprocessing = jax.device_get(state.preprocessing)

    def apply(rows: ClassifierOutputs) -> ClassifierOutputs:
        logits, features = preprocessing(rows.logits, rows.features)
        return dataclasses.replace(rows, logits=logits, features=features)

    return batch._replace(
        sample=apply(batch.sample), labelled=None if batch.labelled is None else apply(batch.labelled)
    )


def detect(state: State, batch: Batch, shares: Any) -> tuple[Reference, Batch, Detection]:
    """Also gives the reference on the host, and the preprocessed batch."""
    reference, batch = jax.device_get(state.require_reference("monitoring")[0]), _preprocessed(state, batch)
    known = check_class_shares(shares, np.asarray(reference.class_shares, np.float64), state.schema.class_names)
    return reference, batch, detect_drift(reference, batch.sample, known)


def _probabilities(state: State, rows: ClassifierOutputs) -> np.ndarray:
    return make_predictor(state, "probabilities").on_checked(rows)["probabilities"]


def _adjustment(state: State, reference: Reference, batch: Batch, found: Detection) -> Adjustment | None:
    """Always from the original fit. The rows of `batch` are preprocessed."""
    scaler = OneTemperature(reference.temperature) if found.features_broken else state.scaler
    original = State(scaler, state.summary, state.schema)
    return fit_adjustment(reference, batch, found, functools.partial(_probabilities, original), scaler.keeps_class)


def _judge(state: State, reference: Reference, batch: Batch, found: Detection) -> Fit:
    """An adaptation is stale if adapting afresh would give other probabilities."""
    if state.tracked is not None or state.adjustment is None:
        return "original" if state.tracked is None else "tracked"
    if batch.labelled is None and state.adjustment.labelled_kind == KINDS.index(found.kind):
        return "adapted"  # Its labels showed more, of such rows, than these can.
    if state.scaler.uses_features and batch.sample.features is None:  # Then the adjustments are set on one temperature.
        state = dataclasses.replace(state, scaler=OneTemperature(reference.temperature))
    given = State(state.scaler, state.summary, state.schema, adjustment=state.adjustment)
    fresh = dataclasses.replace(given, adjustment=_adjustment(state, reference, batch, found))
    served, due = (_probabilities(one, batch.sample) + 1e-12 for one in (given, fresh))
    served_nll, due_nll = (-batch.sample.row_weights @ (due * np.log(one)).sum(axis=1) for one in (served, due))
    return "stale" if served_nll > (1 + _STALE_LOSS) * due_nll else "adapted"


def monitor(state: State, batch: Batch, class_shares: Any) -> Drift:
    reference, batch, found = detect(state, batch, class_shares)
    novelty = [
        reference.row_novelty(part.logits, None if found.features_broken else part.features, batch.has_raw_logits)
        for part in map(batch.sample.take, chunk_slices(len(batch.sample), 4096))  # Its distances and quantiles.
    ]
    fit, has_bias = _judge(state, reference, batch, found), state.adjustment and state.adjustment.bias is not None
    return describe_drift(reference, found, np.concatenate(novelty), batch, fit, "classes" if has_bias else "inputs")


def adapt(state: State, batch: Batch, class_shares: Any) -> State:
    """Always from the original fit, whatever `adapt` or a tracker added to `state`."""
    reference, batch, found = detect(state, batch, class_shares)
    adjustment, account = _adjustment(state, reference, batch, found), ""
    if adjustment is not None:
        labels = "no" if batch.labelled is None else f"{len(batch.labelled):,}"
        account = f"Adapted to {batch.rows:,} rows with {_WHAT_MOVED[found.kind]}, using {labels} labels."
        account += " Their features were broken, so it no longer reads features." * found.features_broken
    summary = SummaryLeaves.of(dataclasses.replace(state.summary.read(), adaptation=account))
    return dataclasses.replace(state, adjustment=adjustment, tracked=None, summary=summary)
