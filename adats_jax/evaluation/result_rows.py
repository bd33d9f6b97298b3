"""The rows of a comparison: every figure about each method on one set."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.evaluation.bootstrap import Differences, ece_if_calibrated
from adats_jax.evaluation.predictions import Decisions, SetPredictions
from adats_jax.evaluation.score_table import RowScores, score_probabilities
from adats_jax.runtime.records import float64

_MIN_ROWS_NEAR_90 = 20  # With fewer, one mistake moves their accuracy by over five points.
_DECISIONS = ("threshold", "share_kept", "accuracy_kept", "set_size", "coverage", "set_size_per_class")


def _mean(values: np.ndarray, weights: np.ndarray) -> float | None:
    return float(np.average(values, weights=weights)) if weights.any() else None


def _decision_figures(decisions: Decisions | None, rows: RowScores) -> dict[str, float | None]:
    if decisions is None:
        return dict.fromkeys(_DECISIONS)
    finite = decisions.threshold[np.isfinite(decisions.threshold)]
    threshold = float(np.median(finite)) if len(finite) else None
    figures = (
        threshold,
        _mean(decisions.accepted, rows.weights),
        _mean(rows.correct, rows.weights * decisions.accepted),
        _mean(decisions.set_size, rows.weights),
        _mean(decisions.covered, rows.weights),
        _mean(decisions.set_size_per_class, rows.weights),
    )
    return dict(zip(_DECISIONS, figures, strict=True))


def _positive_figures(rows: RowScores, positive_class: int | str) -> dict[str, Any]:
    if rows.positive is None:
        return {}
    rate, mean = (
        _mean(values, rows.weights) for values in (rows.positive.is_positive, float64(rows.positive.probability))
    )
    return {"positive_class": positive_class, "positive_rate": rate, "mean_probability": mean}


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
        near_90 = np.abs(rows.confidence - 0.9) <= 0.05
        table.append(
            {
                **{"dataset": predicted.name, "method": method, "seed": seed, "rows": len(outputs)},
                **score_probabilities(
                    prediction.probabilities, outputs.labels, outputs.weights, bins, positive=outputs.positive
                ),
                **{f"{score}_change": change.value for score, change in changes.items()},
                **{f"{score}_change_interval": change[1:] for score, change in changes.items()},
                "ece_if_calibrated": ece_if_calibrated(rows, bins, seed),
                "accuracy_at_90": _mean(rows.correct, rows.weights * near_90 * (near_90.sum() >= _MIN_ROWS_NEAR_90)),
                "target_accuracy": target,
                "decided_by": predicted.decided_by.get(method),
                **_decision_figures(predicted.decisions.get(method), rows),
                "is_biased": predicted.biases[method].worst is not None,
                **_positive_figures(rows, "yes" if outputs.multilabel else outputs.positive_label),
                **({} if costs is None else _cost_figures(predicted, method, costs)),
            }
        )
    return table
