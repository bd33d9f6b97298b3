"""The rows of a comparison: every figure about each method on one set."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adats_jax.evaluation.bootstrap import Differences, ece_if_calibrated
from adats_jax.evaluation.confidence import Confidences
from adats_jax.evaluation.predictions import Choices, Evidence
from adats_jax.evaluation.scores import score_probabilities

_ROWS_TO_SAY = 20
_DECISIONS = ("threshold", "share_kept", "accuracy_kept", "set_size", "coverage")


def _mean(values: np.ndarray, weights: np.ndarray) -> float | None:
    return float(np.average(values, weights=weights)) if weights.any() else None


def _decisions(choices: Choices | None, top: Confidences) -> dict[str, float | None]:
    if choices is None:
        return dict.fromkeys(_DECISIONS)
    finite = choices.threshold[np.isfinite(choices.threshold)]
    threshold = float(np.median(finite)) if len(finite) else None
    kept, sizes, coverage = (_mean(values, top.weights) for values in choices[1:])
    figures = threshold, kept, _mean(top.correct, top.weights * choices.accepted), sizes, coverage
    return dict(zip(_DECISIONS, figures, strict=True))


def comparison_rows(
    evidence: Evidence, flat: Evidence, differences: Mapping[str, Differences], bins: int, target: float, seed: int
) -> list[dict[str, Any]]:
    """`flat` is `evidence.as_rows()`."""
    rows, outputs = [], evidence.outputs
    for method, prediction in evidence.predictions.items():
        top, changes = flat.top(method), differences[method]._asdict()
        near_90 = np.abs(top.confidence - 0.9) <= 0.05
        rows.append(
            {
                **{"dataset": evidence.name, "method": method, "seed": seed, "rows": len(outputs)},
                **score_probabilities(prediction.probabilities, outputs.labels, outputs.weights, bins),
                **{f"{score}_change": change.value for score, change in changes.items()},
                **{f"{score}_change_interval": change[1:] for score, change in changes.items()},
                "ece_if_calibrated": ece_if_calibrated(top, bins, seed),
                "accuracy_at_90": _mean(top.correct, top.weights * near_90) if near_90.sum() >= _ROWS_TO_SAY else None,
                "target_accuracy": target,
                **_decisions(evidence.choices.get(method), top),
            }
        )
    return rows
