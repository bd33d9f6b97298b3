"""What is kept of a period for good: its counts, and what its own labels say."""

from typing import Any, NamedTuple

import jax
import numpy as np

from adats_jax.limits import DEFAULT_BINS
from adats_jax.metrics.bins import equal_width_bins
from adats_jax.monitoring.segments import segment_outcomes
from adats_jax.monitoring.selection import LabelSample
from adats_jax.numerics.tally import Tally, tally
from adats_jax.runtime.chunks import padded
from adats_jax.runtime.compilation import default_settings
from adats_jax.tracking.label_weights import LabelWeights
from adats_jax.tracking.period_rows import Answers, PeriodRows


class PeriodSummary(NamedTuple):
    """Before is the frozen calibrator, and after is what was served. The fields with defaults need labels."""

    rows: int
    labelled: int
    correct: int
    confidence_before: float
    confidence_after: float
    outcome_variance: float  # That of the accuracy about the mean confidence, if the confidences were true.
    set_size: float
    class_shares: list[float]
    represented: float = 0.0
    residual: float | None = None  # Accuracy less the frozen confidence, among the represented rows.
    residual_variance: float | None = None
    coverage: float | None = None
    nll_before: float | None = None
    nll_after: float | None = None
    ece_before: float | None = None
    ece_after: float | None = None


@jax.jit
def _ece(confidence: jax.Array, correct: jax.Array, weights: jax.Array) -> jax.Array:
    return equal_width_bins(confidence, correct, weights, DEFAULT_BINS).expected_error()


def _weighted_ece(answers: Answers, weights: np.ndarray) -> float:
    with default_settings():
        return float(_ece(*padded((answers.confidence, answers.correct, weights.astype(np.float32)))))


def summarise(rows: PeriodRows, sample: LabelSample) -> PeriodSummary:
    """An estimate is what the probabilities say of all rows, plus the labelled rows' mean residual from that."""
    count, labelled = len(rows.labels), rows.is_labelled
    shares = rows.class_totals.sum(axis=0) / count
    summary = PeriodSummary(
        rows=count,
        labelled=len(rows.correct),
        correct=int(rows.correct.sum()),
        confidence_before=float(rows.frozen_confidence.mean()),
        confidence_after=float(rows.served_confidence.mean()),
        outcome_variance=float(np.mean(rows.served_confidence * (1 - rows.served_confidence)) / count),
        set_size=float(rows.set_size.mean()),
        class_shares=(shares / shares.sum()).round(6).tolist(),
    )
    if not sample.stands_for.any():
        return summary
    represented, residuals = sample.represented, rows.correct - rows.frozen_confidence[labelled]
    surplus = sample.mean(rows.covered - rows.set_probability[labelled])
    errors = np.bincount(rows.labels[labelled], sample.stands_for, len(shares)) - sample.stands_for @ rows.probabilities
    shares = (shares + represented * errors / sample.stands_for.sum()).clip(0)
    return summary._replace(
        class_shares=(shares / shares.sum()).round(6).tolist(),
        represented=represented,
        residual=sample.mean(residuals),
        residual_variance=sample.variance(residuals),
        coverage=float(rows.set_probability.mean(dtype=np.float64) + represented * surplus),
        nll_before=sample.mean(rows.frozen.nll),
        nll_after=sample.mean(rows.served.nll),
        ece_before=_weighted_ece(rows.frozen, sample.stands_for),
        ece_after=_weighted_ece(rows.served, sample.stands_for),
    )


def tested_columns(classes: int) -> slice:
    """Of `segment_outcomes`: with many classes only the confidence, since their tallies are stored for good."""
    return slice(None if classes == 2 else -1, None)


def _segment_tally(rows: PeriodRows, weights: np.ndarray, positive: int) -> Tally | None:
    if not len(weights):
        return None
    _, said, outcomes = segment_outcomes(rows.probabilities, rows.labels[rows.is_labelled], positive)
    columns = tested_columns(rows.probabilities.shape[1])
    return tally(said[:, columns], outcomes[:, columns], weights, np.arange(len(weights)))


def stored_summary(rows: PeriodRows, weights: LabelWeights, segment_names: list[str], positive: int) -> dict[str, Any]:
    """The period's summary as JSON, with `segments` if its rows have any: each one's `summary` and `tally`."""
    stored = summarise(rows, weights.sample)._asdict()
    for code in np.unique(rows.segments[rows.segments >= 0]).tolist():
        own, is_own = rows.of_segment(code), rows.segments[rows.is_labelled] == code
        sample, totals = (
            LabelSample(weights.sample.stands_for[is_own], len(own.labels)),
            _segment_tally(own, weights.likelihood[is_own], positive),
        )
        stored.setdefault("segments", {})[segment_names[code]] = {
            "summary": summarise(own, sample)._asdict(),
            "tally": totals and np.concatenate(totals).tolist(),
        }
    return stored


def whole_period(stored: dict[str, Any]) -> PeriodSummary:
    return PeriodSummary(**{name: value for name, value in stored.items() if name != "segments"})
