"""The one check of labels against scores. A fit, an evaluation, a monitored batch and a tracker all pass through it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.labels import LabelKind
from adats_jax.inputs.names import as_flag
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.refutation import Mismatch, are_predictions, find_mismatch, sample_by_class

_TRUST = "give trust_labels=True (--trust-labels)"
_SHOWN_LABELS = 3
_LISTED_CLASSES = 30  # A remedy for more would not fit a message.


class Reading(NamedTuple):
    """How the labels were matched with the scores. It decides which remedy a refusal names."""

    class_names: tuple[str, ...] | None
    label_kind: LabelKind
    lone_class: int | None = None  # The class of the score, if there is one a row.
    rival: dict[int, int] | None = None  # Another column for some labels, where the names allow that just as well.


def _remedy(columns: dict[int, int], names: Sequence[str], reading: Reading) -> str:
    if reading.lone_class is not None:
        other = names[1 - reading.lone_class]
        return (
            f"If the one score a row is of class {other}, give a column for each class, or probability_of={other!r} "
            f"({as_flag('--probability-of', [other])})"
        )
    order = [columns.get(label, label) for label in range(len(names))]
    if len(names) > _LISTED_CLASSES or len(set(order)) < len(order):
        order = []
    if reading.label_kind == "names":
        of_columns = [names[label] for label in np.argsort(order)]
        return (
            f"Give the label of each column, in order, as class_names={of_columns or ''} "
            f"({as_flag('--class-names', of_columns)})"
        )
    of_labels = [names[column] for column in order]
    return (
        "Give the labels as the names of their classes, with class_names= in the order of the columns; or in a file, "
        f"say which class each number stands for ({as_flag('--label-names', of_labels)})"
    )


def _describe(mismatch: Mismatch, names: Sequence[str]) -> str:
    moves = [
        f"the rows read as class {names[label][:40]} fit the scores of class {names[column][:40]}"
        for label, column in sorted(mismatch.columns.items())
    ]
    if len(moves) > _SHOWN_LABELS:
        moves = [*moves[:_SHOWN_LABELS], f"so on for {len(moves) - _SHOWN_LABELS:,} more"]
    return f"{', and '.join(moves)} (an AUROC of {mismatch.auroc:.0%}, against {1 - mismatch.auroc:.0%} as read)"


def check_agreement(outputs: ClassifierOutputs, reading: Reading, predicted: np.ndarray | None = None) -> None:
    """Refuse labels that are the predictions, or that another matching with the scores fits far better.

    `predicted` are the classifier's own classes, if the logits are not its own.
    """
    rows = sample_by_class(outputs.labels, outputs.num_classes)
    sample = outputs.take(rows)
    if are_predictions(sample, None if predicted is None else predicted[rows]):
        raise InputError(
            "the labels seem to be the classifier's own predictions: they agree with it in every row, even where it "
            f"was unsure. Give the true classes as labels= (--labels). If these are they, {_TRUST}"
        )
    if (mismatch := find_mismatch(sample, reading.rival)) is None:
        return
    names = reading.class_names or tuple(map(str, range(outputs.num_classes)))
    if outputs.multilabel:
        remedy = "Put the columns of both in one order, or name them after their labels (--labels takes a list)"
    else:
        remedy = _remedy(mismatch.columns, names, reading)
    raise InputError(
        f"the labels and the scores seem to have their classes in different orders: {_describe(mismatch, names)}. "
        f"{remedy}. If they are read rightly, and the classifier is this wrong on these rows, {_TRUST}"
    )
