"""The thresholds behind `predict_set` (conformal prediction) and `accept` (selective prediction).

They are worked out at the fit for every target at once, so that using one is a look-up, which can run under `jit`.
A threshold is a mean of several rows' scores, and its promise is worked out by counting the rows that reach it.
`size` is the least number of rows in such a mean.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.cross_validation.out_of_fold import AllClasses, OutOfFold
from adats_jax.calibrators.privacy.anonymity import run_means
from adats_jax.inputs.dependence.independence import input_codes
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import at_labels, is_tied_last
from adats_jax.runtime.chunks import map_rows, pad_rows, padded_length
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, is_jax, namespace, weights_record
from adats_jax.statistics.effective_size import effective_size, running_effective_size

CONFIDENCE_LEVEL = 0.9  # The chance, over calibration sets, that `accept` meets its target.
ROUNDING = 1e-6  # Probabilities this close are tied: the size of a batch can move them by about as much.
_MAX_ENTRIES = 65_536  # Past about this many, a multi-label task takes means of more rows.
ALWAYS_IN = 2.0  # The score of a label that is the predicted class. It is above any probability.


@weights_record
class Thresholds:
    """Two tables of candidate thresholds. Padded entries are all 0."""

    # For sets: thresholds on the probability of a class, and the coverage that each promises, or else 0.
    score: Float[Stored, " entries"]
    label: Float[Stored, " entries"]
    coverage: Float[Stored, " entries"]
    class_coverage: Float[Stored, " entries"]  # The coverage among the rows whose true class is `label`.
    # For `accept`: thresholds on the confidence, and the highest target accuracy that each is certified for.
    confidence: Float[Stored, " entries"]
    accuracy: Float[Stored, " entries"]
    # Set if the method has no out-of-fold probabilities. The tables are then those of this one temperature.
    temperature: Float[Stored, ""] | None = None
    # Set if zeros get a floor. The score of a class that is tied for last is then its probability, times the row's
    # doubt, times this. So such classes join the sets of unsure rows first, and one at a time.
    tie_order: Float[Stored, " classes"] | None = None

    def for_coverage(self, coverage: Any, classes: int, per_class: bool) -> NumpyOrJax:
        """The least probability of a class in a set: one for all classes, or one for each. 0 if none is enough."""
        xp = namespace(self.score, coverage)
        promised = self.class_coverage if per_class else self.coverage
        scores = xp.where(promised >= xp.float32(coverage) - 1e-7, self.score, 0)
        highest = _highest_of_each(scores, self.label.astype("int32"), classes) if per_class else scores.max()
        # A threshold can be the very score of many tied rows, and they must reach it in any batch.
        return highest * (1 - 10 * ROUNDING)

    def for_accuracy(self, accuracy: Any) -> NumpyOrJax:
        """The least confidence of an accepted row; infinite if no threshold is certified."""
        xp = namespace(self.accuracy, accuracy)
        return xp.where(self.accuracy >= xp.float32(accuracy), self.confidence - ROUNDING, np.inf).min()


def _highest_of_each(scores: NumpyOrJax, labels: NumpyOrJax, classes: int) -> NumpyOrJax:
    if is_jax(scores):
        return jnp.zeros(classes, "float32").at[labels].max(scores)
    highest = np.zeros(classes, np.float32)
    np.maximum.at(highest, labels, scores)
    return highest


def conformal_coverage(weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """For rows in order of falling score, the coverage of a threshold at each: k / (n + 1) for independent rows.

    In general it is the share of the weight down to that row, times n / (n + 1) for the effective size n.
    """
    size = effective_size(weights, units)
    return np.cumsum(weights) / weights.sum() * size / (size + 1)


def sizes_when_kept(correct: np.ndarray, weights: np.ndarray, units: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The effective sample size of the rows that each threshold keeps, which are those down to each of `ends`.

    The kept rows may miss the heavy units by chance. So their size per unit of weight is capped by that of all rows,
    and by that of the mistakes, whose weights may be larger.
    """
    size_per_weight = min(effective_size(one, units) / one.sum() for one in (weights, weights * ~correct) if one.any())
    return np.minimum(running_effective_size(weights, units), size_per_weight * np.cumsum(weights))[ends]


def _last_reaching(falling: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, the index of the last of the `falling` scores that is at or above it."""
    return np.searchsorted(-falling, -thresholds, side="right") - 1


def cuts_between(falling: np.ndarray, units: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Falling thresholds, down to 0, and the last row that reaches each.

    They lie between the means of runs of rows, so that a tie stays on its side when the final model moves it a little.
    """
    means = run_means(falling, units, size)
    is_apart = means[1:] < means[:-1] * (1 - 4 * ROUNDING)
    between = np.append(((means[1:] + means[:-1]) / 2)[is_apart], 0)
    ends, places = np.unique(_last_reaching(falling, between), return_inverse=True)
    thresholds = np.bincount(places, between) / np.bincount(places)  # Those that keep the same rows become one.
    return np.append(thresholds[:-1], 0), ends


def lower_bound(rate: np.ndarray, size: np.ndarray | float, level: float) -> np.ndarray:
    """The Clopper-Pearson lower bound on a `rate` that was seen in `size` trials.

    The chance that the true rate is below it is at most `level`.
    """
    from scipy.special import betaincinv

    hits = size * np.clip(rate, 1e-9, 1)
    return betaincinv(hits, size - hits + 1, level)


def learn_then_test(observed: np.ndarray, expected: np.ndarray, sizes: np.ndarray, starts: Sequence[int]) -> np.ndarray:
    """The highest target accuracy that each of some falling thresholds is certified for.

    The rows that a threshold keeps are right at the `observed` rate, and their probabilities give the `expected` one.

    This is Learn then Test with fixed sequences (Angelopoulos et al.). A sequence gives each threshold an exact
    binomial test, and ends at its first failure. So a threshold passes for any target up to the lowest bound since
    the start. The sequences share the allowed error. One starts where the bound would be highest if the `expected`
    rates were true. The others have the given `starts`, in case that one meets a few mistakes at once.
    """
    level = (1 - CONFIDENCE_LEVEL) / (1 + len(starts))
    bounds = lower_bound(observed, sizes, level)
    most_promising = int(np.argmax(lower_bound(expected, sizes, level)))
    certified = np.zeros(len(observed))
    for start in (most_promising, *starts):
        certified[start:] = np.maximum(certified[start:], np.minimum.accumulate(bounds[start:]))
    return certified


def accept_table(
    confidence: np.ndarray,
    correct: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    size: int,
    starts: Sequence[float] = (0.5,),
) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds on the confidence, and the accuracy that each is certified for: two fields of `Thresholds`.

    `starts` are the shares of the rows at which further sequences of tests begin.
    """
    order = np.argsort(-confidence)
    confidence = confidence[order]
    correct = correct[order]
    weights = weights[order]
    units = units[order]
    cuts, ends = cuts_between(confidence, units, size)
    kept = np.cumsum(weights)[ends]
    hits = np.cumsum(weights * correct)[ends]
    expected = np.cumsum(weights * confidence)[ends]
    sizes = sizes_when_kept(correct, weights, units, ends)
    places = np.searchsorted(kept / kept[-1], starts)
    # `for_accuracy` takes ROUNDING off a threshold, so it is added here.
    return cuts + ROUNDING, learn_then_test(hits / kept, expected / kept, sizes, places.tolist())


def _set_candidates(falling: np.ndarray, units: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Falling thresholds, and the last row that reaches each. There are none for fewer than `size` rows."""
    if len(falling) < size:
        return np.zeros(0), np.zeros(0, int)
    uncertain = falling < ALWAYS_IN
    # A mean leaves some rows below it. So that all can be covered, the last is a power of two under the lowest.
    lowest = 2.0 ** np.floor(np.log2(max(falling[-1], 1e-38)))
    thresholds = np.concatenate([[ALWAYS_IN], run_means(falling[uncertain], units[uncertain], size), [lowest]])
    ends = _last_reaching(falling, thresholds * (1 - ROUNDING))
    ends, highest = np.unique(ends, return_index=True)
    return thresholds[highest][ends >= 0], ends[ends >= 0]


def _set_table(
    falling: np.ndarray, labels: np.ndarray, coverage: np.ndarray, weights: np.ndarray, units: np.ndarray, size: int
) -> np.ndarray:
    """The `score`, `label`, `coverage` and `class_coverage` of `Thresholds`, stacked.

    The first entries are for all rows together, whose `coverage` is given. Those of each class follow.
    """
    scores, ends = _set_candidates(falling, units, size)
    parts = [np.stack([scores, 0 * scores, coverage[ends], 0 * scores])]
    by_class = np.argsort(labels, kind="stable")
    for own in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        scores, ends = _set_candidates(falling[own], units[own], size)
        if len(scores):
            class_coverage = conformal_coverage(weights[own], units[own])[ends]
            parts.append(np.stack([scores, np.full(len(scores), labels[own[0]]), 0 * scores, class_coverage]))
    return np.hstack(parts)


def _padded(columns: list[np.ndarray], rows: int) -> list[np.ndarray]:
    """Pad the columns to a length that depends on little but the number of `rows`, so a refit needs no compiling."""
    length = padded_length(max(rows, *map(len, columns)))
    return [pad_rows(float32(column), length) for column in columns]


def _with_ties_broken(results: OutOfFold, outputs: ClassifierOutputs) -> tuple[np.ndarray, np.ndarray]:
    """The score of each row's label, and the `tie_order`, which falls from 1 to a half as classes get rarer."""
    labels = outputs.labels[results.rows]
    step = 0.5 / outputs.num_classes
    counts = np.bincount(outputs.labels, outputs.row_weights, outputs.num_classes)
    order = 1 - step * np.argsort(np.argsort(-counts, kind="stable"))
    is_tied = at_labels(map_rows(is_tied_last, outputs.logits, rows=results.rows), labels)
    doubt = 1 / (1 + np.exp(results.log_odds.astype(np.float64)))
    # Half a step lower, so that rounding cannot put a class just below its own threshold.
    factor = np.where(is_tied, doubt * (order[labels] - step / 2), 1)
    return np.exp(results.log_probability) * factor, float32(order)


def fit_thresholds(
    results: OutOfFold, outputs: ClassifierOutputs, temperature: np.ndarray | None, size: int, breaks_ties: bool = False
) -> Thresholds:
    """The tables for `predict_set` and `accept`, from out-of-fold `results` on the `outputs`.

    The groups of `outputs` must be its independent units. `temperature` is as in `Thresholds`, and `breaks_ties` gives
    the result a `tie_order`.
    """
    assert outputs.groups is not None
    labels = outputs.labels[results.rows]
    units = outputs.groups[results.rows]
    weights = results.weights(outputs).astype(np.float64)
    correct = results.predicted == labels

    score = np.exp(results.log_probability)
    tie_order = None
    if breaks_ties:
        score, tie_order = _with_ties_broken(results, outputs)
    score = np.where(correct, ALWAYS_IN, score)
    by_score = np.argsort(-score)
    coverage = conformal_coverage(weights[by_score], units[by_score])
    for_sets = _set_table(score[by_score], labels[by_score], coverage, weights[by_score], units[by_score], size)

    # Equal rows from different folds differ a little in confidence, but the final model accepts all of them or none.
    inputs = input_codes(outputs)[results.rows]
    confidence = np.bincount(inputs, results.confidence)[inputs] / np.bincount(inputs)[inputs]
    for_accept = accept_table(confidence, correct, weights, units, size)
    columns = _padded([*for_sets, *for_accept], len(labels))
    return Thresholds(*columns, temperature, tie_order)  # type: ignore[call-arg]


def fit_label_thresholds(rows: AllClasses, size: int) -> Thresholds:
    """For a multi-label task, from the score of each yes (conformal risk control). It has no table for `accept`.

    Coverage is the lower of two shares: that of all true labels, and the mean of each row's own.
    """
    row_of_yes, labels = np.nonzero(rows.labels > 0)
    score = rows.probabilities[row_of_yes, labels, 1]
    by_score = np.argsort(-score)
    row_of_yes = row_of_yes[by_score]
    labels = labels[by_score]
    score = score[by_score]
    weights = rows.weights[row_of_yes].astype(np.float64)
    units = rows.units[row_of_yes]
    for_sets = np.zeros((4, 0))
    if len(score):
        yeses_in_row = np.bincount(row_of_yes)[row_of_yes]
        coverage = np.minimum(conformal_coverage(weights, units), conformal_coverage(weights / yeses_in_row, units))
        rows_in_a_mean = max(size, 2 * len(score) // _MAX_ENTRIES)
        for_sets = _set_table(score, labels, coverage, weights, units, rows_in_a_mean)
    return Thresholds(*_padded([*for_sets, np.zeros(0), np.zeros(0)], len(rows.labels)))
