"""`monitor` and `adapt` for a calibrator's state. The statistics are in `adats_jax.monitoring`."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.inference import make_predictor
from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.scaling import OneTemperature
from adats_jax.calibrators.state import State
from adats_jax.calibrators.summary import SummaryLeaves
from adats_jax.errors import warn
from adats_jax.inputs.class_shares import check_class_shares
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring.adaptation import Adjustment, fit_adjustment
from adats_jax.monitoring.batch import Batch, BatchSampler
from adats_jax.monitoring.detection import KINDS, Detection, detect_drift
from adats_jax.monitoring.drift import Drift, Judgement, describe_drift
from adats_jax.monitoring.labelled import labels_contradict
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


def _is_stale(state: State, reference: Reference, batch: Batch, found: Detection) -> bool:
    """Whether adapting afresh would give other probabilities."""
    assert state.adjustment is not None
    if batch.labelled is None and state.adjustment.labelled_kind == KINDS.index(found.kind):
        return False  # It was adapted to such rows with labels, which showed more than these rows can.
    fresh = dataclasses.replace(state, adjustment=_adjustment(state, reference, batch, found))
    served, due = (_probabilities(one, batch.sample) + 1e-12 for one in (state, fresh))
    served_nll, due_nll = (-batch.sample.row_weights @ (due * np.log(one)).sum(axis=1) for one in (served, due))
    return bool(served_nll > (1 + _STALE_LOSS) * due_nll)


def _judge(state: State, reference: Reference, batch: Batch, found: Detection) -> Judgement:
    """The rows of `batch` are preprocessed. If they lack features that it needs, one temperature stands in for it."""
    given, adjustment = dataclasses.replace(state, preprocessing=Preprocessing()), state.adjustment
    if batch.sample.features is None and (state.scaler.uses_features or state.model.uses_features):
        given = dataclasses.replace(given, scaler=OneTemperature(reference.temperature), tracked=None)
    fit: Any = "original" if state.tracked is None else "tracked"
    if state.tracked is None and adjustment is not None:
        fit = "stale" if _is_stale(given, reference, batch, found) else "adapted"
    is_contradicted = batch.labelled is not None and labels_contradict(
        batch, _probabilities(given, batch.labelled), reference
    )
    return Judgement(fit, "inputs" if adjustment is None or adjustment.bias is None else "classes", is_contradicted)


def monitor(state: State, batch: Batch, class_shares: Any) -> Drift:
    reference, batch, found = detect(state, batch, class_shares)
    novelty = [
        reference.row_novelty(part.logits, None if found.features_broken else part.features, batch.has_raw_logits)
        for part in map(batch.sample.take, chunk_slices(len(batch.sample), 4096))  # Its distances and quantiles.
    ]
    return describe_drift(reference, found, np.concatenate(novelty), batch, _judge(state, reference, batch, found))


def adapt(state: State, batch: Batch, class_shares: Any) -> State:
    """Always from the original fit, whatever `adapt` or a tracker added to `state`."""
    if state.tracked is not None:
        warn("adapt starts from the original fit, so the result has nothing of what the tracker learnt")
    reference, batch, found = detect(state, batch, class_shares)
    adjustment, account = _adjustment(state, reference, batch, found), ""
    if adjustment is not None:
        labels = "no" if batch.labelled is None else f"{len(batch.labelled):,}"
        account = f"Adapted to {batch.rows:,} rows with {_WHAT_MOVED[found.kind]}, using {labels} labels."
        account += " Its confidence was low enough already, so its probabilities stay." * adjustment.changes_nothing
        account += " The class shares were given." * found.shares_are_known
        account += " Their features were broken, so it no longer reads features." * found.features_broken
    summary = SummaryLeaves.of(dataclasses.replace(state.summary.read(), adaptation=account))
    return dataclasses.replace(state, adjustment=adjustment, tracked=None, summary=summary)
