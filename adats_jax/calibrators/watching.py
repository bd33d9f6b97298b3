"""Monitoring, adapting and deciding with a calibrator's contents. `deployment/` has the statistics."""

import dataclasses
import numbers
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.contents import Contents, Model, encode_summary
from adats_jax.calibrators.running import predict_checked
from adats_jax.calibrators.scaling import OneTemperature
from adats_jax.deployment.adaptation import fit_adjustment
from adats_jax.deployment.batch import Batch
from adats_jax.deployment.decisions import Decisions
from adats_jax.deployment.drift import Drift, Findings, check_shares, describe_drift, examine
from adats_jax.deployment.reference import Reference
from adats_jax.errors import InputError, warn
from adats_jax.outputs.arrays import is_traced
from adats_jax.runtime.sharding import chunk_slices


def require_reference(contents: Contents, action: str) -> tuple[Reference, Decisions]:
    if contents.schema.multilabel:
        raise InputError(f"{action} needs one label a row, and this calibrator is multi-label")
    if contents.reference is None or contents.decisions is None:
        raise InputError(
            f"{action} needs a reference to the calibration rows, which a calibrator of format 1 lacks; fit it again"
        )
    return contents.reference, contents.decisions


def _examine(contents: Contents, batch: Batch, class_shares: Any, action: str) -> tuple[Reference, Batch, Findings]:
    reference, preparation = jax.device_get((require_reference(contents, action)[0], contents.preparation))
    logits, features = preparation(batch.sample.logits, batch.sample.features)
    prepared = batch._replace(sample=dataclasses.replace(batch.sample, logits=logits, features=features))
    told = check_shares(class_shares, reference, contents.schema.class_names)
    return reference, prepared, examine(reference, prepared, told)


def monitor(contents: Contents, batch: Batch, class_shares: Any) -> Drift:
    reference, prepared, findings = _examine(contents, batch, class_shares, "monitor")
    parts = map(prepared.sample.take, chunk_slices(len(prepared.sample), 4096))
    novelty = [
        reference.row_novelty(part.logits, None if findings.features_broken else part.features, batch.have_size)
        for part in parts
    ]
    return describe_drift(reference, batch, findings, np.concatenate(novelty))


def adapt(contents: Contents, batch: Batch, class_shares: Any) -> Contents:
    """Always from the original fit, whatever adjustment `contents` has."""
    reference, _, findings = _examine(contents, batch, class_shares, "adapt")
    findings = findings._replace(features_broken=findings.features_broken and contents.scaler.uses_features)
    model = Model(
        OneTemperature(reference.temperature) if findings.features_broken else contents.scaler, contents.preparation
    )
    adjustment = fit_adjustment(
        reference, batch, findings, lambda rows: predict_checked(contents, model, rows)[0], model.scaler.keeps_class
    )
    account = ""
    if adjustment is not None:
        moved = {"none": "no drift in their logits", "classes": "other class shares", "inputs": "moved inputs"}
        labels = "no" if batch.labelled is None else f"{len(batch.labelled):,}"
        account = f"Adapted to {batch.rows:,} rows with {moved[findings.kind]}, using {labels} labels."
        account += " Their features were broken, so it no longer reads features." * findings.features_broken
    summary = encode_summary(dataclasses.replace(contents.summary, adaptation=account))
    return dataclasses.replace(contents, adjustment=adjustment, encoded_summary=summary)


def _decisions(contents: Contents, name: str, target: Any) -> Decisions:
    _, decisions = require_reference(contents, f"a target {name}")
    if not is_traced(target) and not (isinstance(target, numbers.Real | jax.Array) and 0 < float(target) < 1):
        raise InputError(f"{name} is {target!r}, but must be a fraction such as 0.95")
    if contents.adjustment is not None:
        warn(f"this calibrator was adapted to drift, which voids the promise of {name}; fit it again on new labels")
    return decisions


def set_threshold(contents: Contents, coverage: Any, per_class: bool) -> Any:
    with jax.ensure_compile_time_eval():
        threshold = _decisions(contents, "coverage", coverage).set_threshold(
            coverage, contents.schema.num_classes, per_class
        )
    if is_traced(threshold):
        return threshold
    if unbounded := int(np.sum(np.asarray(threshold) == 0)):
        which = f"{unbounded} of the classes, so these are" if per_class else "that, so every class is"
        warn(f"a coverage of {coverage} needs more calibration rows than there were for {which} in every set")
    return np.asarray(threshold)


def confidence_threshold(contents: Contents, accuracy: Any) -> Any:
    decisions = _decisions(contents, "accuracy", accuracy)
    with jax.ensure_compile_time_eval():
        threshold = decisions.threshold(accuracy)
    if is_traced(threshold):
        return threshold
    if np.isinf(threshold):
        warn(
            f"no threshold reaches an accuracy of {accuracy} with 90% confidence, so nothing is accepted. The most "
            f"that the calibration rows can promise is {np.max(decisions.accuracy):.4f}; lower the target, or add rows"
        )
    return float(threshold)
