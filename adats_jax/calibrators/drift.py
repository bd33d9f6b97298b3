"""`monitor` and `adapt` for a calibrator's state. The statistics are in `adats_jax.monitoring`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.inference import make_predictor
from adats_jax.calibrators.scaling import OneTemperature
from adats_jax.calibrators.state import State
from adats_jax.calibrators.summary import SummaryLeaves
from adats_jax.inputs.class_shares import check_class_shares
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring.adaptation import fit_adjustment
from adats_jax.monitoring.batch import Batch, BatchSampler
from adats_jax.monitoring.detection import Detection, detect_drift
from adats_jax.monitoring.drift import Drift, describe_drift
from adats_jax.monitoring.reference import Reference
from adats_jax.runtime.chunks import chunk_slices

_WHAT_MOVED = {"none": "no drift in their logits", "classes": "other class shares", "inputs": "moved inputs"}


def batch_sampler(state: State, action: str) -> BatchSampler:
    """`adapt` ignores features that the method does not use, so that they cannot move its probabilities."""
    state.require_reference(action)
    return BatchSampler(state.schema.num_classes, with_features=action == "monitor" or state.scaler.uses_features)


def detect(state: State, sample: ClassifierOutputs, shares: Any) -> tuple[Reference, ClassifierOutputs, Detection]:
    """Also gives the reference on the host, and the preprocessed sample."""
    reference, preprocessing = jax.device_get((state.require_reference("monitoring")[0], state.preprocessing))
    logits, features = preprocessing(sample.logits, sample.features)
    sample = dataclasses.replace(sample, logits=logits, features=features)
    known = check_class_shares(shares, np.asarray(reference.class_shares, np.float64), state.schema.class_names)
    return reference, sample, detect_drift(reference, sample, known)


def monitor(state: State, batch: Batch, class_shares: Any) -> Drift:
    reference, sample, found = detect(state, batch.sample, class_shares)
    novelty = [
        reference.row_novelty(part.logits, None if found.features_broken else part.features, batch.has_raw_logits)
        for part in map(sample.take, chunk_slices(len(sample), 4096))  # A row has some 4,096 distances and quantiles.
    ]
    return describe_drift(reference, found, np.concatenate(novelty), batch.rows)


def adapt(state: State, batch: Batch, class_shares: Any) -> State:
    """Always from the original fit, whatever `adapt` or a tracker added to `state`."""
    reference, _, found = detect(state, batch.sample, class_shares)
    scaler = OneTemperature(reference.temperature) if found.features_broken else state.scaler
    predictor = make_predictor(dataclasses.replace(state, scaler=scaler, adjustment=None, tracked=None), "probabilities")
    adjustment = fit_adjustment(
        reference, batch, found, lambda rows: predictor.on_checked(rows)["probabilities"], scaler.keeps_class
    )
    account = ""
    if adjustment is not None:
        labels = "no" if batch.labelled is None else f"{len(batch.labelled):,}"
        account = f"Adapted to {batch.rows:,} rows with {_WHAT_MOVED[found.kind]}, using {labels} labels."
        account += " Their features were broken, so it no longer reads features." * found.features_broken
    summary = SummaryLeaves.of(dataclasses.replace(state.summary.read(), adaptation=account))
    return dataclasses.replace(state, adjustment=adjustment, tracked=None, summary=summary)
