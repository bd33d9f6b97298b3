"""What is kept of a period for good: its counts, and what its own labels say."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from adats_jax.drift.monitoring.labelled import labels_contradict
from adats_jax.drift.tracking.frozen import Frozen
from adats_jax.drift.tracking.history.binary_figures import binary_figures
from adats_jax.drift.tracking.learning.label_weights import LabelWeights
from adats_jax.drift.tracking.storage.period_rows import Answers, PeriodRows, unit_codes
from adats_jax.limits import DEFAULT_BINS
from adats_jax.metrics.bins import equal_width_bins
from adats_jax.runtime.chunks import padded
from adats_jax.runtime.compilation import default_settings
from adats_jax.runtime.forking import refuse_if_forked
from adats_jax.statistics.effective_size import effective_size
from adats_jax.statistics.rates import Residual
from adats_jax.statistics.segments import segment_outcomes
from adats_jax.statistics.selection_bias import LabelSample
from adats_jax.statistics.tally import Tally, tally

_SKETCHED_GROUPS = 16  # Enough to tell a fixed panel from new groups each period.


class PeriodSummary(NamedTuple):
    """A period's figures. `_before` is for the frozen calibrator, and `_after` for what was served.

    The fields with defaults need labels.
    """

    rows: int
    labelled: int
    correct: int
    confidence_before: float
    confidence_after: float
    outcome_variance: float  # The sampling variance of the period's accuracy, if its confidences are true.
    set_size: float
    class_shares: list[float]
    ordinary_variance: float = 0.0  # What the differences between ordinary periods add to that of its accuracy.
    held_back: int = 0  # Labels that are not yet trusted. No other field counts them.
    represented: float = 0.0
    residual: float | None = None  # Accuracy less the frozen confidence, among the represented rows.
    noise: float = 0.0  # As in `rates.Residual`.
    coverage: float | None = None
    coverage_noise: float = 0.0
    is_contradicted: bool = False  # Whether the labels contradict the frozen calibrator.
    group_sketch: Sequence[int] = ()  # A MinHash of the labelled groups, to tell whether the same ones return.
    nll_before: float | None = None
    nll_after: float | None = None
    ece_before: float | None = None
    ece_after: float | None = None
    # For each class, its share of the labels, and what the frozen calibrator expects. Segments do not have these.
    label_shares: Sequence[float] = ()
    frozen_shares: Sequence[float] = ()
    binary: dict[str, Any] | None = None  # From `binary_figures`, for two classes.


@jax.jit
def _ece(confidence: jax.Array, correct: jax.Array, weights: jax.Array) -> jax.Array:
    return equal_width_bins(confidence, correct, weights, DEFAULT_BINS).expected_error()


def _weighted_ece(answers: Answers, weights: np.ndarray) -> float:
    refuse_if_forked()
    with default_settings():
        return float(_ece(*padded((answers.confidence, answers.correct, weights.astype(np.float32)))))


def coverage_of(rows: PeriodRows, sample: LabelSample) -> Residual:
    """The share of all the rows whose set held the true class, and the noise of that estimate."""
    surplus = sample.residual(rows.covered, rows.set_probability[rows.is_labelled])
    return surplus._replace(mean=float(rows.set_probability.mean(dtype=np.float64) + sample.represented * surplus.mean))


def _summarise(everything: PeriodRows, rows: PeriodRows, sample: LabelSample, positive: int) -> PeriodSummary:
    """Summarise a period or one of its segments. `rows` is `everything`, with only the labels that are trusted."""
    count = len(rows.labels)
    labelled = rows.is_labelled
    shares = rows.class_totals.sum(axis=0) / count
    units = effective_size(np.ones(count), unit_codes(rows.groups))
    summary = PeriodSummary(
        rows=count,
        labelled=len(rows.correct),
        held_back=len(everything.correct) - len(rows.correct),
        correct=int(rows.correct.sum()),
        confidence_before=float(rows.frozen_confidence.mean()),
        confidence_after=float(rows.served_confidence.mean()),
        outcome_variance=float(np.mean(rows.served_confidence * (1 - rows.served_confidence)) / units),
        set_size=float(rows.set_size.mean()),
        class_shares=(shares / shares.sum()).round(6).tolist(),
    )
    if not sample.sampling_weights.any():
        return summary
    represented = sample.represented
    of_accuracy = sample.residual(rows.correct, rows.frozen_confidence[labelled])
    of_coverage = coverage_of(rows, sample)
    groups = np.unique(rows.groups[labelled & (rows.groups >= 0)])
    # The mean served probabilities are corrected by how far the labels' counts are from what those expect.
    observed = np.bincount(rows.labels[labelled], sample.sampling_weights, len(shares))
    expected = sample.sampling_weights @ rows.probabilities
    shares = (shares + represented * (observed - expected) / sample.sampling_weights.sum()).clip(0)
    return summary._replace(
        class_shares=(shares / shares.sum()).round(6).tolist(),
        represented=represented,
        residual=of_accuracy.mean,
        noise=of_accuracy.noise,
        coverage=of_coverage.mean,
        coverage_noise=of_coverage.noise,
        group_sketch=(groups[:_SKETCHED_GROUPS] % 2**16).tolist(),
        nll_before=sample.mean(rows.frozen.nll),
        nll_after=sample.mean(rows.served.nll),
        ece_before=_weighted_ece(rows.frozen, sample.sampling_weights),
        ece_after=_weighted_ece(rows.served, sample.sampling_weights),
        binary=binary_figures(rows, sample, positive) if len(shares) == 2 else None,
    )


def tested_columns(classes: int) -> slice:
    """Which columns of `segment_outcomes` a tracker tests.

    With more than two classes it is only the confidence, since the tallies are stored for good.
    """
    return slice(None) if classes == 2 else slice(-1, None)


def _segment_tally(rows: PeriodRows, weights: np.ndarray, positive: int) -> Tally | None:
    if not len(weights):
        return None
    _, forecasts, outcomes = segment_outcomes(rows.probabilities, rows.labels[rows.is_labelled], positive)
    columns = tested_columns(rows.probabilities.shape[1])
    return tally(forecasts[:, columns], outcomes[:, columns], weights, rows.units)


def is_contradicted(rows: PeriodRows, sample: LabelSample, frozen: Frozen) -> bool:
    """Whether the trusted labels of rows that `frozen` served are further from it than those of an ordinary period."""
    if not sample.sampling_weights.any():
        return False
    beliefs = frozen.beliefs(np.exp(rows.frozen_logs, dtype=np.float32))
    labels = rows.labels[rows.is_labelled]
    return labels_contradict(
        beliefs, labels, sample.sampling_weights, sample.units, sample.represented, frozen.reference, len(rows.labels)
    )


def stored_summary(everything: PeriodRows, rows: PeriodRows, weights: LabelWeights, frozen: Frozen) -> dict[str, Any]:
    """The period's summary as JSON, with `segments` if its rows have any: each one's `summary` and `tally`."""
    sample = weights.sample
    positive = frozen.schema.positive_column
    stored = _summarise(everything, rows, sample, positive)._asdict()
    stored["ordinary_variance"] = frozen.reference.periods.accuracy_variance(len(rows.labels))
    if sample.sampling_weights.any():
        shares = sample.sampling_weights / sample.sampling_weights.sum()
        expected = shares @ np.exp(rows.frozen_logs, dtype=np.float32)
        stored["frozen_shares"] = expected.round(6).tolist()
        stored["label_shares"] = np.bincount(rows.labels[rows.is_labelled], shares, len(expected)).round(6).tolist()
    for code, name in enumerate(rows.segment_names):
        own = rows.of_segment(code)
        is_own = rows.segments[rows.is_labelled] == code
        own_sample = LabelSample(sample.sampling_weights[is_own], len(own.labels), own.units)
        totals = _segment_tally(own, weights.likelihood[is_own], positive)
        stored.setdefault("segments", {})[name] = {
            "summary": _summarise(everything.of_segment(code), own, own_sample, positive)._asdict(),
            "tally": None if totals is None else np.concatenate(totals).tolist(),
        }
    return stored


def whole_period(stored: dict[str, Any]) -> PeriodSummary:
    return PeriodSummary(**{name: value for name, value in stored.items() if name != "segments"})
