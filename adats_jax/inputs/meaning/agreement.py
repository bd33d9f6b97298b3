"""The one check of labels against scores. A fit, an evaluation, a monitored batch and a tracker all pass through it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from adats_jax.errors import InputError
from adats_jax.inputs.labels import LabelKind
from adats_jax.inputs.meaning.classes import class_of_yes
from adats_jax.inputs.meaning.refutation import Mismatch, are_predictions, find_mismatch, sample_by_class
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.schema import Schema
from adats_jax.names import as_flag, listing

_TRUST = "give trust_labels=True (--trust-labels)"
_SHOWN_LABELS = 3
_LISTED_CLASSES = 30  # A remedy for more would not fit a message.


class Reading(NamedTuple):
    """How the labels were matched with the scores. It decides what else they could mean, and the remedy."""

    schema: Schema
    label_kind: LabelKind
    lone_class: int | None = None  # The class of the score, if there is one a row.
    # Who gave the classes their order: the columns' names, the argument `class_names`, or an earlier fit.
    ordered_by: Literal["columns", "argument", "calibrator"] = "calibrator"


def _rival(reading: Reading) -> dict[int, int] | None:
    """Another column for some labels, where the names allow that matching just as well."""
    schema = reading.schema
    names = schema.class_names
    if names is None or schema.multilabel:
        return None
    if set(names) == set(map(str, range(len(names)))):  # As from folders 0, 1, 10, 2: a label may count the columns.
        return {column: int(name) for column, name in enumerate(names) if int(name) != column}
    if len(names) > 2 or reading.label_kind == "names" or class_of_yes(names) == 1:
        return None
    # Of fraud and ok, 1 or True may mean the first.
    is_open = {
        "columns": True,
        "argument": reading.label_kind == "truth values",
        "calibrator": schema.positive == 0,
    }
    return {0: 1, 1: 0} if is_open[reading.ordered_by] else None


def _remedies(columns: dict[int, int], reading: Reading) -> list[str]:
    names = reading.schema.classes
    if reading.schema.multilabel:
        return ["Put the columns of both in one order, or name them after their labels (--labels takes a list)"]
    order = [columns.get(label, label) for label in range(len(names))]
    if len(names) > _LISTED_CLASSES or len(set(order)) < len(order):
        order = []
    remedies = []
    if reading.label_kind != "names":
        flag = as_flag("--label-names", [names[column] for column in order])
        remedies.append(
            "If the labels count the classes in another order, give them as names, which are those of class_names; "
            f"for a file, say which class each number stands for ({flag})"
        )
    if reading.lone_class is not None:
        other = names[1 - reading.lone_class]
        remedies.append(
            f"If the one score a row is of class {other}, give a column for each class, or in a fit or an evaluation "
            f"probability_of={other!r} ({as_flag('--probability-of', [other])})"
        )
    elif reading.ordered_by == "calibrator":
        remedies.append(f"If the columns are in another order, put them in the calibrator's: {listing(names)}")
    elif reading.label_kind == "names":
        of_columns = [names[label] for label in np.argsort(order)]
        flag = as_flag("--class-names", of_columns)
        remedies.append(f"Give the label of each column, in order, as class_names={of_columns or ''} ({flag})")
    return remedies


def _are_ranks(sample: ClassifierOutputs) -> bool:
    logits = sample.logits
    return not sample.multilabel and sample.num_classes > 2 and bool((logits[:, :-1] >= logits[:, 1:]).all())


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
    check_class_order(outputs, reading)


def check_class_order(outputs: ClassifierOutputs, reading: Reading) -> None:
    """The second half of `check_agreement`. A tracker needs no more: labels that are the predictions wait there."""
    sample = outputs.take(sample_by_class(outputs.labels, outputs.num_classes))
    if (mismatch := find_mismatch(sample, _rival(reading))) is None:
        return
    if _are_ranks(sample):  # No other order of the labels would mend that.
        raise InputError(
            "each row's scores fall from the largest down, and do not fit the labels, so they seem to be ranks. "
            f"Give a score for each class, in the order of the classes. If these are they, {_TRUST}"
        )
    raise InputError(
        "the labels and the scores seem to have their classes in different orders: "
        f"{_describe(mismatch, reading.schema.classes)}. {'. '.join(_remedies(mismatch.columns, reading))}. "
        f"If they are read rightly, and the classifier is this wrong on these rows, {_TRUST}"
    )
