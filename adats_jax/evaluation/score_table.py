"""The table of scores. A score added to `SCORES` appears in results, comparisons and commands.

The scores themselves are in `adats_jax.metrics`. Here they run in two steps, so that the probabilities can come a
chunk at a time: a few numbers for each row, and then the totals.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adats_jax.errors import check_whole_number
from adats_jax.limits import DEFAULT_BINS, MAX_BINS
from adats_jax.metrics.binary import PositiveRows
from adats_jax.metrics.bins import class_gap_sums, equal_count_bins, equal_width_bins, mean_class_error, smoothed_error
from adats_jax.metrics.proper_scores import row_brier, row_nll, top_label
from adats_jax.metrics.rejection import aurra, log_evidence, negative_entropy
from adats_jax.metrics.sums import weighted_mean
from adats_jax.runtime.chunks import bulk_size, chunk_results, join_chunks, padded
from adats_jax.runtime.compilation import default_settings
from adats_jax.runtime.forking import refuse_if_forked
from adats_jax.runtime.records import float64

# One program for all scores compiles fastest, but holds all their sorts at once: over 100 bytes a row.
_SEPARATE_FROM_ROWS = 2**20


class RowScores(NamedTuple):
    """Numbers for each row; in a multi-label task, for each known cell. A file of confidences has only three."""

    confidence: Any
    correct: Any
    weights: Any
    nll: Any = None
    brier: Any = None
    negative_entropy: Any = None
    log_evidence: Any = None
    positive: Any = None  # `PositiveRows`, if there are two classes.

    @property
    def top(self) -> tuple[Any, Any, Any]:
        return self.confidence, self.correct, self.weights

    def mean(self, values: Any) -> jax.Array | None:
        return None if values is None else weighted_mean(values, self.weights)

    def aurra(self, certainty: Any) -> jax.Array | None:
        return None if certainty is None else aurra(certainty, self.correct, self.weights)


class Score(NamedTuple):
    """How a score is computed and shown.

    `of_rows` takes `RowScores` and the number of bins, and gives None if the rows lack what it needs.
    """

    title: str
    of_rows: Callable[[RowScores, int], jax.Array | None] = lambda rows, bins: None
    is_percent: bool = True
    digits: int = 2
    limits: tuple[float, float] = (0.0, 1.0)
    is_error: bool = False  # Whether it is a calibration error, which noise only raises.


def _binary(score: Callable[..., jax.Array]) -> Callable[[RowScores, int], jax.Array | None]:
    """A score of the positive class, which only a task with two classes has."""
    return lambda rows, _: None if rows.positive is None else score(rows.positive, rows.weights)


def _positive_ece(rows: RowScores, bins: int) -> jax.Array | None:
    return None if rows.positive is None else rows.positive.positive_ece(rows.weights, bins)


SCORES = {
    "accuracy": Score("Accuracy", lambda rows, _: rows.mean(rows.correct)),
    "nll": Score("NLL", lambda rows, _: rows.mean(rows.nll), is_percent=False, digits=4, limits=(0.0, math.inf)),
    "brier": Score("Brier", lambda rows, _: rows.mean(rows.brier), is_percent=False, digits=4, limits=(0.0, 2.0)),
    "ece": Score("ECE", lambda rows, bins: equal_width_bins(*rows.top, bins).expected_error(), is_error=True),
    "ada_ece": Score("AdaECE", lambda rows, bins: equal_count_bins(*rows.top, bins).expected_error(), is_error=True),
    "smooth_ece": Score("Smooth ECE", lambda rows, _: smoothed_error(*rows.top), is_error=True),
    "max_calibration_error": Score(
        "Maximum calibration error", lambda rows, bins: equal_width_bins(*rows.top, bins).max_error(), is_error=True
    ),
    # It needs every class, so it is summed chunk by chunk.
    "classwise_ece": Score("Class-wise ECE", digits=3, is_error=True),
    "aurra_confidence": Score("AURRA confidence", lambda rows, _: rows.aurra(rows.confidence)),
    "aurra_dempster_shafer": Score("AURRA Dempster-Shafer", lambda rows, _: rows.aurra(rows.log_evidence)),
    "aurra_entropy": Score("AURRA entropy", lambda rows, _: rows.aurra(rows.negative_entropy)),
    "observed_to_expected": Score(
        "Observed / expected", _binary(PositiveRows.observed_to_expected), is_percent=False, limits=(0.0, math.inf)
    ),
    "calibration_slope": Score(
        "Calibration slope", _binary(PositiveRows.calibration_slope), is_percent=False, limits=(-math.inf, math.inf)
    ),
    "positive_ece": Score("Positive ECE", _positive_ece, is_error=True),
    "auroc": Score("AUROC", _binary(PositiveRows.auroc)),
    "average_precision": Score("Average precision", _binary(PositiveRows.average_precision)),
    "mean_temperature": Score("Mean temperature", is_percent=False, digits=3),  # Experiments add these two.
    "ece_if_calibrated": Score("ECE floor"),
}


def _in_precision_of(values: np.ndarray) -> contextlib.AbstractContextManager[None]:
    """Compute in float64 if `values` are, or confidences within 1e-7 of 1 would tie. A TPU has no float64."""
    refuse_if_forked()
    return default_settings(double_precision=values.dtype == np.float64 and jax.default_backend() != "tpu")


def class_columns(probabilities: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each row and class, or label: its probability, its outcome, and whether that is known. If not, both are 0."""
    if labels.ndim == 2:
        return probabilities[..., 1] * (labels >= 0), labels == 1, labels >= 0
    return probabilities, jax.nn.one_hot(labels, probabilities.shape[-1], dtype=bool), jnp.ones((len(labels), 1), bool)


def _positive_rows(probabilities: jax.Array, labels: jax.Array, positive: int) -> PositiveRows:
    if positive == 0:
        return PositiveRows.of(probabilities[:, ::-1], 1 - labels)
    return PositiveRows.of(probabilities, labels)


@functools.partial(jax.jit, static_argnames=("bins", "positive"))
def score_chunk(
    probabilities: jax.Array, labels: jax.Array, weights: jax.Array, bins: int, positive: int = 1
) -> tuple[RowScores, jax.Array]:
    """The numbers for each row of a chunk, and its sums for the class-wise ECE.

    A multi-label chunk is (rows, labels, 2). Each of its cells is scored as a row of a binary task.
    """
    is_multilabel = labels.ndim == 2
    classes = probabilities.shape[-1]
    forecasts, outcomes, _ = class_columns(probabilities, labels)
    gap_sums = class_gap_sums(forecasts, outcomes, weights, bins)
    cells = probabilities.reshape(-1, classes)
    cell_labels = labels.ravel()
    scores = RowScores(
        *top_label(cells, cell_labels),
        weights=weights.repeat(labels.size // len(labels)) * (cell_labels >= 0),
        nll=row_nll(cells, cell_labels),
        brier=row_brier(cells, cell_labels) / (2 if is_multilabel else 1),  # One squared error a cell, and not two.
        negative_entropy=negative_entropy(cells),
        positive=_positive_rows(cells, cell_labels, positive) if classes == 2 else None,
    )
    return jax.tree.map(lambda values: values.reshape(labels.shape), scores), gap_sums


@functools.partial(jax.jit, static_argnames=("bins", "names"))
def _totals(rows: RowScores, bins: int, names: tuple[str, ...]) -> dict[str, jax.Array | None]:
    return {name: SCORES[name].of_rows(rows, bins) for name in names}


_log_evidence = jax.jit(log_evidence)
_mean_class_error = jax.jit(mean_class_error)


def _weights_or_counts(weights: np.ndarray | None, rows: int) -> np.ndarray:
    return np.ones(rows, np.int32) if weights is None else weights


def score_rows(
    read: Callable[[slice], np.ndarray],
    labels: np.ndarray,
    weights: np.ndarray | None,
    bins: int,
    positive: int = 1,
    least_rows: int = 0,
) -> tuple[RowScores, float]:
    """Each row's numbers on the host, and the class-wise ECE. `read` gives the probabilities of a slice of rows."""
    bins = check_whole_number(bins, "bins", 1, MAX_BINS)
    weights = _weights_or_counts(weights, len(labels))
    first = read(slice(0, 1))
    gap_sums = np.zeros(())

    def chunk(part: slice) -> tuple:
        return read(part), labels[part].astype(np.int32, copy=False), weights[part]

    def each_chunk() -> Iterator[tuple[slice, RowScores]]:
        nonlocal gap_sums
        function = functools.partial(score_chunk, bins=bins, positive=positive)
        size = bulk_size(max(least_rows, len(labels)), first.size)
        for part, (scores, sums) in chunk_results(function, chunk, len(labels), size):
            gap_sums = gap_sums + np.asarray(sums)
            yield part, scores

    with _in_precision_of(first):
        rows = jax.tree.map(np.ravel, join_chunks(each_chunk(), len(labels)))
        if labels.min() >= 0:
            return rows, float(_mean_class_error(gap_sums, weights.sum(dtype=np.float64)))
        known = jax.tree.map(lambda values: values[labels.ravel() >= 0], rows)
        return known, float(_mean_class_error(gap_sums, float64(weights) @ (labels >= 0)))


def total_scores(
    rows: RowScores, bins: int, classwise_ece: float | None = None, least_rows: int = 0
) -> dict[str, float]:
    """Every score in `SCORES`, except those that the rows leave undefined."""
    programs = [tuple(SCORES)] if len(rows.confidence) < _SEPARATE_FROM_ROWS else [(name,) for name in SCORES]
    totals: dict[str, Any] = {}
    with _in_precision_of(rows.confidence):
        rows = jax.device_put(padded(rows, least_rows))
        for names in programs:
            totals |= jax.device_get(_totals(rows, bins, names))
    totals["classwise_ece"] = classwise_ece
    return {name: float(totals[name]) for name in SCORES if totals[name] is not None and np.isfinite(totals[name])}


def without_positive(scores: dict[str, float]) -> dict[str, float]:
    """The scores that are the same whichever of two classes is positive."""
    return {name: score for name, score in scores.items() if name not in ("observed_to_expected", "average_precision")}


def score_confidences(
    confidence: np.ndarray, correct: np.ndarray, weights: np.ndarray | None = None, bins: int = DEFAULT_BINS
) -> dict[str, float]:
    rows = RowScores(confidence, correct, _weights_or_counts(weights, len(correct)))
    return total_scores(rows, check_whole_number(bins, "bins", 1, MAX_BINS))


def with_log_evidence(rows: RowScores, scaled_logits: np.ndarray) -> RowScores:
    """Add what the Dempster-Shafer score needs. It comes from the logits, and probabilities do not keep it."""
    return rows._replace(log_evidence=np.asarray(_log_evidence(scaled_logits)))


def score_probabilities(
    probabilities: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    bins: int = DEFAULT_BINS,
    positive: int = 1,
    least_rows: int = 0,
) -> dict[str, float]:
    """`evaluate` for rows that are already checked. With `least_rows`, it uses the programs of a set of that size."""
    rows, classwise_ece = score_rows(probabilities.__getitem__, labels, weights, bins, positive, least_rows)
    return total_scores(rows, bins, classwise_ece, least_rows)
