"""Class bias: a class whose mean probability is not its share of the rows, as after training on resampled rows."""

from typing import NamedTuple

import numpy as np

from adats_jax.limits import MAX_FLAGGED_CLASSES
from adats_jax.names import listing
from adats_jax.statistics.tally import SIGNIFICANCE, Tally, errors_by_chance, tally

# A gap between a class's rate and its mean probability matters if it reaches this share of the rate (or of 1 - rate, if
# that is less), or this share of an outcome's standard deviation, which is 1.5 points at a rate of 50%. Mending a
# smaller gap saves under about 0.5% of NLL.
_SHARE_OF_RATE = 0.2
_SHARE_OF_DEVIATION = 0.03


def class_outcomes(
    probabilities: np.ndarray, labels: np.ndarray, positive: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The classes worth testing, and for each row their probabilities and outcomes, as `tally` takes them.

    `probabilities` are shaped like the logits of `ClassifierOutputs`. With two classes, only the positive is tested.
    """
    is_multilabel = labels.ndim == 2
    if is_multilabel:
        probabilities = probabilities[..., 1]
    classes = np.arange(probabilities.shape[1])
    if len(classes) == 2 and not is_multilabel:
        classes = np.array([positive])
    if len(classes) > MAX_FLAGGED_CLASSES:  # The rest have too few rows to show anything.
        counts = (labels > 0).sum(axis=0) if is_multilabel else np.bincount(labels, minlength=len(classes))
        classes = np.sort(np.argsort(-np.maximum(counts, probabilities.sum(axis=0)))[:MAX_FLAGGED_CLASSES])
    outcomes = labels[:, classes] if is_multilabel else labels[:, None] == classes
    return classes, probabilities[:, classes], outcomes


def gap_sizes(rates: np.ndarray, mean_probabilities: np.ndarray) -> np.ndarray:
    """|rate - mean probability| of each class, as a multiple of the smallest gap that matters."""
    middle = (rates + mean_probabilities) / 2
    rarer = np.minimum(middle, 1 - middle).clip(1e-12)
    least = np.minimum(_SHARE_OF_RATE * rarer, _SHARE_OF_DEVIATION * np.sqrt(rarer * (1 - rarer)))
    return np.abs(rates - mean_probabilities) / least


def class_phrase(label: int, class_names: tuple[str, ...] | None) -> str:
    return f"class {label if class_names is None else listing([class_names[label]])}"


def _is_beyond_chance(totals: Tally) -> np.ndarray:
    return np.abs(totals.standard_errors()[0]) > errors_by_chance(SIGNIFICANCE, totals.rows.shape[1])


class Bias(NamedTuple):
    """The observed and expected counts of each of `classes`, on rows that a method was not fitted on."""

    classes: np.ndarray
    totals: Tally

    @classmethod
    def of(
        cls, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray, units: np.ndarray, positive: int = 1
    ) -> "Bias":
        classes, forecasts, outcomes = class_outcomes(probabilities, labels, positive)
        return cls(classes, tally(forecasts, outcomes, weights, units))

    @property
    def gaps(self) -> np.ndarray:
        return np.abs(self.totals.rate[0] - self.totals.mean_probability[0])

    @property
    def sizes(self) -> np.ndarray:
        return gap_sizes(self.totals.rate[0], self.totals.mean_probability[0])

    @property
    def worst(self) -> int | None:
        """The index in `classes` of the largest gap that both matters and is significant. None if there is no bias."""
        sizes = self.sizes * _is_beyond_chance(self.totals)
        return int(sizes.argmax()) if sizes.max() > 1 else None

    def finding(self, class_names: tuple[str, ...] | None) -> str:
        """The worst bias in words, to follow the method's name in a sentence."""
        place = self.worst
        assert place is not None
        name = class_phrase(self.classes[place], class_names)
        mean = self.totals.mean_probability[0, place]
        rate = self.totals.rate[0, place]
        return f"gives {name} a mean probability of {mean:.3g}, but its share of the rows is {rate:.3g}"
