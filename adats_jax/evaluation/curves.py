"""The numbers behind the report's figures."""

import collections
import functools
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import betaincinv

from adats_jax.calibrators import internal
from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.evaluation.predictions import COVERAGE, SetPredictions, predict_with_decisions
from adats_jax.evaluation.scores import RowScores
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.limits import MASKED_GAP
from adats_jax.metrics.bins import confidence_gaps, equal_width_bins, equal_width_index
from adats_jax.metrics.rejection import rejection_curve
from adats_jax.numerics.effective_size import effective_size
from adats_jax.runtime.chunks import padded
from adats_jax.runtime.compilation import default_settings


class Curves(NamedTuple):
    """One method on one set. The first four have an entry for each bin, and the last three one for each row."""

    rows: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray
    chance_band: np.ndarray  # (2, bins)
    ece: float
    contributions: np.ndarray
    kept_share: np.ndarray  # From the most confident row down.
    kept_accuracy: np.ndarray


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
    band = chance_band(filled.confidence, sizes)
    count, kept_share = np.bincount(index, minlength=bins), np.cumsum(weights) / weights.sum()
    return Curves(count, filled.confidence, filled.accuracy, band, float(ece), contributions, kept_share, kept_accuracy)


def confused_pairs(outputs: ClassifierOutputs) -> list[tuple[int, int]]:
    """Pairs of classes that both have rows, from the most confused to the least."""
    labels, predicted = outputs.labels, outputs.logits.argmax(axis=1)
    present = np.unique(labels).tolist()
    wrong = (labels != predicted) & np.isin(predicted, present)
    counts = collections.Counter(map(tuple, np.sort([labels[wrong], predicted[wrong]], axis=0).T.tolist()))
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
    logits = line(np.maximum(outputs.logits, outputs.logits[outputs.logits > -MASKED_GAP].min()))
    along = ClassifierOutputs(logits, np.full(len(logits), -1), line(outputs.features))
    # The decisions are not needed, but the program that gives them is compiled already.
    return predict_with_decisions(calibrator, along, COVERAGE)[0]["temperature"].reshape(len(pairs), -1)


def latent_map(calibrator: Calibrator, outputs: ClassifierOutputs) -> np.ndarray | None:
    """A point in the plane for each row: t-SNE of the method's latents, if it has any."""
    from sklearn.manifold import TSNE

    embedding = TSNE(perplexity=min(30, len(outputs) / 4), max_iter=400, init="random", random_state=0)
    return None if (latents := internal.latents(calibrator, outputs)) is None else embedding.fit_transform(latents)
