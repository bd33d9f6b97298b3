"""The rows of a comparison: every figure about each method on one set."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.evaluation.bootstrap import Differences, ece_if_calibrated
from adats_jax.evaluation.predictions import Decisions, SetPredictions
from adats_jax.evaluation.score_table import RowScores, score_probabilities, without_positive
from adats_jax.runtime.records import float64

_MIN_ROWS_NEAR_90 = 20  # With fewer, one mistake moves their accuracy by over five points.
_DECISIONS = ("threshold", "share_kept", "accuracy_kept", "set_size", "coverage", "set_size_per_class")


def _mean(values: np.ndarray, weights: np.ndarray) -> float | None:
    return float(np.average(values, weights=weights)) if weights.any() else None


def _decision_figures(decisions: Decisions | None, rows: RowScores) -> dict[str, float | None]:
    if decisions is None:
        return dict.fromkeys(_DECISIONS)
    finite = decisions.threshold[np.isfinite(decisions.threshold)]
    return {
        "threshold": float(np.median(finite)) if len(finite) else None,
        "share_kept": _mean(decisions.accepted, rows.weights),
        "accuracy_kept": _mean(rows.correct, rows.weights * decisions.accepted),
        "set_size": _mean(decisions.set_size, rows.weights),
        "coverage": _mean(decisions.covered, rows.weights),
        "set_size_per_class": _mean(decisions.set_size_per_class, rows.weights),
    }


def _accuracy_at_90(rows: RowScores) -> float | None:
    """The accuracy of the rows whose confidence is within five points of 90%."""
    is_near = np.abs(rows.confidence - 0.9) <= 0.05
    if is_near.sum() < _MIN_ROWS_NEAR_90:
        return None
    return _mean(rows.correct, rows.weights * is_near)


def _positive_figures(rows: RowScores, positive_class: int | str) -> dict[str, Any]:
    return {
        "positive_class": positive_class,
        "positive_rate": _mean(rows.positive.is_positive, rows.weights),
        "mean_probability": _mean(float64(rows.positive.probability), rows.weights),
    }


def _cost_figures(predicted: SetPredictions, method: str, costs: np.ndarray) -> dict[str, Any]:
    weights = predicted.outputs.row_weights
    totals = np.bincount(predicted.actions(method, costs), weights, costs.shape[1])
    return {"cost": predicted.mean_cost(method, costs), "action_shares": (totals / totals.sum()).tolist()}


def comparison_rows(
    predicted: SetPredictions,
    differences: Mapping[str, Differences],
    bins: int,
    target: float,
    seed: int,
    costs: np.ndarray | None = None,
) -> list[dict[str, Any]]:
    table = []
    outputs = predicted.outputs
    for method, prediction in predicted.predictions.items():
        rows = predicted.row_scores[method]
        changes = differences[method]._asdict()
        row: dict[str, Any] = {"dataset": predicted.name, "method": method, "seed": seed, "rows": len(outputs)}
        scores = score_probabilities(prediction.probabilities, outputs.labels, outputs.weights, bins, outputs.positive)
        row |= without_positive(scores) if outputs.lacks_positive else scores
        row |= {f"{score}_change": change.value for score, change in changes.items()}
        row |= {f"{score}_change_interval": (change.low, change.high) for score, change in changes.items()}
        row["ece_if_calibrated"] = ece_if_calibrated(rows, bins, seed)
        row["accuracy_at_90"] = _accuracy_at_90(rows)
        row["target_accuracy"] = target
        row["decided_by"] = predicted.decided_by.get(method)
        row |= _decision_figures(predicted.decisions.get(method), rows)
        row["is_biased"] = predicted.biases[method].worst is not None
        if predicted.has_positive:
            row |= _positive_figures(rows, "yes" if outputs.multilabel else outputs.positive_label)
        if costs is not None:
            row |= _cost_figures(predicted, method, costs)
        table.append(row)
    return table
