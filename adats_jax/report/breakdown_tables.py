"""The tables of segments, and of the classes that are worst calibrated."""

from collections.abc import Mapping, Sequence
from typing import Any

from adats_jax.evaluation.predictions import COVERAGE
from adats_jax.evaluation.score_table import SCORES
from adats_jax.names import as_text
from adats_jax.report.table import Cell, Table, heading, percent_cell, score_cell
from adats_jax.statistics.segments import worst_first

_MAIN_SCORES = ("accuracy", "nll", "ece")
_MAIN_BINARY_SCORES = ("observed_to_expected", "nll", "auroc")
# These keep the table to a screen.
_PRINTED_SEGMENTS = 20
_NAME_LENGTH = 28
_MAX_COVERED_CLASSES = 100
_SCORES_ACROSS = 5  # With their intervals, more would be wider than the report.
_Segments = Mapping[Any, Mapping[str, Any]]


def _with_interval(score: str, record: Mapping[str, Any]) -> Cell:
    if score not in record:
        return None
    value = score_cell(score, [record[score]])
    if f"{score}_interval" not in record:
        return value
    low, high = record[f"{score}_interval"]
    return f"{value} [{score_cell(score, [low])}, {score_cell(score, [high])}]"


def _main_scores(segments: _Segments) -> tuple[str, ...]:
    is_binary = any("observed_to_expected" in one or "average_precision" in one for one in segments.values())
    return _MAIN_BINARY_SCORES if is_binary else _MAIN_SCORES


def segment_table(segments: _Segments, subject: str, in_full: bool) -> Table:
    """The main scores of each segment. Unless it is `in_full`, it has only the worst segments."""
    scores = _main_scores(segments)
    names = worst_first(segments)[: None if in_full else _PRINTED_SEGMENTS]
    body: list[list[Cell]] = [
        [
            as_text(name) if in_full else as_text(name)[:_NAME_LENGTH],
            "yes" if segments[name]["is_off"] else "no",
            f"{segments[name]['rows']:,}",
            *(_with_interval(score, segments[name]) for score in scores),
        ]
        for name in names
    ]
    guide = (
        "The worst come first. Off means miscalibrated beyond chance, allowing for how many segments were looked at. "
        "Intervals are 95% for each segment alone."
    )
    if len(names) < len(segments):
        guide += f" These are {len(names)} of {len(segments):,}."
    if not in_full:
        guide += " --json has every score."
    columns = ["Segment", "Off", "Rows", *map(heading, scores)]
    return Table("segments", f"Segments, {subject}", guide, columns, body, text_columns=1)


def further_segment_tables(segments: _Segments) -> list[Table]:
    """The scores that `segment_table` leaves out, in as many tables as it takes to fit the page."""
    main = _main_scores(segments)
    further = [score for score in SCORES if score not in main and any(score in one for one in segments.values())]
    names = worst_first(segments)
    tables = []
    for number, start in enumerate(range(0, len(further), _SCORES_ACROSS), start=2):
        scores = further[start : start + _SCORES_ACROSS]
        body: list[list[Cell]] = [
            [as_text(name), *(_with_interval(score, segments[name]) for score in scores)] for name in names
        ]
        columns = ["Segment", *map(heading, scores)]
        guide = "Further scores of the same segments, in the same order."
        tables.append(Table(f"segments_{number}", f"Segments, part {number}", guide, columns, body, text_columns=1))
    return tables


def coverage_table(classes: Sequence[Mapping[str, Any]], rows: Sequence[Mapping[str, Any]]) -> Table:
    """Each class's coverage on the first set. `rows` are the comparison's, which give the sizes of the sets."""
    own = next(row for row in rows if row["method"] == classes[0]["method"])
    body: list[list[Cell]] = [
        [
            str(one["class"]),
            f"{one['rows']:,}",
            percent_cell(one["coverage"], 1),
            percent_cell(one["coverage_per_class"], 1),
        ]
        for one in classes[:_MAX_COVERED_CLASSES]
    ]
    guide = (
        f"Sets promise {COVERAGE:.0%} over all rows, which a rare class can miss by far; the least covered come first. "
        "With per_class=True (--per-class) they promise it for each class, and hold "
        f"{own['set_size_per_class']:.2f} classes on average in place of {own['set_size']:.2f}."
    )
    columns = ["True class", "Rows", "Coverage %", "With per_class %"]
    return Table("coverage", f"Each class's coverage, with {own['method']}", guide, columns, body, text_columns=1)


def class_table(classes: Sequence[Mapping[str, Any]]) -> Table:
    body: list[list[Cell]] = [
        [
            one["method"],
            str(one["class"]),
            "yes" if one["is_off"] else "no",
            percent_cell(one["share"], 2),
            percent_cell(one["mean_probability"], 2),
            f"{one['predicted_rows']:,}",
            percent_cell(one["confidence"], 1),
            percent_cell(one["accuracy"], 1),
        ]
        for one in classes
    ]
    columns = ["Method", "Class", "Off", "Share %", "Mean probability %", "Predicted", "Confidence %", "Right %"]
    guide = (
        "A class's mean probability should be its share of the rows, and the rows that it is predicted for should be "
        "right as often as their confidence says. Off means that one of these fails beyond chance, allowing for the "
        "number of classes."
    )
    return Table("classes", "The classes that are worst calibrated", guide, columns, body, text_columns=2)
