"""A tracker's history as tables."""

import dataclasses

from adats_jax.limits import POOLED_PERIODS
from adats_jax.report.history_verdict import History, Record, is_binary, newest_with_segments
from adats_jax.report.table import Cell, Number, Table, percent_cell
from adats_jax.statistics.segments import worst_first


def _number(value: float | None, digits: int) -> Number | None:
    return None if value is None else Number(value, digits)


def _estimate(record: Record, field: str, digits: int, factor: float = 1) -> str | None:
    """A figure, and in brackets its interval unless it is exact."""
    if record[field] is None:
        return None
    low, high = record[f"{field}_interval"]
    value, *ends = (f"{factor * one:.{digits}f}" for one in (record[field], low, high))
    return value if ends[0] == ends[1] or high - low < 1e-4 else f"{value} ({ends[0]}–{ends[1]})"


def _counts(record: Record) -> list[Cell]:
    labels = f"{record['labelled']:,}"
    return [str(record["period"]), f"{record['rows']:,}", f"{labels}, held" if record.get("waiting") else labels]


def _moved(record: Record) -> Cell:
    """What moved: the worst column if there is one, and else the kind."""
    if record.get("moved_columns"):
        return f"column {record['moved_columns'][0]}"
    return "features" if record.get("features_broken") else record["drift"]


def _with_models(table: Table, history: History) -> Table:
    """With a column for the model, if there has been a switch."""
    if not any(one.get("model") for one in history):
        return table
    rows = [[row[0], str(one["model"]), *row[1:]] for row, one in zip(table.rows, history, strict=True)]
    return dataclasses.replace(table, columns=[table.columns[0], "Model", *table.columns[1:]], rows=rows)


def binary_table(history: History) -> Table:
    rows = [
        [
            *_counts(one),
            _estimate(one, "recall", 0, 100),
            _estimate(one, "precision", 0, 100),
            _estimate(one, "auroc", 2),
            _estimate(one, "observed_to_expected", 2),
            _moved(one),
        ]
        for one in history
    ]
    columns = ["Period", "Rows", "Labels", "Recall %", "Precision %", "AUROC", "Observed / expected", "Moved"]
    guide = "All are as served, and recall and precision are those of the flags. In brackets are 95% intervals."
    return _with_models(Table("history", "History", guide, columns, rows, text_columns=1), history)


def accuracy_table(history: History, has_ece: bool = False) -> Table:
    ece_fields = ["ece_before", "ece_after"] if has_ece else []
    rows = [
        [
            *_counts(one),
            _estimate(one, "accuracy", 1, 100),
            _number(one["nll_before"], 3),
            _number(one["nll_after"], 3),
            *(percent_cell(one[field], 1) for field in ece_fields),
            _estimate(one, "coverage", 1, 100),
            _moved(one),
        ]
        for one in history
    ]
    columns = ["Period", "Rows", "Labels", "Accuracy %", "NLL before", "after"]
    if has_ece:
        columns += ["ECE % before", "after"]
    columns += ["Coverage %", "Moved"]
    guide = "Before is the original fit, and after is what was served. In brackets are 95% intervals."
    name, title = ("accuracy", "Accuracy, NLL and sets") if is_binary(history) else ("history", "History")
    return _with_models(Table(name, title, guide, columns, rows, text_columns=1), history)


def leading_table(history: History) -> Table:
    return binary_table(history) if is_binary(history) else accuracy_table(history)


def segment_tables(history: History) -> list[Table]:
    """The table of the newest period's segments, if there are any. It has the columns of the history."""
    period = newest_with_segments(history)
    if period is None:
        return []
    segments = period["segments"]
    as_periods = [
        segments[name] | {"period": name, "drift": "yes" if segments[name]["is_off"] else "no"}
        for name in worst_first(segments)
    ]
    table = leading_table(as_periods)
    title = f"Segments in period {period['period']}"
    guide = f"The worst come first. Off means miscalibrated beyond chance, on up to {POOLED_PERIODS} periods' labels."
    columns = ["Segment", *table.columns[1:-1], "Off"]
    return [Table("segments", title, guide, columns, table.rows, text_columns=1)]
