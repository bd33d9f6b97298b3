"""`evaluate`: from a user's probabilities and labels to their scores."""

from typing import Any

import numpy as np

from adats_jax.evaluation.breakdown import segment_scores
from adats_jax.evaluation.score_table import score_rows, total_scores, without_positive
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.checks import Labelled, check_labelled
from adats_jax.inputs.schema import Schema
from adats_jax.limits import DEFAULT_BINS, IGNORE_LABEL
from adats_jax.runtime.records import float32


def naming_the_positive(scores: dict[str, float], schema: Schema) -> dict[str, Any]:
    """The scores, with the class that the binary ones are of. If there is none, those that depend on it go."""
    if schema.lacks_positive:
        return without_positive(scores)
    is_plain_class_1 = schema.class_names is None and schema.positive == 1  # It has no name, and never varies.
    if schema.multilabel or schema.num_classes > 2 or is_plain_class_1:
        return scores
    return {**scores, "positive_class": schema.positive_label}


def score_labelled(labelled: Labelled, bins: int) -> dict[str, Any]:
    """`evaluate`, for rows of probabilities whose labels are checked."""

    def read(part: slice) -> np.ndarray:
        return labelled.rows.probabilities(labelled.source(part))

    scored, classwise_ece = score_rows(read, labelled.labels, labelled.weights, bins, labelled.schema.positive_column)
    scores = naming_the_positive(total_scores(scored, int(bins), classwise_ece), labelled.schema)
    if labelled.segments is not None:
        whole = read(slice(None))  # They also stand in for the logits, by which duplicates are found.
        scores["segments"] = segment_scores(whole, labelled.with_values(float32(whole), None), int(bins))
    return scores


def evaluate(
    probabilities: Values,
    labels: Values,
    bins: int = DEFAULT_BINS,
    *,
    class_names: Values | None = None,
    ignore_label: int | str | None = IGNORE_LABEL,
    sample_weight: Values | None = None,
    multilabel: bool = False,
    by: Values | None = None,
    groups: Values | None = None,
    class_axis: int | None = None,
    positive: int | str | None = None,
    probability_of: int | str | None = None,
    trust_labels: bool = False,
) -> dict[str, Any]:
    """Score probabilities against labels. `adats_jax.metrics` has each score's formula and reference.

    Args:
        probabilities: `(..., classes)`, or one column with the probability of the second class.
        labels: class indices, one-hot rows, or names when the classes have names.
        bins: the number of bins in each calibration error.
        class_names: the classes, in column order. A DataFrame's columns are matched with them.
        ignore_label: rows with this label are left out.
        sample_weight: how much each row counts.
        multilabel: each column is a yes or no of its own, and `labels` is a matrix of 0 and 1, with `ignore_label`
            in any cell that is not known. Scores are then over the known cells.
        by: each row's segment, such as its region. There may be 1,000.
        groups: an id shared by rows that are not independent, for the intervals and tests of `by`.
        class_axis: the axis of the classes, if it is not the last, as for `fit`.
        positive: the class that the binary scores are of. By default it is 1, True or yes where the classes are such,
            and otherwise one that has under a third of the rows.
        probability_of: the class of a lone column, as for `fit`.
        trust_labels: as for `fit`.

    Returns:
        `accuracy`, `nll`, `brier`, `ece`, `ada_ece`, `smooth_ece`, `max_calibration_error`, `classwise_ece`,
        `aurra_confidence` and `aurra_entropy`, as fractions and not percentages. Binary and multi-label tasks add
        `observed_to_expected`, `calibration_slope`, `positive_ece`, `auroc` and `average_precision`, less any that
        the rows leave undefined; `positive_class` says which class those are of, unless it is an unnamed class 1.
        If neither class is positive, it is left out, and so are `observed_to_expected` and `average_precision`.
        With `by`, `segments` has such a dictionary for each segment, with a 95% `_interval` for each score,
        its `rows`, and whether it `is_off` beyond chance.

    Examples:
        >>> scores = evaluate([[0.9, 0.1], [0.7, 0.3]], [0, 1])
        >>> scores["accuracy"], round(scores["ece"], 3), scores["auroc"]
        (0.5, 0.4, 1.0)
        >>> evaluate([0.2, 0.6, 0.1], [0, 0, 0], by=["north", "north", "south"])["segments"]["north"]["accuracy"]
        0.5
    """
    labelled = check_labelled(
        probabilities=probabilities,
        labels=labels,
        class_names=class_names,
        ignore_label=ignore_label,
        multilabel=multilabel,
        class_axis=class_axis,
        probability_of=probability_of,
        positive=positive,
        trust_labels=trust_labels,
        groups=groups,
        sample_weight=sample_weight,
        by=by,
    )
    return score_labelled(labelled, bins)
