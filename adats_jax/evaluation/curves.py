"""The numbers behind the report's figures."""

import collections
import functools
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import betaincinv

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.evaluation.predictions import COVERAGE, SetPredictions, predict_with_decisions
from adats_jax.evaluation.score_table import RowScores
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import MASKED_GAP
from adats_jax.metrics.bins import confidence_gaps, equal_width_bins, equal_width_index
from adats_jax.metrics.ranking import threshold_curve
from adats_jax.metrics.rejection import rejection_curve
from adats_jax.runtime.chunks import padded
from adats_jax.runtime.compilation import default_settings
from adats_jax.runtime.records import float64
from adats_jax.statistics.effective_size import effective_size

_EVENTS_IN_A_BIN = 8  # With fewer, a bin's interval spans over a factor of four.
_MIN_BINS = 4
_threshold_curve = jax.jit(threshold_curve)


class Curves(NamedTuple):
    """The reliability diagram and the rejection curve of one method on one set."""

    rows: np.ndarray  # The number of rows in each bin.
    confidence: np.ndarray  # Each bin's mean confidence.
    accuracy: np.ndarray
    chance_band: np.ndarray  # (2, bins)
    ece: float
    contributions: np.ndarray  # Each row's confidence, less the accuracy of its bin.
    kept_share: np.ndarray  # The share of rows that are kept, from the most confident row down.
    kept_accuracy: np.ndarray  # The accuracy of those rows.


@functools.partial(jax.jit, static_argnames="bins")
def _binned_and_ranked(rows: RowScores, bins: int) -> tuple:
    filled = equal_width_bins(*rows.top, bins)
    per_row = (
        equal_width_index(rows.confidence, bins),
        confidence_gaps(rows.confidence, filled),
        *rejection_curve(*rows.top),
    )
    return filled, filled.expected_error(), per_row


def chance_band(confidence: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Where the accuracy of a calibrated bin of this effective size lies 19 times in 20."""
    hits = sizes * confidence.clip(max=1)
    return betaincinv(hits + 1e-3, sizes - hits + 1e-3, [[0.025], [0.975]])


def curves(predicted: SetPredictions, method: str, bins: int) -> Curves:
    return row_curves(predicted.row_scores[method], predicted.units, bins)


def row_curves(rows: RowScores, units: np.ndarray, bins: int) -> Curves:
    with default_settings():
        filled, ece, per_row = jax.device_get(_binned_and_ranked(padded(RowScores(*rows.top)), bins))
    index, contributions, weights, kept_accuracy = (values[: len(units)] for values in per_row)
    sizes = np.zeros(bins)
    for used in np.unique(index):
        sizes[used] = effective_size(rows.weights[index == used], units[index == used])
    return Curves(
        rows=np.bincount(index, minlength=bins),
        confidence=filled.confidence,
        accuracy=filled.accuracy,
        chance_band=chance_band(filled.confidence, sizes),
        ece=float(ece),
        contributions=contributions,
        kept_share=np.cumsum(weights) / weights.sum(),
        kept_accuracy=kept_accuracy,
    )


def confused_pairs(outputs: ClassifierOutputs) -> list[tuple[int, int]]:
    """Pairs of classes that both have rows, from the most confused to the least."""
    labels = outputs.labels
    predicted = outputs.logits.argmax(axis=1)
    present = np.unique(labels).tolist()
    wrong = (labels != predicted) & np.isin(predicted, present)
    mistakes = np.sort([labels[wrong], predicted[wrong]], axis=0).T  # A pair counts the same either way round.
    counts = collections.Counter(map(tuple, mistakes.tolist()))
    unconfused = [pair for pair in zip(present, present[1:], strict=False) if pair not in counts]
    return [pair for pair, _ in counts.most_common()] + unconfused


def temperatures_between(
    calibrator: Calibrator, outputs: ClassifierOutputs, pairs: list[tuple[int, int]], steps: np.ndarray
) -> np.ndarray:
    """For each pair of classes, the temperature at each step from one's mean features (0) to the other's (1)."""
    assert outputs.features is not None

    def line(values: np.ndarray) -> np.ndarray:
        means = {label: values[outputs.labels == label].mean(axis=0) for pair in pairs for label in pair}
        return np.concatenate([np.outer(1 - steps, means[start]) + np.outer(steps, means[end]) for start, end in pairs])

    # The last layer is linear, so the logits along the line are the same mix of the mean logits.
    lowest_unmasked = outputs.logits[outputs.logits > -MASKED_GAP].min()
    logits = line(np.maximum(outputs.logits, lowest_unmasked))
    along = ClassifierOutputs(logits, np.full(len(logits), -1), line(outputs.features))
    # The decisions are not needed, but the program that gives them is compiled already.
    return predict_with_decisions(calibrator, along, COVERAGE)[0]["temperature"].reshape(len(pairs), -1)


def latent_map(calibrator: Calibrator, outputs: ClassifierOutputs) -> np.ndarray | None:
    """A point in the plane for each row: t-SNE of the method's latents, if it has any."""
    from sklearn.manifold import TSNE

    model = calibrator.state.model
    _, features = model.preprocessing(outputs.logits, outputs.features)
    latents = model.scaler.latents(features)
    if latents is None:
        return None
    embedding = TSNE(perplexity=min(30, len(outputs) / 4), max_iter=400, init="random", random_state=0)
    return embedding.fit_transform(np.asarray(latents))


class RateCurve(NamedTuple):
    """The probability of the positive class against its rate, with an entry for each bin."""

    probability: np.ndarray
    rate: np.ndarray
    interval: np.ndarray  # (2, bins)
    observed_to_expected: float


def rate_curve(rows: RowScores, units: np.ndarray, bins: int) -> RateCurve:
    """Bin the rows by the probability of the positive class, and find its observed rate in each bin.

    Bins hold equal sums of sqrt(p (1 - p)). Bins of equal count would put all the likely rows in the last.
    """
    probability = float64(rows.positive.probability)
    is_positive = rows.positive.is_positive
    weights = float64(rows.weights)
    events = min(is_positive.sum(), (~is_positive).sum())
    bins = min(bins, max(_MIN_BINS, events // _EVENTS_IN_A_BIN))
    mass = weights * (np.sqrt(probability * (1 - probability).clip(0)) + 1e-4)
    edges = np.quantile(probability, np.arange(1, bins) / bins, weights=mass, method="inverted_cdf")
    index = np.unique(np.searchsorted(edges, probability), return_inverse=True)[1]
    bin_weights = np.bincount(index, weights)
    forecasts = np.bincount(index, weights * probability) / bin_weights
    rate = np.bincount(index, weights * is_positive) / bin_weights
    sizes = np.array([effective_size(weights[index == one], units[index == one]) for one in range(len(forecasts))])
    hits = sizes * rate + 1e-9
    misses = sizes * (1 - rate) + 1e-9
    # Clopper and Pearson's interval.
    interval = np.stack([betaincinv(hits, misses + 1, 0.025), betaincinv(hits + 1, misses, 0.975)])
    observed_to_expected = float(weights @ is_positive / max(weights @ probability, 1e-30))
    return RateCurve(forecasts, rate, interval, observed_to_expected)


class Tradeoff(NamedTuple):
    """Precision and recall when rows are flagged from each `threshold` up. The thresholds are in falling order."""

    rate: float  # The share of rows that are positive.
    threshold: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    false_positive_rate: np.ndarray

    @property
    def share(self) -> np.ndarray:
        """The share of rows that are flagged at each threshold."""
        return self.rate * self.recall + (1 - self.rate) * self.false_positive_rate

    def cost(self, costs: np.ndarray) -> np.ndarray:
        """The mean cost of a row at each threshold. `costs` is indexed by (is positive, is flagged)."""
        (pass_negative, flag_negative), (pass_positive, flag_positive) = costs
        of_negatives = pass_negative + self.false_positive_rate * (flag_negative - pass_negative)
        of_positives = pass_positive + self.recall * (flag_positive - pass_positive)
        return np.array([1 - self.rate, self.rate]) @ np.stack([of_negatives, of_positives])


def tradeoff(rows: RowScores) -> Tradeoff:
    rows_to_rank = padded((rows.positive.probability, rows.positive.is_positive, rows.weights))
    with default_settings():
        curve = jax.device_get(_threshold_curve(*rows_to_rank))
    distinct = np.flatnonzero(np.append(np.diff(curve.threshold) < 0, True))
    return Tradeoff(
        rate=float(np.average(rows.positive.is_positive, weights=rows.weights)),
        threshold=float64(curve.threshold[distinct]),
        precision=float64(curve.precision[distinct]),
        recall=float64(curve.recall[distinct]),
        false_positive_rate=float64(curve.false_positive_rate[distinct]),
    )
