"""The table of scores, and `evaluate`. A score added to `SCORES` appears in results, comparisons and commands.

The scores themselves are in `adats_jax.metrics`. Here they run in two steps, so that the probabilities can come a
chunk at a time: a few numbers for each row, and then the totals.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from adats_jax.errors import check_whole_number
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.checks import check_targets, learn_schema
from adats_jax.limits import DEFAULT_BINS, IGNORE_LABEL, MAX_BINS
from adats_jax.metrics.bins import class_gap_sums, equal_count_bins, equal_width_bins, mean_class_error, smoothed_error
from adats_jax.metrics.rejection import aurra, log_evidence, negative_entropy
from adats_jax.metrics.scores import row_brier, row_nll, top_label
from adats_jax.metrics.sums import weighted_mean
from adats_jax.runtime.chunks import bulk_size, chunk_results, join_chunks, padded
from adats_jax.runtime.compilation import default_settings
from adats_jax.runtime.forking import refuse_if_forked

SCORES_REVISION = 3  # Raise it when a score is added or corrected, so that experiments score again.
# One program for all scores compiles fastest, but holds all their sorts at once: over 100 bytes a row.
_SEPARATE_FROM_ROWS = 2**20


class RowScores(NamedTuple):
    """Numbers for each row; in a multi-label task, for each row and label. A file of confidences has only three."""

    confidence: Any
    correct: Any
    weights: Any
    nll: Any = None
    brier: Any = None
    negative_entropy: Any = None
    log_evidence: Any = None

    @property
    def top(self) -> tuple[Any, Any, Any]:
        return self.confidence, self.correct, self.weights

    def mean(self, values: Any) -> jax.Array | None:
        return None if values is None else weighted_mean(values, self.weights)

    def aurra(self, certainty: Any) -> jax.Array | None:
        return None if certainty is None else aurra(certainty, self.correct, self.weights)


class Score(NamedTuple):
    """`of_rows` takes `RowScores` and the number of bins, and gives None if the rows lack what it needs."""

    title: str
    of_rows: Callable[[RowScores, int], jax.Array | None] = lambda rows, bins: None
    is_percent: bool = True
    digits: int = 2


SCORES = {
    "accuracy": Score("Accuracy", lambda rows, _: rows.mean(rows.correct)),
    "nll": Score("NLL", lambda rows, _: rows.mean(rows.nll), False, 4),
    "brier": Score("Brier", lambda rows, _: rows.mean(rows.brier), False, 4),
    "ece": Score("ECE", lambda rows, bins: equal_width_bins(*rows.top, bins).expected_error()),
    "ada_ece": Score("AdaECE", lambda rows, bins: equal_count_bins(*rows.top, bins).expected_error()),
    "smooth_ece": Score("Smooth ECE", lambda rows, _: smoothed_error(*rows.top)),
    "max_calibration_error": Score(
        "Maximum calibration error", lambda rows, bins: equal_width_bins(*rows.top, bins).max_error()
    ),
    "classwise_ece": Score("Class-wise ECE", digits=3),  # It needs every class, so it is summed chunk by chunk.
    "aurra_confidence": Score("AURRA confidence", lambda rows, _: rows.aurra(rows.confidence)),
    "aurra_dempster_shafer": Score("AURRA Dempster-Shafer", lambda rows, _: rows.aurra(rows.log_evidence)),
    "aurra_entropy": Score("AURRA entropy", lambda rows, _: rows.aurra(rows.negative_entropy)),
    "mean_temperature": Score("Mean temperature", is_percent=False, digits=3),  # Experiments add it.
}


def _in_precision_of(values: np.ndarray) -> contextlib.AbstractContextManager[None]:
    """float64 stays so, or confidences within 1e-7 of 1 would tie. A TPU has no float64."""
    refuse_if_forked()
    return default_settings(double_precision=values.dtype == np.float64 and jax.default_backend() != "tpu")


@functools.partial(jax.jit, static_argnames="bins")
def _score_chunk(
    probabilities: jax.Array, labels: jax.Array, weights: jax.Array, bins: int
) -> tuple[RowScores, jax.Array]:
    """A multi-label chunk is (rows, labels, 2). Each of its cells is scored as a row of a binary task."""
    is_multilabel, classes = labels.ndim == 2, probabilities.shape[-1]
    if is_multilabel:
        gap_sums = class_gap_sums(probabilities[..., 1], labels == 1, weights, bins)
    else:
        gap_sums = class_gap_sums(probabilities, jax.nn.one_hot(labels, classes, dtype=bool), weights, bins)
    cells, cell_labels = probabilities.reshape(-1, classes), labels.ravel()
    scores = RowScores(
        *top_label(cells, cell_labels),
        weights=weights.repeat(labels.size // len(labels)),
        nll=row_nll(cells, cell_labels),
        brier=row_brier(cells, cell_labels) / (2 if is_multilabel else 1),  # One squared error a cell, and not two.
        negative_entropy=negative_entropy(cells),
    )
    return jax.tree.map(lambda values: values.reshape(labels.shape), scores), gap_sums


@functools.partial(jax.jit, static_argnames=("bins", "names"))
def _totals(rows: RowScores, bins: int, names: tuple[str, ...]) -> dict[str, jax.Array | None]:
    return {name: SCORES[name].of_rows(rows, bins) for name in names}


_log_evidence, _mean_class_error = jax.jit(log_evidence), jax.jit(mean_class_error)


def _weights_or_counts(weights: np.ndarray | None, rows: int) -> np.ndarray:
    return np.ones(rows, np.int32) if weights is None else weights


def score_rows(
    read: Callable[[slice], np.ndarray], labels: np.ndarray, weights: np.ndarray | None, bins: int
) -> tuple[RowScores, float]:
    """Each row's numbers on the host, and the class-wise ECE. `read` gives the probabilities of a slice of rows."""
    bins, weights = check_whole_number(bins, "bins", 1, MAX_BINS), _weights_or_counts(weights, len(labels))
    first, gap_sums = read(slice(0, 1)), np.zeros(())

    def chunk(part: slice) -> tuple:
        return read(part), labels[part].astype(np.int32, copy=False), weights[part]

    def each_chunk() -> Iterator[tuple[slice, RowScores]]:
        nonlocal gap_sums
        function = functools.partial(_score_chunk, bins=bins)
        for part, (scores, sums) in chunk_results(function, chunk, len(labels), bulk_size(len(labels), first.size)):
            gap_sums = gap_sums + np.asarray(sums)
            yield part, scores

    with _in_precision_of(first):
        rows = jax.tree.map(np.ravel, join_chunks(each_chunk(), len(labels)))
        return rows, float(_mean_class_error(gap_sums, weights.sum(dtype=np.float64)))


def total_scores(rows: RowScores, bins: int, classwise_ece: float | None = None) -> dict[str, float]:
    programs = [tuple(SCORES)] if len(rows.confidence) < _SEPARATE_FROM_ROWS else [(name,) for name in SCORES]
    totals: dict[str, Any] = {}
    with _in_precision_of(rows.confidence):
        rows = jax.device_put(padded(rows))
        for names in programs:
            totals |= jax.device_get(_totals(rows, bins, names))
    totals["classwise_ece"] = classwise_ece
    return {name: float(total) for name in SCORES if (total := totals[name]) is not None}


def score_confidences(
    confidence: np.ndarray, correct: np.ndarray, weights: np.ndarray | None = None, bins: int = DEFAULT_BINS
) -> dict[str, float]:
    rows = RowScores(confidence, correct, _weights_or_counts(weights, len(correct)))
    return total_scores(rows, check_whole_number(bins, "bins", 1, MAX_BINS))


def score_probabilities(
    probabilities: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    bins: int = DEFAULT_BINS,
    scaled_logits: np.ndarray | None = None,
) -> dict[str, float]:
    """`evaluate` for rows that are already checked. The Dempster-Shafer score needs the logits."""
    rows, classwise_ece = score_rows(probabilities.__getitem__, labels, weights, bins)
    if scaled_logits is not None:
        rows = rows._replace(log_evidence=np.asarray(_log_evidence(scaled_logits)))
    return total_scores(rows, bins, classwise_ece)


def evaluate(
    probabilities: Values,
    labels: Values,
    bins: int = DEFAULT_BINS,
    *,
    class_names: Values | None = None,
    ignore_label: int | str | None = IGNORE_LABEL,
    sample_weight: Values | None = None,
    multilabel: bool = False,
) -> dict[str, float]:
    """Score probabilities against labels. `adats_jax.metrics` has each score's formula and reference.

    Args:
        probabilities: `(..., classes)`, or one column with the probability of class 1.
        labels: class indices, one-hot rows, or names when the classes have names.
        bins: the number of bins in each calibration error.
        class_names: the classes, in column order. A DataFrame's columns are matched with them.
        ignore_label: rows with this label are left out.
        sample_weight: how much each row counts.
        multilabel: each column is a yes or no of its own, and `labels` is a matrix of 0 and 1. Scores are then
            for each cell.

    Returns:
        `accuracy`, `nll`, `brier`, `ece`, `ada_ece`, `smooth_ece`, `max_calibration_error`, `classwise_ece`,
        `aurra_confidence` and `aurra_entropy`, as fractions and not percentages.

    Examples:
        >>> scores = evaluate([[0.9, 0.1], [0.7, 0.3]], [0, 1])
        >>> scores["accuracy"], round(scores["ece"], 3)
        (0.5, 0.4)
    """
    rows, schema = learn_schema(None, probabilities, None, labels, class_names, ignore_label, multilabel)
    targets = check_targets(rows, schema, labels, ignore_label, sample_weight=sample_weight)
    scored, classwise_ece = score_rows(
        lambda part: rows.probabilities(targets.source(part)), targets.labels, targets.weights, bins
    )
    return total_scores(scored, int(bins), classwise_ece)
