"""The tables of a comparison."""

from typing import Any

from adats_jax.calibrators.methods import BASELINE_METHOD
from adats_jax.evaluation.predictions import COVERAGE, UNCALIBRATED
from adats_jax.evaluation.unknown_rows import KNOWN_KEPT, NOVELTY
from adats_jax.evaluation.verdict import Verdict
from adats_jax.report.table import Cell, Number, Table, change_cell, heading, percent_cell, score_cell

_SHOWN = ("accuracy", "nll", "ece")
_BINARY = ("observed_to_expected", "calibration_slope", "positive_ece", "auroc", "average_precision")
_MAX_ACTIONS = 8  # More columns would not fit.


def _change(row: dict[str, Any], score: str) -> Cell:
    if row["method"] == BASELINE_METHOD:
        return None
    return change_cell(row[f"{score}_change"], *row[f"{score}_change_interval"])


def _decider(row: dict[str, Any]) -> str:
    return row["method"] if row["decided_by"] == row["method"] else f"{row['method']}, by {row['decided_by']}"


def _positive_table(rows: list[dict[str, Any]], index: int) -> Table:
    body: list[list[Cell]] = [
        [row["method"], *(score_cell(score, [row[score]] if score in row else []) for score in _BINARY)] for row in rows
    ]
    guide = (
        "Observed / expected is the rate of positives over their mean probability, and the slope is below 1 if the "
        "probabilities are too extreme; both are best at 1. With rare positives, accuracy and ECE say little."
    )
    name = rows[0]["positive_class"]
    rate = rows[0]["positive_rate"]
    title = f"The positive class, {name}, on {rows[0]['dataset']}, at a rate of {100 * rate:.3g}%"
    columns = ["Method", *map(heading, _BINARY)]
    return Table(f"positive_{index}", title, guide, columns, body, text_columns=1)


def _cost_table(rows: list[dict[str, Any]]) -> Table:
    count = len(rows[0]["action_shares"])
    actions = range(count if count <= _MAX_ACTIONS else 0)
    body: list[list[Cell]] = [
        [
            row["dataset"],
            row["method"],
            f"{row['cost']:,.4g}",
            *(percent_cell(row["action_shares"][one], 1) for one in actions),
        ]
        for row in rows
    ]
    columns = ["Set", "Method", "Mean cost", *(f"Action {one} %" for one in actions)]
    guide = "Each row takes the action of least expected cost, as in decide, and pays for its true class."
    return Table("costs", "Decisions by cost", guide, columns, body, text_columns=2)


def _score_table(rows: list[dict[str, Any]], index: int) -> Table:
    body: list[list[Cell]] = [
        [
            row["method"],
            *(score_cell(score, [row[score]]) for score in _SHOWN),
            percent_cell(row["ece_if_calibrated"], 2),
            _change(row, "nll"),
            _change(row, "ece"),
        ]
        for row in rows
    ]
    guide = (
        "NLL is the negative log-likelihood, and ECE the mean gap between confidence and accuracy. "
        "Changes are from one temperature for all rows (the method temperature), with paired 95% bootstrap intervals; "
        "negative is better. The interval of ECE also allows for how much noise raises an ECE, so it is wide on few "
        "rows. The ECE floor is what a perfectly calibrated model would score on so few rows."
    )
    columns = ["Method", *map(heading, _SHOWN), "ECE floor %", "NLL change %", "ECE change, points"]
    title = f"Scores on {rows[0]['dataset']} ({rows[0]['rows']:,} rows)"
    return Table(f"scores_{index}", title, guide, columns, body, text_columns=1)


def _decision_table(rows: list[dict[str, Any]]) -> Table:
    body: list[list[Cell]] = [
        [
            row["dataset"],
            _decider(row),
            Number(row["threshold"], 4) if row["threshold"] else row["threshold"],
            percent_cell(row["share_kept"], 1),
            percent_cell(row["accuracy_kept"], 2),
            Number(row["set_size"], 2),
            percent_cell(row["coverage"], 1),
        ]
        for row in rows
    ]
    guide = (
        "A row is answered if its confidence reaches the threshold. Coverage is how often a row's set of classes holds "
        "the true one. Thresholds and sets come from the calibration rows, so these columns show whether they keep "
        "their promise. The method none, which is the classifier as it came, and any given predictions are taken at "
        "face value."
    )
    if any(row["decided_by"] != row["method"] for row in rows):
        guide += " A method with no out-of-fold probabilities decides by one temperature's."
    columns = ["Set", "Method", "Threshold", "Answered %", "Their accuracy %", "Set size", "Coverage %"]
    title = f"Decisions: answers that are {100 * rows[0]['target_accuracy']:g}% right, and {COVERAGE:.0%} sets"
    return Table("thresholds", title, guide, columns, body, text_columns=2)


def comparison_tables(rows: list[dict[str, Any]]) -> list[Table]:
    """The scores on each set, and then the costs and the decisions on all sets together."""
    tables = []
    for index, name in enumerate(dict.fromkeys(row["dataset"] for row in rows)):
        own = [row for row in rows if row["dataset"] == name]
        if "positive_rate" in own[0]:
            tables.append(_positive_table(own, index))
        tables.append(_score_table(own, index))
    if "cost" in rows[0]:
        tables.append(_cost_table(rows))
    decided = [row for row in rows if row["set_size"] is not None]
    if decided:
        tables.append(_decision_table(decided))
    return tables


def detection_table(rows: list[dict[str, Any]]) -> Table:
    body: list[list[Cell]] = [
        [row["method"], percent_cell(row["auroc"], 2), percent_cell(row["fpr_at_95"], 2)] for row in rows
    ]
    guide = (
        "A method is scored by its confidence. An AUROC of 50% is chance. FPR is the share of unknown rows that pass "
        f"a threshold which {KNOWN_KEPT:.0%} of the known rows pass; lower is better."
    )
    if rows[-1]["method"] == NOVELTY:
        guide += " The last row is by the calibrator's novelty."
    title = f"Telling {rows[0]['unknown_rows']:,} unknown rows from {rows[0]['dataset']}"
    return Table("ood", title, guide, ["Method", "AUROC %", f"FPR{100 * KNOWN_KEPT:.0f} %"], body, text_columns=1)


def _least_covered(method: str, coverage: list[dict[str, Any]]) -> str:
    if not coverage or coverage[0]["method"] != method:
        return ""
    return f", and {coverage[0]['coverage']:.0%} for its worst class, {coverage[0]['class']}"


def _share_answered(row: dict[str, Any]) -> str:
    right = row["accuracy_kept"]
    if right is None:
        return "none can be promised"
    link = "and" if right >= row["target_accuracy"] else "but only"
    return f"{row['share_kept']:.0%} of rows, {link} {right:.1%} right"


def plain_answers(
    rows: list[dict[str, Any]], verdict: Verdict, coverage: list[dict[str, Any]]
) -> dict[str, dict[str, str]]:
    """What a non-specialist asks, and the answer before calibration and with the recommended method."""
    answers: dict[str, dict[str, str]] = {}
    by_method = {row["method"]: row for row in rows if row["dataset"] == rows[0]["dataset"]}
    # A classifier that is left as it is has no sets of its own that keep a promise, so `coverage` is another method's.
    for method in dict.fromkeys([UNCALIBRATED, verdict.recommended, *(one["method"] for one in coverage)]):
        row = by_method[method]
        when = "Before" if method == UNCALIBRATED else f"After, with {method}"
        at_90 = row["accuracy_at_90"]
        own = {}
        if "positive_rate" in row:
            count = f"{10_000 * row['positive_rate']:,.0f}"
            question = f"Of 10,000 rows, {count} are of class {row['positive_class']}. How many does it expect?"
            own[question] = f"{10_000 * row['mean_probability']:,.0f}"
        if "cost" in row:
            own["What does a row cost, if it takes the action that seems cheapest?"] = f"{row['cost']:,.4g} on average"
        own["When it says 90%, how often is it right?"] = (
            "it seldom says so" if at_90 is None else f"{at_90:.0%} of the time"
        )
        if row["set_size"] is not None:
            question = (
                f"How many rows can it answer, if {100 * row['target_accuracy']:g}% of its answers must be right?"
            )
            own[question] = _share_answered(row)
            own[f"How long is a short list that should hold the true class {COVERAGE:.0%} of the time?"] = (
                f"{row['set_size']:.2f} classes on average; it did {row['coverage']:.1%} of the time"
                + _least_covered(method, coverage)
            )
        own["How often is its first choice right?"] = f"{row['accuracy']:.1%} of the time"
        for question, answer in own.items():
            answers.setdefault(question, {})[when] = answer
    return answers
