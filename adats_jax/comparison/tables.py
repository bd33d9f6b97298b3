"""The rows of a comparison, and its tables."""

from collections.abc import Mapping
from typing import Any

from adats_jax.calibrators.methods import BASELINE_METHOD
from adats_jax.evaluation.bootstrap import Differences, RowScores, ece_if_calibrated, threshold_for
from adats_jax.evaluation.predictions import Evidence
from adats_jax.evaluation.scores import score_probabilities
from adats_jax.report.table import Cell, Number, Table, heading, score_cell

_SHOWN = ("accuracy", "nll", "ece")


def comparison_rows(
    evidence: Evidence,
    scores: Mapping[str, RowScores],
    differences: Mapping[str, Differences],
    bins: int,
    target: float,
    seed: int,
) -> list[dict[str, Any]]:
    rows, labels = [], evidence.outputs.labels
    for method, prediction in evidence.predictions.items():
        confidence = evidence.confidence(method)
        threshold = threshold_for(confidence, target)
        kept = confidence >= (2 if threshold is None else threshold)
        rows.append(
            {
                "dataset": evidence.name,
                "method": method,
                "seed": seed,
                "rows": len(labels),
                **score_probabilities(prediction.probabilities, labels, bins),
                **{f"{score}_change": change.value for score, change in differences[method]._asdict().items()},
                **{f"{score}_change_interval": change[1:] for score, change in differences[method]._asdict().items()},
                "ece_if_calibrated": ece_if_calibrated(confidence, scores[method].bin, seed),
                "target_accuracy": target,
                "threshold": threshold,
                "share_kept": float(kept.mean()),
                "accuracy_kept": float(evidence.correct(method)[kept].mean()) if kept.any() else None,
            }
        )
    return rows


def _change(row: dict[str, Any], score: str) -> Cell:
    low, high = row[f"{score}_change_interval"]
    return (
        None
        if row["method"] == BASELINE_METHOD
        else Number(100 * row[f"{score}_change"], 2, interval=(100 * low, 100 * high))
    )


def _percent(value: float | None, digits: int) -> Cell:
    return None if value is None else Number(100 * value, digits)


def comparison_tables(rows: list[dict[str, Any]]) -> list[Table]:
    tables = []
    for index, name in enumerate(dict.fromkeys(row["dataset"] for row in rows)):
        own = [row for row in rows if row["dataset"] == name]
        body: list[list[Cell]] = [
            [
                row["method"],
                *(score_cell(score, [row[score]]) for score in _SHOWN),
                _percent(row["ece_if_calibrated"], 2),
                *(_change(row, score) for score in ("nll", "ece")),
            ]
            for row in own
        ]
        guide = (
            "Changes are from one temperature, with paired 95% bootstrap intervals; negative is better. "
            "The ECE floor is what a perfectly calibrated model would score on so few rows."
        )
        columns = ["Method", *map(heading, _SHOWN), "ECE floor %", "NLL change %", "ECE change, points"]
        tables.append(Table(f"scores_{index}", f"Scores on {name} ({own[0]['rows']:,} rows)", guide, columns, body, 1))
    thresholds: list[list[Cell]] = [
        [
            *(row["dataset"], row["method"], row["threshold"] and Number(row["threshold"], 4)),
            *(_percent(row["share_kept"], 1), _percent(row["accuracy_kept"], 2)),
        ]
        for row in rows
    ]
    guide = (
        "Keep the rows whose confidence reaches the threshold. It is set from the confidences alone, without labels, "
        "so the last column shows whether a method keeps its promise."
    )
    columns = ["Set", "Method", "Threshold", "Rows kept %", "Their accuracy %"]
    title = f"Thresholds for a target accuracy of {100 * rows[0]['target_accuracy']:g}%"
    return [*tables, Table("thresholds", title, guide, columns, thresholds, 2)]
