"""A bounded random sample of the rows to monitor or adapt to, which may come a chunk at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.reference.reference import sample_size
from adats_jax.calibrators.state import State
from adats_jax.drift.monitoring.representation import Representation, representation
from adats_jax.errors import TooFewRows
from adats_jax.inputs.dependence.independence import independent_units
from adats_jax.inputs.labels import ReadLabels
from adats_jax.inputs.meaning.agreement import Reading, check_agreement
from adats_jax.inputs.per_row import given_weights, group_codes, group_ids, refuse_stacked_batches, relative_weights
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.inputs.schema import Schema
from adats_jax.runtime.chunks import chunk_slices
from adats_jax.runtime.progress import with_progress
from adats_jax.statistics.column_views import Gaps
from adats_jax.statistics.effective_size import effective_weights

MIN_ROWS = 50  # The tests rest on means being about Gaussian.
MAX_ROWS = 10_000  # More would add little: the reference has noise of its own.

Column = str | int  # A feature's name, or its index in an array.


class Batch(NamedTuple):
    """Two random samples of the rows that were given. In each, the weights add up to the effective sample size."""

    sample: ClassifierOutputs  # Drawn from all rows, with their labels removed.
    labelled: ClassifierOutputs | None  # Drawn from the rows that have a label.
    rows: int
    has_raw_logits: bool
    labelled_rows: int
    # The rest are set when the batch is preprocessed, and keep what that would hide.
    columns: tuple[Column, ...] = ()  # For each encoded feature, the column that it comes from.
    gaps: Gaps | None = None  # In the sample's features.
    mismatched: float | None = None  # The share of rows that fail the check of the linear head, if there is one.
    representation: Representation | None = None  # If there are labels.


class _Reservoir:
    """A uniform sample of a stream: the rows with the lowest random keys."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._rng = np.random.default_rng(0)
        self._largest_key = 1.0
        self._pieces: list[list[Any]] = []

    def add(self, arrays: list[Any], wanted: np.ndarray) -> None:
        keys = self._rng.random(len(wanted))
        taken = (keys < self._largest_key) & wanted
        if taken.any():
            self._pieces.append([None if array is None else array[taken] for array in (keys, *arrays)])
        if sum(len(piece[0]) for piece in self._pieces) > 2 * self._size:
            self._prune()

    def _prune(self) -> None:
        joined = [None if parts[0] is None else np.concatenate(parts) for parts in zip(*self._pieces, strict=True)]
        keys: Any = joined[0]
        if len(keys) > self._size:
            self._largest_key = np.partition(keys, self._size)[self._size]
        self._pieces = [[None if array is None else array[keys < self._largest_key] for array in joined]]

    def outputs(self) -> ClassifierOutputs | None:
        if not self._pieces:
            return None
        self._prune()
        _, logits, labels, features, ids, weights = self._pieces[0]
        outputs = ClassifierOutputs(
            logits, labels, features, groups=group_codes(ids), weights=relative_weights(weights)
        )
        units = independent_units(outputs)
        return dataclasses.replace(outputs, groups=units, weights=effective_weights(outputs.row_weights, units))


class BatchSampler:
    """Give it each chunk of rows with `add`, and then take its `batch`. Every row is checked."""

    def __init__(self, schema: Schema, with_features: bool = True) -> None:
        self.with_features = with_features
        self._everything = _Reservoir(sample_size(schema.num_classes, MAX_ROWS))
        self._labelled = _Reservoir(sample_size(schema.num_classes, MAX_ROWS))
        self._reading = Reading(schema, "names")
        self._stacked: tuple[int, ...] = (0,)  # The leading shape of all the rows that came with no groups.
        self._class_axis: int | None = None
        self._seen = 0
        self._counted = 0
        self._has_raw_logits = True
        self._with_labels = 0

    def add(self, rows: UncheckedRows, read: ReadLabels | None = None, groups: Any = None, weights: Any = None) -> None:
        """Take in some rows, and any labels that were `read` for them. A row of weight 0 is left out."""
        labels = None if read is None else read.indices
        if read is not None:
            self._reading = self._reading._replace(label_kind=read.kind, lone_class=rows.lone_class)
        if groups is None and rows.leading:
            self._stacked = self._stacked[0] + rows.leading[0], *rows.leading[1:]
            self._class_axis = rows.class_axis
        rows = rows if self.with_features else dataclasses.replace(rows, features=None)
        rows.refuse_probabilities_as_logits(expects_logits=self._seen > 0)
        groups = rows.aligned(groups, "groups")
        weights = rows.aligned(weights, "sample_weight")
        ids = group_ids(groups, rows.leading, self._seen)
        weights = given_weights(weights, rows.leading, self._seen)
        ids = self._seen + np.arange(len(rows)) if ids is None else ids
        weights = np.ones(len(rows)) if weights is None else weights
        unknown = np.broadcast_to(np.int32(-1), rows.scores.shape if rows.multilabel else len(rows))
        is_labelled = np.zeros(len(rows), bool)
        if labels is not None:
            has_a_label = (labels >= 0).any(axis=tuple(range(1, labels.ndim)))
            is_labelled = (weights > 0) & has_a_label
        parts = list(chunk_slices(len(rows), rows.num_classes + (rows.feature_width or 0)))
        for part in with_progress(parts, "Sampling"):
            logits = rows.logits(part)
            rest = [rows.checked_features(part), ids[part], weights[part]]
            self._everything.add([logits, unknown[part], *rest], weights[part] > 0)
            if labels is not None:
                self._labelled.add([logits, labels[part], *rest], is_labelled[part])
        self._seen += len(rows)
        self._counted += int(np.count_nonzero(weights))
        self._with_labels += int(np.count_nonzero(is_labelled))
        self._has_raw_logits = not rows.are_probabilities

    def batch(self, trust_labels: bool = False) -> Batch:
        refuse_stacked_batches(self._stacked, self._class_axis)
        sample = self._everything.outputs()
        if sample is None or self._counted < MIN_ROWS:
            which = "rows" if self._counted == self._seen else "rows with a weight above 0"
            message = f"{self._counted} {which} are too few to say anything about drift; give at least {MIN_ROWS}"
            raise TooFewRows(message, self._counted)
        labelled = self._labelled.outputs()
        if labelled is not None and not trust_labels:
            check_agreement(labelled, self._reading)
        return Batch(
            sample=sample,
            labelled=labelled,
            rows=self._counted,
            has_raw_logits=self._has_raw_logits,
            labelled_rows=self._with_labels,
        )


def batch_sampler(state: State, action: str) -> BatchSampler:
    """What collects the rows for an `action` that is `monitor` or `adapt`."""
    if action == "monitor":
        state.require_reference(action)
        return BatchSampler(state.schema, with_features=True)
    state.require_one_label(action)
    # `adapt` ignores features that the method does not use, so that they cannot move its probabilities.
    return BatchSampler(state.schema, with_features=state.scaler.uses_features)


def preprocessed(state: State, reference: AnyReference, batch: Batch) -> Batch:
    """The batch as the method would see it, with all that the tests need to know of it."""
    preprocessing = jax.device_get(state.preprocessing)

    def apply(rows: ClassifierOutputs) -> ClassifierOutputs:
        logits, features = preprocessing(rows.logits, rows.features)
        return dataclasses.replace(rows, logits=logits, features=features)

    given = batch.sample
    batch = batch._replace(sample=apply(given))
    if batch.labelled is not None:
        labelled = apply(batch.labelled)
        found = representation(batch.sample, labelled, batch.rows, reference)
        batch = batch._replace(labelled=labelled, representation=found)
    if given.features is None or batch.sample.features is None:
        return batch
    columns: Sequence[Column] = state.schema.feature_names or range(given.features.shape[1])
    if (encoding := preprocessing.encoding) is not None:
        columns = [columns[source] for source in encoding.source_columns]
        batch = batch._replace(gaps=encoding.gaps(given.features))
    if (head := jax.device_get(state.head_for(not batch.has_raw_logits))) is not None and head.is_linear:
        is_mismatched = head.check(preprocessing.masked(given.logits), batch.sample.features).is_mismatched
        batch = batch._replace(mismatched=float(np.average(is_mismatched, weights=given.row_weights)))
    return batch._replace(columns=tuple(columns))
