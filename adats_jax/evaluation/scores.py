"""Scores of probabilities against labels, checked at the door and returned as floats."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from adats_jax.errors import check_whole_number
from adats_jax.limits import IGNORE_LABEL, MAX_BINS
from adats_jax.metrics import calibration, rejection, scores
from adats_jax.metrics.sums import masked_mean
from adats_jax.outputs import checks
from adats_jax.runtime.sharding import place_rows

SCORES_REVISION = 2  # Raise it when a score is added or corrected, so that experiments score again.


def _top_label_scores(confidence: Array, correct: Array, mask: Array, bins: int) -> dict[str, Array]:
    equal_width = calibration.confidence_bins(confidence, correct, mask, bins)
    return {
        "accuracy": masked_mean(correct, mask),
        "ece": equal_width.expected_error(),
        "ada_ece": calibration.confidence_bins(confidence, correct, mask, bins, adaptive=True).expected_error(),
        "max_calibration_error": equal_width.max_error(),
        "aurra_confidence": rejection.aurra(confidence, correct, mask),
    }


@functools.partial(jax.jit, static_argnames="bins")
def _all_scores(probabilities: Array, labels: Array, mask: Array, bins: int) -> dict[str, Array]:
    return _top_label_scores(*scores.top_label(probabilities, labels), mask, bins) | {
        "nll": scores.nll(probabilities, labels, mask),
        "brier": scores.brier(probabilities, labels, mask),
        "classwise_ece": calibration.classwise_ece(probabilities, labels, mask, bins),
        "aurra_entropy": rejection.aurra_entropy(probabilities, labels, mask),
    }


_confidence_scores = jax.jit(_top_label_scores, static_argnames="bins")
_dempster_shafer = jax.jit(rejection.aurra_dempster_shafer)


def _as_floats(values: dict[str, Array]) -> dict[str, float]:
    return {name: float(value) for name, value in jax.device_get(values).items()}


def score_probabilities(
    probabilities: np.ndarray, labels: np.ndarray, bins: int = 15, scaled_logits: np.ndarray | None = None
) -> dict[str, float]:
    """`evaluate` for rows that are already checked. The Dempster-Shafer score needs the logits."""
    bins = check_whole_number(bins, "bins", 1, MAX_BINS)
    (placed, placed_labels, logits), mask = place_rows((probabilities.astype(np.float32), labels, scaled_logits))
    values = _all_scores(placed, placed_labels, mask, bins)
    if logits is not None:
        values["aurra_dempster_shafer"] = _dempster_shafer(logits, placed_labels, mask)
    return _as_floats(values)


def score_confidences(confidence: np.ndarray, correct: np.ndarray, bins: int = 15) -> dict[str, float]:
    """The scores that need only each row's confidence and whether it was right."""
    bins = check_whole_number(bins, "bins", 1, MAX_BINS)
    (placed, placed_correct), mask = place_rows((confidence.astype(np.float32), correct))
    return _as_floats(_confidence_scores(placed, placed_correct, mask, bins))


def evaluate(
    probabilities: Any, labels: Any, bins: int = 15, *, class_names: Any = None, ignore_label: Any = IGNORE_LABEL
) -> dict[str, float]:
    """Score probabilities against labels.

    Args:
        probabilities: `(..., classes)`, or one column with the probability of class 1.
        labels: class indices, one-hot rows, or names when `class_names` gives their order.
        bins: the number of bins in each calibration error.
        class_names: the classes, in column order.
        ignore_label: rows with this label are left out.

    Returns:
        `accuracy`, `nll`, `brier`, `ece`, `ada_ece`, `max_calibration_error`, `classwise_ece`,
        `aurra_confidence` and `aurra_entropy`, as fractions and not percentages.
    """
    rows = checks.arrange(None, probabilities, None)
    part, indices, _ = checks.labelled_rows(rows, labels, class_names, ignore_label)
    return score_probabilities(rows.probabilities(part), indices, bins)
