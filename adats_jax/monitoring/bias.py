"""Class bias: a class whose mean probability is not its share of the rows, as after training on resampled rows."""

from typing import NamedTuple

import numpy as np

from adats_jax.inputs.names import listing
from adats_jax.numerics.tally import Tally, errors_by_chance, tally

MAX_CLASSES = 1024  # Of more, only the commonest are tested: the rest have too few rows to show anything.
FALSE_ALARMS = 0.01
# A gap counts if it is this share of the rarer side's rate, or of an outcome's standard deviation: 1.5 points at a
# rate of 50%. Mending a smaller one saves under about 0.5% of NLL.
_SHARE_OF_RATE, _SHARE_OF_DEVIATION = 0.2, 0.03
_CONCENTRATED_SIZE = 0.5  # A gap that sits in a few rows costs as much NLL as an even one of twice the size, or more.


def class_outcomes(probabilities: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The classes worth testing, and for each row their probabilities and outcomes, as `tally` takes them.

    `probabilities` are shaped like the logits of `ClassifierOutputs`. Of two classes, the second says it all.
    """
    if is_multilabel := labels.ndim == 2:
        probabilities = probabilities[..., 1]
    classes = np.arange(probabilities.shape[1])[int(probabilities.shape[1] == 2 and not is_multilabel) :]
    if len(classes) > MAX_CLASSES:
        counts = (labels > 0).sum(axis=0) if is_multilabel else np.bincount(labels, minlength=len(classes))
        classes = np.sort(np.argsort(-np.maximum(counts, probabilities.sum(axis=0)))[:MAX_CLASSES])
    return classes, probabilities[:, classes], labels[:, classes] if is_multilabel else labels[:, None] == classes


def gap_sizes(rates: np.ndarray, mean_probabilities: np.ndarray) -> np.ndarray:
    """Each gap, as a multiple of the least that counts."""
    middle = (rates + mean_probabilities) / 2
    rarer = np.minimum(middle, 1 - middle).clip(1e-12)
    least = np.minimum(_SHARE_OF_RATE * rarer, _SHARE_OF_DEVIATION * np.sqrt(rarer * (1 - rarer)))
    return np.abs(rates - mean_probabilities) / least


def class_phrase(label: int, class_names: tuple[str, ...] | None) -> str:
    return f"class {label if class_names is None else listing([class_names[label]])}"


def _is_beyond_chance(totals: Tally) -> np.ndarray:
    return np.abs(totals.standard_errors()[0]) > errors_by_chance(FALSE_ALARMS, totals.rows.shape[1])


class Bias(NamedTuple):
    """How each of `classes` did, on rows that a method was not fitted on."""

    classes: np.ndarray
    totals: Tally
    # Of the rows that a method held to their class against its own estimate. All its bias is there, with less noise.
    of_held: Tally | None = None

    @classmethod
    def of(
        cls,
        probabilities: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        units: np.ndarray,
        is_held: np.ndarray | None = None,
    ) -> "Bias":
        classes, said, outcomes = class_outcomes(probabilities, labels)
        of_held = None
        if is_held is not None:
            of_held = tally(said, np.where(is_held.reshape(len(labels), -1), outcomes, -1), weights, units)
        return cls(classes, tally(said, outcomes, weights, units), of_held)

    @property
    def gaps(self) -> np.ndarray:
        return np.abs(self.totals.rate[0] - self.totals.mean_probability[0])

    @property
    def sizes(self) -> np.ndarray:
        return gap_sizes(self.totals.rate[0], self.totals.mean_probability[0])

    def _worst(self) -> tuple[int, Tally] | None:
        if (sizes := self.sizes * _is_beyond_chance(self.totals)).max() > 1:
            return int(sizes.argmax()), self.totals
        if self.of_held is None:
            return None
        rates, excess = self.totals.rate[0], (self.of_held.expected - self.of_held.observed)[0]
        sizes = gap_sizes(rates, rates + excess / self.totals.weight[0].clip(1e-12)) * _is_beyond_chance(self.of_held)
        return (int(sizes.argmax()), self.of_held) if sizes.max() > _CONCENTRATED_SIZE else None

    @property
    def worst(self) -> int | None:
        """The place in `classes` of the largest gap that counts and is beyond chance. None means unbiased."""
        return None if (found := self._worst()) is None else found[0]

    def finding(self, class_names: tuple[str, ...] | None) -> str:
        """What follows the method's name in a sentence."""
        found = self._worst()
        assert found is not None
        place, totals = found
        name, mean, rate = (
            class_phrase(self.classes[place], class_names),
            totals.mean_probability[0, place],
            totals.rate[0, place],
        )
        if totals is self.totals:
            return f"gives {name} a mean probability of {mean:.3g}, but its share of the rows is {rate:.3g}"
        return (
            f"gives {name} a mean probability of {mean:.3g} in {totals.rows[0, place]:,.0f} rows where only "
            f"another predicted class would fit, but its share of those is {rate:.3g}"
        )
