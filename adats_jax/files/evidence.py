"""What the rows of a table show about its lone column of scores."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from adats_jax.errors import InputError
from adats_jax.files.column_names import Match
from adats_jax.files.numbers import is_fraction
from adats_jax.files.source import OutputsFile
from adats_jax.inputs.labels import class_of
from adats_jax.inputs.names import as_text

Classes = tuple[str, ...] | None  # None stands for 0 and 1.
_CLASSES_TO_WEIGH = 10
_SAMPLE_OF_A_PIECE = 1000
_NO_RANGE = math.inf, -math.inf
_USUAL_BIAS = 0.1  # A classifier's mean probability may well be this far above the rate.
_STANDARD_ERRORS = 5  # Chance does not go so far.


@dataclasses.dataclass
class Evidence:
    labels: set[str] = dataclasses.field(default_factory=set)
    # For each predicted class, the lowest and the highest probability that comes with it.
    ranges: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    lowest: float = math.inf  # That of the likelier of two classes is never under one half.
    sample: list[tuple[str, float]] = dataclasses.field(default_factory=list)  # Of labels and their probabilities.

    def range_of(self, index: int, classes: Classes) -> tuple[float, float]:
        own = [span for value, span in self.ranges.items() if class_of(value, classes) == index]
        lows, highs = zip(_NO_RANGE, *own, strict=True)
        return min(lows), max(highs)

    @property
    def is_mixed(self) -> bool:
        """Whether like probabilities come with different predictions, as those of one class would not."""
        return any(above[0] < below[1] for below, above in itertools.pairwise(sorted(self.ranges.values())))

    def labels_refute_class_1(self, classes: Classes) -> bool:
        """Whether the score is lower on the rows of class 1; or is never under one half, and is far too high."""
        indices = {label: class_of(label, classes) for label in self.labels}
        pairs = [(indices[label], score) for label, score in self.sample if indices.get(label) is not None]
        if len(pairs) < 2:
            return False
        is_one, scores = np.array(pairs, float).T
        covariance = np.cov(is_one, scores)
        covariance_error = math.sqrt(covariance[0, 0] * covariance[1, 1] / len(pairs))
        points_the_other_way = covariance[0, 1] < -_STANDARD_ERRORS * covariance_error
        rate_error = 0.5 / math.sqrt(len(pairs))
        is_far_too_high = (scores - is_one).mean() > _USUAL_BIAS + _STANDARD_ERRORS * rate_error
        return bool(points_the_other_way or (self.lowest >= 0.5 and is_far_too_high))


def _distinct(values: np.ndarray) -> set[str]:
    return set(map(as_text, np.unique(values).tolist()))


def survey(file: OutputsFile, roles: Sequence[str], ignored: Collection[str]) -> Evidence:
    """Reads the scores and these roles for as long as more rows could change the reading, as in a sorted file."""
    found = Evidence()
    if not roles:
        return found
    for piece in file.pieces([file.score_role, *roles], is_glance=True):
        scores = piece[file.score_role].ravel().astype(np.float64)
        probabilities = (1 + np.tanh(scores / 2)) / 2 if file.score_role == "logits" else scores
        found.lowest = probabilities.min(initial=found.lowest)

        predicted = piece.get("predicted", np.empty(0)).ravel()
        for value in np.unique(predicted).tolist()[:_CLASSES_TO_WEIGH]:
            own = probabilities[predicted == value]
            low, high = found.ranges.get(as_text(value), _NO_RANGE)
            found.ranges[as_text(value)] = own.min(initial=low), own.max(initial=high)

        labels = piece.get("labels", np.empty(0))
        found.labels |= _distinct(labels).difference(ignored)
        if labels.size == len(scores):
            every = slice(None, None, 1 + len(scores) // _SAMPLE_OF_A_PIECE)
            found.sample += zip(map(as_text, labels.ravel()[every].tolist()), probabilities[every], strict=True)

        if found.lowest < 0.5 and len(found.labels) != 1 and len(found.ranges) != 1:
            break
    return found


def first_values(file: OutputsFile, place: int) -> set[str]:
    """Those in the first rows of a column, or none if they cannot be classes."""
    with contextlib.suppress(InputError, StopIteration):
        alone = dataclasses.replace(file, roles={"predicted": [Match(place, "")]})
        values = next(alone.pieces(["predicted"], is_glance=True))["predicted"]
        if values.size == len(values) and not any(map(is_fraction, found := _distinct(values))):
            return found
    return set()
