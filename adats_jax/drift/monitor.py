"""`monitor`: detect what moved, estimate the accuracy, judge the calibrator, and word the result."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators.preprocessing import Preprocessing
from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.reference.multilabel import LabelReference
from adats_jax.calibrators.reference.reference import Reference
from adats_jax.calibrators.scaling import OneTemperature
from adats_jax.calibrators.state import State
from adats_jax.drift.adapt import (
    adjustment_for,
    served_probabilities,
)
from adats_jax.drift.monitoring.batch import Batch
from adats_jax.drift.monitoring.detection import KINDS, Detection, Kind, detect, detect_drift
from adats_jax.drift.monitoring.estimated_accuracy import estimate_accuracy
from adats_jax.drift.monitoring.labelled import labels_show_harm
from adats_jax.drift.monitoring.result import Drift, Judgement, describe_drift

# An adaptation is stale if a new one would lower the expected NLL by about this share. Two adaptations to similar
# batches of 1,000 rows differ by less.
_STALE_LOSS = 0.05
_LEAST_CHANGE = 1e-3  # The share of probability that adapting must move, to be worth advising.


def _as_adapt_sees(state: State, reference: Reference, batch: Batch, found: Detection) -> tuple[Batch, Detection]:
    """The batch and its drift for `adapt`, which unlike `monitor` ignores features that the method does not use."""
    if batch.sample.features is None or state.scaler.uses_features:
        return batch, found
    unseen = batch._replace(sample=dataclasses.replace(batch.sample, features=None), mismatched=None)
    return unseen, detect_drift(reference, unseen, found.class_shares if found.shares_are_known else None)


class _EffectOfAdapting(NamedTuple):
    is_advisable: bool  # It would change the probabilities, and for the right reason.
    is_large: bool  # It would lower the expected NLL by much.


def _effect_of_adapting(state: State, reference: Reference, batch: Batch, found: Detection) -> _EffectOfAdapting:
    """Compare the calibrator's probabilities with those that it would give after `adapt` on these rows."""
    seen, as_adapt_sees = _as_adapt_sees(state, reference, batch, found)
    fresh = dataclasses.replace(state, adjustment=adjustment_for(state, reference, seen, as_adapt_sees))
    served = served_probabilities(state, batch.sample)
    adapted = served_probabilities(fresh, batch.sample)
    weights = batch.sample.row_weights

    def expected_nll(probabilities: np.ndarray) -> float:
        """If the adapted probabilities are the true ones."""
        return -weights @ (adapted * np.log(probabilities + 1e-12)).sum(axis=1)

    total_variation = np.average(np.abs(served - adapted).sum(axis=1) / 2, weights=weights)
    # Without the features, `adapt` may take moved inputs for other shares.
    is_misled = as_adapt_sees.kind != found.kind and batch.labelled is None
    return _EffectOfAdapting(
        is_advisable=bool(total_variation > _LEAST_CHANGE) and not is_misled,
        is_large=bool(expected_nll(served) > (1 + _STALE_LOSS) * expected_nll(adapted)),
    )


def _judge(state: State, reference: AnyReference, batch: Batch, found: Detection) -> Judgement:
    """Whether this calibrator still suits the rows: whether their labels contradict it, and `adapt` would help.

    `batch` is preprocessed. If it lacks features that the calibrator needs, one temperature is judged in its place.
    """
    given = dataclasses.replace(state, preprocessing=Preprocessing())
    adjustment = state.adjustment
    if batch.sample.features is None and (state.scaler.uses_features or state.model.uses_features):
        given = dataclasses.replace(given, scaler=OneTemperature(reference.temperature), tracked=None)
    labelled = batch.labelled
    is_contradicted = labelled is not None and labels_show_harm(batch, served_probabilities(given, labelled), reference)
    if state.tracked is not None:
        return Judgement("tracked", is_contradicted)
    if isinstance(reference, LabelReference):
        return Judgement("multilabel", is_contradicted)
    if adjustment is None:
        has_moved = found.kind != "none" or found.features_broken
        would_adapt = has_moved and _effect_of_adapting(given, reference, batch, found).is_advisable
        return Judgement("original", is_contradicted, would_adapt)
    effect = _effect_of_adapting(given, reference, batch, found)
    # If it was adapted to such rows with labels, those showed more than these rows can.
    knew_more = labelled is None and adjustment.labelled_kind == KINDS.index(found.kind)
    adapted_to: Kind = "inputs" if adjustment.bias is None else "classes"
    is_stale = effect.is_large and not knew_more
    return Judgement("stale" if is_stale else "adapted", is_contradicted, effect.is_advisable, adapted_to)


def monitor_batch(state: State, batch: Batch, class_shares: Any = None) -> Drift:
    reference, batch, found = detect(state, batch, class_shares)
    judged = _judge(state, reference, batch, found)
    return describe_drift(reference, found, estimate_accuracy(reference, found), batch, judged)
