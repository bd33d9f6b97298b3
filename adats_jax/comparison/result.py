"""What a comparison gives back."""

import dataclasses
from typing import Any

from adats_jax.drift.monitoring.result import Drift
from adats_jax.report.breakdown_tables import class_table, coverage_table, further_segment_tables, segment_table
from adats_jax.report.comparison_tables import comparison_tables, detection_table
from adats_jax.report.drift_page import drift_table
from adats_jax.report.rendering import as_text, wrap
from adats_jax.report.table import Table


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. Print it for the verdict, and the tables behind that.

    Attributes:
        verdict: the answer, in a few sentences.
        recommended: the method to use; `none` to leave things be. The verdict says if it may change the class.
        rows: for each set and method, the scores of `evaluate`, their changes from one temperature, and decisions.
        cautions: reasons to doubt the result.
        drift: what `monitor` found in each test set that has no labels.
        ood: for each method, the `auroc` and `fpr_at_95` of telling the rows of `ood` from the test rows.
        segments: with `by`, the recommended method's scores on each segment of the first set, as from `evaluate`.
        classes: with more than two classes, those that are worst calibrated, before and with the recommended method.
        coverage: for each class, how often the recommended method's 95% sets hold it, with and without `per_class`.
    """

    verdict: str
    recommended: str
    rows: list[dict[str, Any]]
    cautions: tuple[str, ...] = ()
    drift: dict[str, Drift] = dataclasses.field(default_factory=dict)
    ood: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    segments: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)
    classes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    coverage: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        parts = [wrap(f"Verdict: {self.verdict}"), *map(wrap, self.cautions), *map(as_text, tables_of(self))]
        return "\n\n".join(parts)


def tables_of(comparison: Comparison, in_full: bool = False) -> list[Table]:
    """The comparison's tables. `in_full` is for the report, which has room for more than a terminal."""
    tables = comparison_tables(comparison.rows)
    if comparison.segments:
        tables.append(segment_table(comparison.segments, f"with {comparison.recommended}", in_full))
    if comparison.segments and in_full:
        tables += further_segment_tables(comparison.segments)
    if comparison.classes:
        tables.append(class_table(comparison.classes))
    if comparison.coverage and in_full:
        tables.append(coverage_table(comparison.coverage, comparison.rows))
    if comparison.ood:
        tables.append(detection_table(comparison.ood))
    if comparison.drift:
        tables.append(drift_table(list(comparison.drift.items())))
    return tables
